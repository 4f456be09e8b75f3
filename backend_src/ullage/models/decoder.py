"""The decoder: an embedding, a loop over layers of any kind, and an output head.

Nothing here allocates, waits for the device or looks at a tensor's values, so a step can be captured in a
CUDA graph.
"""

from collections.abc import Sequence

from torch import Tensor

from ullage.messages.state import LayerState, SharedState
from ullage.models.checkpoints.weight_slices import LinearSlice
from ullage.models.layers.context import BuildContext
from ullage.models.layers.layer import Sublayer, build_layer
from ullage.models.layers.per_layer_inputs import PerLayerInputs
from ullage.models.sharding import vocab_rows_per_rank
from ullage_kernels.operands import Batch, Matrix, Norm, PagedCache


class Decoder:
    """One rank's part of the model. `load_weights` fills it."""

    def __init__(self, context: BuildContext) -> None:
        self.spec = spec = context.spec
        self.kernels, self.ranks = context.kernels, context.ranks
        self.weight_sources, self.constants = context.weight_sources, context.constants
        self.operands = context.operands  # for the self-check

        vocab_rows = vocab_rows_per_rank(spec, self.ranks.size)
        self.first_vocab_id = self.ranks.rank * vocab_rows
        names, shape = spec.names, (vocab_rows, spec.hidden_size)

        def first_share(module: str) -> LinearSlice:
            """The last rank's may be shorter, but has the same format."""
            whole = (spec.vocab_size, spec.hidden_size)
            return LinearSlice(module, whole, range(vocab_rows), range(spec.hidden_size))

        table_format = context.format_of(first_share(names.embedding), role="embedding")
        self.embedding = self.head = context.matrix("embedding", shape, table_format)
        if not spec.tied_head:
            heads = [[first_share(name)] for name in names.heads]
            self.head = context.matrix("head", shape, context.formats.of_parts(heads, [""], "head"))
        self.positions: Matrix | None = None
        if spec.first_position_row is not None:
            shape = (spec.max_positions, spec.hidden_size)
            self.positions = context.matrix("positions", shape, context.formats.of_floats("embedding"))

        self._inputs = PerLayerInputs(spec.per_layer_input, context) if spec.per_layer_input else None
        self._sublayers = [
            sublayer
            for index, layer in enumerate(spec.layers)
            for sublayer in build_layer(index, layer, context.of_layer(index), self._inputs)
        ]
        self.final_norm = context.norm(spec.names.final_norm, context.hidden)
        # Each sublayer ends by adding to the residual and norming it for what comes next, in one kernel.
        self._next_norms = [*(sublayer.before for sublayer in self._sublayers[1:]), self.final_norm]

        self.states: list[LayerState] = []  # one for each cache that `forward` takes
        self._cache_index: dict[int, int] = {}  # by the index of a layer that has a mixer
        for sublayer in self._sublayers:
            if sublayer.mixer is None:
                continue
            if isinstance(state := sublayer.mixer.state, SharedState):
                self._cache_index[sublayer.layer_index] = self._cache_index[state.layer_index]
            else:
                self._cache_index[sublayer.layer_index] = len(self.states)
                self.states.append(state)
        self._last_mixer_layer = max(self._cache_index)

        self._residual = context.activations("residual", spec.hidden_size)
        self._normed = context.activations("hidden.normed", spec.hidden_size)
        self._update = context.activations("hidden.update", spec.hidden_size)
        logits_shape = (self.kernels.bounds.sampler_rows, vocab_rows)
        self._logits = context.scratch("logits", logits_shape, self.kernels.activation_dtype)

    def embed(self, ids: Tensor, batch: Batch) -> Tensor:
        """`[tokens, hidden]`, whose rows the caller may overwrite before it passes them to `forward`."""
        embedded = self._residual[: batch.positions.shape[0]]
        self.kernels.embed(self.embedding, ids, self.first_vocab_id, self.spec.embedding_scale, embedded)
        self.ranks.all_reduce(embedded)
        if self._inputs:
            self._inputs.compute(ids, embedded)
        return embedded

    def forward(
        self,
        embedded: Tensor,
        batch: Batch,
        caches: Sequence[PagedCache | Tensor],
        wanted: Tensor,
        additions: Sequence[Tensor] = (),
    ) -> Tensor:
        """The final, normed rows of the tokens that `wanted` lists. `embedded` is used up.

        Each of `additions` is `[tokens, hidden]`, and joins the residual after one of the first layers.
        """
        kernels, token_count = self.kernels, embedded.shape[0]
        residual, normed, update = embedded, self._normed[:token_count], self._update[:token_count]

        if self.positions is not None:
            kernels.embed(self.positions, batch.positions, 0, 1.0, update)
            x = self._add(residual, update, self._sublayers[0].before, normed)
        else:
            x = self._normalize(residual, self._sublayers[0].before, normed)

        for sublayer, next_norm in zip(self._sublayers, self._next_norms, strict=True):
            index = sublayer.layer_index
            if sublayer.feed_forward:
                sublayer.feed_forward.forward(x, update)
            elif sublayer.mixer:
                sublayer.mixer.forward(x, batch, caches[self._cache_index[index]], update)
                if index == self._last_mixer_layer:  # the other tokens have written their state, and are done
                    row_count = len(wanted)
                    kernels.gather(update, wanted, normed[:row_count])
                    kernels.gather(residual, wanted, update[:row_count])
                    update, residual, normed = normed[:row_count], update[:row_count], residual[:row_count]
                    if self._inputs:
                        self._inputs.keep_only(wanted)
            self._finish_update(update, sublayer)
            if sublayer.ends_layer and index < len(additions):
                addition = additions[index]
                if index >= self._last_mixer_layer:
                    kernels.gather(addition, wanted, normed)
                    addition = normed
                kernels.add(update, addition)
            if sublayer.scale is None:
                x = self._add(residual, update, next_norm, normed)
            else:
                kernels.add(residual, update)
                kernels.multiply(residual, sublayer.scale.expand_as(residual))
                x = self._normalize(residual, next_norm, normed)
        return x

    def logits(self, hidden_rows: Tensor) -> Tensor:
        """Contiguous `[rows, at least vocab_size]`, for no more than `sampler_rows` rows."""
        spec, part = self.spec, self._logits[: hidden_rows.shape[0]]
        self.kernels.linear(hidden_rows, self.head, part)
        if spec.logit_scale != 1 or spec.logit_soft_cap:
            self.kernels.rescale(part, spec.logit_scale, spec.logit_soft_cap)
        return self.ranks.gather_columns(part)

    def _finish_update(self, update: Tensor, sublayer: Sublayer) -> None:
        if sublayer.needs_sum:
            self.ranks.all_reduce(update)
        if sublayer.after:
            self.kernels.norm(update, sublayer.after, update)
        if self.spec.update_scale != 1:
            self.kernels.rescale(update, self.spec.update_scale)

    def _add(self, residual: Tensor, update: Tensor, norm: Norm | None, normed: Tensor) -> Tensor:
        """Add to the residual, and return the input of the next part."""
        if norm is None:
            self.kernels.add(residual, update)
            return residual
        self.kernels.add_norm(residual, update, norm, normed)
        return normed

    def _normalize(self, residual: Tensor, norm: Norm | None, normed: Tensor) -> Tensor:
        if norm is None:
            return residual
        self.kernels.norm(residual, norm, normed)
        return normed
