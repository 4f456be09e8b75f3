"""Reserves a layer's experts, and fills them and its router from whichever layout a checkpoint has."""

from collections.abc import Iterator
from dataclasses import replace

from ullage.config.layers import ExpertNames, ExpertsSpec
from ullage.models.checkpoints.loader import WeightSlice
from ullage.models.checkpoints.weight_slices import LinearSlice, matrix_slices, span, vector_slice
from ullage.models.layers.context import BuildContext, Fits
from ullage.models.layers.shards import Rows, Shard, unit_rows, unsharded
from ullage_kernels.operands import Experts, Matrix, Router


class ExpertWeights:
    def __init__(self, spec: ExpertsSpec, context: BuildContext, router: Router) -> None:
        self._spec, self._context, self._router = spec, context, router
        self._units = context.units(spec.size, [names.down for names in spec.names])
        self.experts = Experts(
            count=spec.count,
            top_k=spec.top_k,
            gate_up=self._reserve([self._gate_up_parts(names) for names in spec.names], gated=spec.gated),
            down=self._reserve([self._down_parts(names) for names in spec.names]),
            activation=spec.activation,
        )

    def slices(self, fits: Fits) -> Iterator[WeightSlice]:
        names = max(self._spec.names, key=lambda names: self._fit(names, fits))
        yield from self._router_slices(names)
        for expert in range(self._spec.count):
            yield from self._expert_slices(names, expert)

    def _reserve(self, layouts: list[list[LinearSlice]], *, gated: bool = False) -> Matrix:
        context, parts = self._context, layouts[0]
        matrix_format = context.formats.of_parts(layouts, context.spec.names.roots)
        shape = (self._spec.count, sum(len(part.rows) for part in parts), len(parts[0].columns))
        return context.matrix("experts", shape, matrix_format, bias=self._spec.bias, gated=gated)

    def _fit(self, names: ExpertNames, fits: Fits) -> tuple[int, int]:
        """No one tensor decides the layout, so that a damaged checkpoint is told which tensor it lacks."""
        found = {
            part.name: fits(part) for part in (*self._router_slices(names), *self._expert_slices(names, 0))
        }
        return sum(present for present, _ in found.values()), sum(right for _, right in found.values())

    def _router_slices(self, names: ExpertNames) -> Iterator[WeightSlice]:
        context, experts = self._context, unsharded(self._spec.count)
        parts = self._parts([(names.router, experts)], context.hidden)
        yield from matrix_slices(context.kernels, self._router.matrix, *parts)
        if (bias := self._router.selection_bias) is not None:
            yield vector_slice(context.prefix + names.selection_bias, experts.size, experts.indices, bias)

    def _expert_slices(self, names: ExpertNames, expert: int) -> Iterator[WeightSlice]:
        stacks = (
            (self.experts.gate_up, self._gate_up_parts(names)),
            (self.experts.down, self._down_parts(names)),
        )
        for stack, parts in stacks:
            for part in matrix_slices(self._context.kernels, stack.of_expert(expert), *parts):
                place = None if "{}" in part.name else (expert, self._spec.count)
                yield replace(part, name=part.name.format(expert), expert=place)

    def _gate_up_parts(self, names: ExpertNames) -> list[LinearSlice]:
        spec, units = self._spec, self._units
        if names.alternating:
            pairs = span(units.indices.start, units.size, 2)
            runs = [(names.gate_up[0], Shard(2 * spec.size, pairs[at::2], units.padding)) for at in (0, 1)]
        else:
            runs = unit_rows(names.gate_up, units, gated=spec.gated)
        return self._parts(runs, self._width, names.transposed)

    def _down_parts(self, names: ExpertNames) -> list[LinearSlice]:
        return self._parts([(names.down, self._width)], self._units, names.transposed)

    @property
    def _width(self) -> Shard:
        return unsharded(self._spec.latent_size or self._context.spec.hidden_size)

    def _parts(self, runs: Rows, columns: Shard, transposed: bool = False) -> list[LinearSlice]:
        return [
            LinearSlice(
                self._context.prefix + name.removesuffix(".weight"),
                (rows.full_size, columns.full_size),
                rows.indices,
                columns.indices,
                transposed,
                bare=not name.endswith(".weight"),
                padding=(rows.padding, columns.padding),
            )
            for name, rows in runs
        ]
