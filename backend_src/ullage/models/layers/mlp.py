"""A dense feed-forward, gated or plain. Ranks split its units."""

from torch import Tensor

from ullage.config.layers import MlpSpec
from ullage.models.layers.context import BuildContext
from ullage.models.layers.shards import unit_rows


class MlpLayer:
    writes_term = True

    def __init__(self, spec: MlpSpec, context: BuildContext) -> None:
        self._kernels, self._activation = context.kernels, spec.activation
        units = context.units(spec.size, [f"{spec.output_name}.weight"])
        rows = unit_rows(spec.input_names, units, gated=spec.gated)
        self._up_proj = context.column_parallel("mlp", [rows], bias=spec.bias, gated=spec.gated)
        self._down_proj = context.row_parallel("mlp", spec.output_name, units, bias=spec.bias)
        self._units = context.activations("mlp", units.size)

    def forward(self, x: Tensor, out: Tensor) -> None:
        units = self._units[: x.shape[0]]
        self._kernels.activated_linear(x, self._up_proj, self._activation, units)
        self._kernels.linear(units, self._down_proj, out)
