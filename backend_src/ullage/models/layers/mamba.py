"""Mamba-2, whose C, B and x are a linear attention's queries, keys and values. Ranks split its groups."""

from torch import Tensor

from ullage.config.layers import MambaSpec
from ullage.messages.state import RecurrentState
from ullage.models.layers.context import BuildContext
from ullage.models.layers.recurrence import LINE, build_recurrence
from ullage.models.layers.shards import stored_rows
from ullage_kernels.operands import Batch


class MambaLayer:
    def __init__(self, spec: MambaSpec, context: BuildContext) -> None:
        self._kernels = context.kernels
        heads, values = context.shard(spec.head_count), context.shard(spec.head_count, spec.value_size)
        keys = context.shard(spec.key_head_count, spec.key_size)
        gate, x, b, c, steps = stored_rows(["mixer.in_proj"], [values, values, keys, keys, heads])
        self._input_proj = context.column_parallel(LINE, [c, b, x, gate], bias=spec.bias)
        self._logit_proj = context.column_parallel(LINE, [steps], floats=True, bias=spec.bias)
        self._output_proj = context.row_parallel(LINE, "mixer.out_proj", values, bias=spec.bias)
        channels = stored_rows(["mixer.conv1d"], [values, keys, keys])[::-1]
        self._recurrence = build_recurrence(
            "mamba2", spec, context, "mixer", channels, bias=spec.convolution_bias
        )
        self.state = RecurrentState(size=self._recurrence.state_size)

        # Each group is normed apart, but has weights of its own.
        self._group_norm = context.weightless_norm(values.full_size // spec.key_head_count)
        self._norm_weight = context.vector(
            "norms", "mixer.norm.weight", values, context.kernels.activation_dtype
        )
        self._inputs = context.activations("qkv", self._input_proj.rows)
        self._logits = context.activations("qkv.step logits", heads.size)
        self._mixed = context.activations("attended", values.size)

    def forward(self, x: Tensor, batch: Batch, cache: Tensor, out: Tensor) -> None:
        kernels, recurrence, tokens = self._kernels, self._recurrence, slice(x.shape[0])
        inputs, logits, mixed = self._inputs[tokens], self._logits[tokens], self._mixed[tokens]
        channels, gate = inputs[:, : recurrence.channel_count], inputs[:, recurrence.channel_count :]
        kernels.linear(x, self._input_proj, inputs)
        kernels.linear(x, self._logit_proj, logits)
        kernels.recur(channels, logits, recurrence, batch, cache, mixed)
        kernels.multiply(mixed, gate, "silu")
        by_group = mixed.view(-1, len(self._group_norm.weight))
        kernels.norm(by_group, self._group_norm, by_group)
        kernels.multiply(mixed, self._norm_weight.expand_as(mixed))
        kernels.linear(mixed, self._output_proj, out)
