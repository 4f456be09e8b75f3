"""Attention that caches a small latent in place of its heads. Ranks split the heads, but not the latent."""

from collections.abc import Iterator
from itertools import chain

from torch import Tensor

from ullage.config.layers import LatentAttentionSpec
from ullage.messages.state import KvState
from ullage.models.checkpoints.loader import WeightSlice
from ullage.models.checkpoints.weight_slices import LinearSlice, span, transposed_slice, weight_slice
from ullage.models.layers.context import BuildContext
from ullage.models.layers.shards import Rows, Shard, unsharded
from ullage_kernels.operands import Batch, LatentAttention, Matrix, Norm, PagedCache

_NORM_EPSILON = 1e-6  # of both latents, whatever the config says of the other norms


class LatentAttentionLayer:
    def __init__(self, spec: LatentAttentionSpec, context: BuildContext) -> None:
        self._spec, self._kernels, self._prefix = spec, context.kernels, context.prefix
        self._heads = heads = context.shard(spec.head_count)
        self.state = KvState(width=spec.latent_size + spec.rotary_size, planes=1)

        def norm(module: str, size: int) -> Norm:
            return Norm(context.vector("norms", f"{module}.weight", unsharded(size)), None, _NORM_EPSILON)

        self._query_down: Matrix | None = None
        query_module, query_inputs = "self_attn.q_proj", context.hidden
        if size := spec.query_latent_size:
            query_module, query_inputs = "self_attn.q_b_proj", unsharded(size)
            self._query_down = context.replicated("attention", "self_attn.q_a_proj", size, bias=spec.bias)
            self._query_norm = norm("self_attn.q_a_layernorm", size)
            self._query_latents = context.activations("qkv.query latents", size)
        query_rows = self._rows(query_module, heads, spec.key_size)
        self._query_proj = context.column_parallel("attention", [query_rows], query_inputs)
        latent_rows = self._rows("self_attn.kv_a_proj_with_mqa", unsharded(1), spec.latent_size)
        self._latent_proj = context.column_parallel("attention", [latent_rows], bias=spec.bias)
        values = context.shard(spec.head_count, spec.value_size)
        self._output_proj = context.row_parallel("attention", "self_attn.o_proj", values, bias=spec.bias)

        # A stored format's groups run the wrong way for the keys' part, so that is unpacked.
        up_format = context.formats.of_floats()
        self._attention = LatentAttention(
            head_count=heads.size,
            latent_size=spec.latent_size,
            rotary_size=spec.rotary_size,
            scale=spec.scale,
            rotary=context.rope_table(spec.rope, spec.rotary_size),
            latent_norm=norm("self_attn.kv_a_layernorm", spec.latent_size),
            key_up=context.matrix("attention", (heads.size, spec.latent_size, spec.key_size), up_format),
            value_up=context.matrix("attention", (heads.size, spec.value_size, spec.latent_size), up_format),
        )
        context.weight_sources.append(lambda _: self._up_slices())
        context.reserve_scratch(self._attention)
        self._queries = context.activations("qkv", self._query_proj.rows)
        self._latents = context.activations("qkv.latents", self._latent_proj.rows)
        self._attended = context.activations("attended", values.size)

    def forward(self, x: Tensor, batch: Batch, cache: PagedCache, out: Tensor) -> None:
        kernels, tokens = self._kernels, slice(x.shape[0])
        queries, latents, attended = self._queries[tokens], self._latents[tokens], self._attended[tokens]
        kernels.linear(x, self._latent_proj, latents)
        if self._query_down:
            kernels.linear(x, self._query_down, self._query_latents[tokens])
            x = self._query_latents[tokens]
            kernels.norm(x, self._query_norm, x)
        kernels.linear(x, self._query_proj, queries)
        kernels.attend_latent(queries, latents, self._attention, batch, cache, attended)
        kernels.linear(attended, self._output_proj, out)

    def _rows(self, module: str, heads: Shard, plain_size: int) -> Rows:
        """Heads that end in a rotated part, whose pairs are put half its width apart, as the kernels want."""
        head_size = plain_size + self._spec.rotary_size

        def runs(head: int) -> list[range]:
            rows = span(head, 1, head_size)
            plain, rotated = rows[:plain_size], rows[plain_size:]
            return [plain, rotated[::2], rotated[1::2]] if self._spec.adjacent_pairs else [rows]

        return [(module, Shard(heads.full_size * head_size, run)) for run in chain(*map(runs, heads.indices))]

    def _up_slices(self) -> Iterator[WeightSlice]:
        """One stored matrix has each head's key and then its value. The keys' part is held transposed."""
        spec, module = self._spec, f"{self._prefix}self_attn.kv_b_proj"
        head_size, latent = spec.key_size + spec.value_size, range(spec.latent_size)
        shape = (spec.head_count * head_size, spec.latent_size)
        for index, head in enumerate(self._heads.indices):
            rows = span(head, 1, head_size)
            keys = LinearSlice(module, shape, rows[: spec.key_size], latent)
            values = LinearSlice(module, shape, rows[spec.key_size :], latent)
            yield transposed_slice(self._kernels, self._attention.key_up.of_expert(index), keys)
            yield weight_slice(self._kernels, self._attention.value_up.of_expert(index), values)
