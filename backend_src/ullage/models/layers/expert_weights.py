"""Fills a router and its experts, from whichever of its family's layouts a checkpoint has."""

from collections.abc import Iterator
from dataclasses import replace

from ullage.config.layers import ExpertNames, ExpertsSpec
from ullage.models.checkpoints.loader import WeightSlice
from ullage.models.checkpoints.weight_slices import LinearSlice, matrix_slices, vector_slice
from ullage.models.layers.context import BuildContext, StoredShapes
from ullage.models.layers.shards import Rows, Shard, stored_rows, unsharded
from ullage_kernels.operands import Experts, Matrix, Router


class ExpertWeights:
    def __init__(self, spec: ExpertsSpec, context: BuildContext, router: Router, experts: Experts) -> None:
        self._spec, self._context, self._router, self._experts = spec, context, router, experts

    def slices(self, stored: StoredShapes) -> Iterator[WeightSlice]:
        names = max(self._spec.names, key=lambda names: self._fit(names, stored))
        yield from self._router_slices(names)
        for expert in range(self._spec.count):
            yield from self._expert_slices(names, expert)

    def _fit(self, names: ExpertNames, stored: StoredShapes) -> tuple[int, int]:
        """No one tensor decides the layout, so that a damaged checkpoint is told which tensor it lacks."""
        wanted = {
            part.name: part.stored_shape
            for part in (*self._router_slices(names), *self._expert_slices(names, 0))
        }
        return sum(name in stored for name in wanted), sum(
            stored.get(name) == shape for name, shape in wanted.items()
        )

    def _router_slices(self, names: ExpertNames) -> Iterator[WeightSlice]:
        context, experts = self._context, unsharded(self._spec.count)
        yield from self._matrix_slices(self._router.matrix, [(names.router, experts)], context.hidden)
        if (bias := self._router.selection_bias) is not None:
            yield vector_slice(context.prefix + names.selection_bias, *experts, bias)

    def _expert_slices(self, names: ExpertNames, expert: int) -> Iterator[WeightSlice]:
        spec, gate_up, down = self._spec, self._experts.gate_up, self._experts.down
        width, units = unsharded(down.rows), self._context.shard(spec.size)
        if names.alternating:
            pairs = self._context.shard(spec.size, 2)
            inputs = [(names.gate_up[0], Shard(pairs.full_size, pairs.indices[first::2])) for first in (0, 1)]
        else:
            inputs = [run for (run,) in stored_rows(names.gate_up, [units, units] if spec.gated else [units])]
        for stack, rows, columns in ((gate_up, inputs, width), (down, [(names.down, width)], units)):
            for part in self._matrix_slices(stack.of_expert(expert), rows, columns, names.transposed):
                place = None if "{}" in part.name else (expert, spec.count)
                yield replace(part, name=part.name.format(expert), expert=place)

    def _matrix_slices(
        self, matrix: Matrix, runs: Rows, columns: Shard, transposed: bool = False
    ) -> Iterator[WeightSlice]:
        parts = [
            LinearSlice(
                self._context.prefix + name.removesuffix(".weight"),
                (rows.full_size, columns.full_size),
                rows.indices,
                columns.indices,
                transposed,
                bare=not name.endswith(".weight"),
            )
            for name, rows in runs
        ]
        return matrix_slices(self._context.kernels, matrix, *parts)
