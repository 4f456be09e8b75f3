"""Gated DeltaNet, a linear attention with a state of fixed size. Ranks split the heads."""

from torch import Tensor

from ullage.config.layers import DeltaNetSpec
from ullage.messages.state import RecurrentState
from ullage.models.layers.context import BuildContext
from ullage.models.layers.recurrence import LINE, build_recurrence
from ullage.models.layers.shards import stored_rows, unsharded
from ullage_kernels.operands import Batch, Norm


class DeltaNetLayer:
    def __init__(self, spec: DeltaNetSpec, context: BuildContext) -> None:
        self._kernels = context.kernels
        heads, values = context.shard(spec.head_count), context.shard(spec.head_count, spec.value_size)
        keys = context.shard(spec.key_head_count, spec.key_size)
        if spec.fused_by_key_head:
            inputs = stored_rows(
                ["linear_attn.in_proj_qkvz"], [keys, keys, values, values], spec.key_head_count
            )
            writes, steps = stored_rows(["linear_attn.in_proj_ba"], [heads, heads], spec.key_head_count)
        else:
            inputs = stored_rows(["linear_attn.in_proj_qkv"], [keys, keys, values])
            inputs.append([("linear_attn.in_proj_z", values)])
            writes, steps = [("linear_attn.in_proj_b", heads)], [("linear_attn.in_proj_a", heads)]
        self._input_proj = context.projections(LINE, inputs)
        self._logit_proj = context.column_parallel(LINE, [steps, writes], floats=True)
        self._output_proj = context.row_parallel(LINE, "linear_attn.out_proj", values)
        channels = stored_rows(["linear_attn.conv1d"], [keys, keys, values])
        self._recurrence = build_recurrence("delta", spec, context, "linear_attn", channels)
        self.state = RecurrentState(size=self._recurrence.state_size)

        # Unlike the model's other norms, this one stores its weight as it is.
        weight = context.vector("norms", "linear_attn.norm.weight", unsharded(spec.value_size))
        self._head_norm = Norm(weight, None, context.spec.norm_epsilon)
        self._inputs = context.activations("qkv", self._input_proj.width)
        self._logits = context.activations("qkv.step logits", self._logit_proj.rows)
        self._mixed = context.activations("attended", values.size)

    def forward(self, x: Tensor, batch: Batch, cache: Tensor, out: Tensor) -> None:
        kernels, recurrence, tokens = self._kernels, self._recurrence, slice(x.shape[0])
        inputs, logits, mixed = self._inputs[tokens], self._logits[tokens], self._mixed[tokens]
        channels, gate = inputs[:, : recurrence.channel_count], inputs[:, recurrence.channel_count :]
        self._input_proj.forward(x, inputs)
        kernels.linear(x, self._logit_proj, logits)
        kernels.recur(channels, logits, recurrence, batch, cache, mixed)
        by_head = mixed.view(-1, recurrence.value_size)
        kernels.norm(by_head, self._head_norm, by_head)
        kernels.multiply(mixed, gate, "silu")
        kernels.linear(mixed, self._output_proj, out)
