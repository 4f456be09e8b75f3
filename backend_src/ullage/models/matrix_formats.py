"""Chooses the format in which each matrix is held: the checkpoint's own wherever a rank's share allows it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

import torch

from ullage.config.quantization import MatrixRole, Scheme, StoredQuantization
from ullage.models.checkpoints.quantized.registry import packing_of
from ullage.models.checkpoints.weight_slices import LinearSlice
from ullage_kernels.formats import SMALLEST_GROUP, Factor, MatrixFormat, QuantizedFormat
from ullage_kernels.quantizing import FP8, INT4, INT4_VOCABULARY, INT8, INT8_VOCABULARY

# By the `quantization` setting: the layers' format, and the embedding's and head's. None is floats.
_AT_LOAD = {"int8": (INT8, INT8_VOCABULARY), "int4": (INT4, INT4_VOCABULARY), "fp8": (FP8, None)}
_MOST_SHARED_ROWS = 128
_RUN = 32  # the kernels pad each row's codes to a multiple of this anyway


@dataclass(frozen=True)
class MatrixFormats:
    floats: torch.dtype
    setting: str | None = None
    stored: StoredQuantization | None = None
    # The last feed-forward's errors reach the logits undamped, so at load it gets the head's format.
    before_head: bool = False

    @property
    def method(self) -> str | None:
        return self.stored.method if self.stored else self.setting

    def scheme_of(
        self, names: Sequence[str], roots: Sequence[str], role: MatrixRole = "layer"
    ) -> Scheme | None:
        whole_names = [root + name for name in names for root in roots]
        return self.stored.scheme_of(whole_names, role) if self.stored else None

    def column_share(self, count: int, rank_count: int, names: Sequence[str], roots: Sequence[str]) -> int:
        """How many of a matrix's columns each rank holds: an equal share, or more to keep it quantised."""
        share = count // rank_count
        if rank_count == 1 or share % SMALLEST_GROUP == 0 or not (scheme := self.scheme_of(names, roots)):
            return share
        format = packing_of(scheme).format(count)
        group = gcd(*(factor.columns for factor in format.factors))
        return share + -share % gcd(group, _RUN) if group and not format.indexed_groups else share

    def of_floats(self, role: MatrixRole = "layer") -> MatrixFormat:
        """For a matrix that comes in floats. Beside quantised ones it stays so."""
        if self.stored or self.setting is None:
            return self.floats
        layers, vocabulary = _AT_LOAD[self.setting]
        if role != "layer":
            return vocabulary or self.floats
        return vocabulary if vocabulary and self.before_head else layers

    def of_parts(
        self, layouts: Sequence[Sequence[LinearSlice]], roots: Sequence[str], role: MatrixRole = "layer"
    ) -> MatrixFormat:
        """For a matrix whose parts lie one below another. Floats if no one format can hold them all.

        The checkpoint has one of the `layouts`, which list the same parts, under one of the `roots`.
        """
        if self.stored is None:
            return self.of_floats(role)
        parts = layouts[0]
        aliases = {tuple(part.weight_name for part in same) for same in zip(*layouts, strict=True)}
        scheme, *others = {self.scheme_of(names, roots, role) for names in aliases}
        if scheme is None or others:
            return self.floats
        column_count, held_count = parts[0].shape[1], len(parts[0].columns)
        format = packing_of(scheme).format(column_count)

        def fitted(factor: Factor) -> Factor:
            is_cut = held_count < column_count and factor.columns and not format.indexed_groups
            columns = gcd(factor.columns, held_count) if is_cut else factor.columns
            rows = min(_shared_rows(factor.rows, layout) for layout in layouts)
            return replace(factor, columns=columns, rows=rows)

        held = QuantizedFormat(
            codes=format.codes,
            scales=tuple(map(fitted, format.scales)),
            zero=fitted(format.zero) if isinstance(format.zero, Factor) else format.zero,
            minimums=tuple(map(fitted, format.minimums)),
            indexed_groups=format.indexed_groups,
        )
        return self.floats if any(factor.columns % SMALLEST_GROUP for factor in held.factors) else held


def _shared_rows(block_rows: int, parts: Sequence[LinearSlice]) -> int:
    """How many rows still share a factor once the parts are stacked, if `block_rows` did in the checkpoint.

    Ranks' runs start a run's length apart, so they all get one answer, as their plans must.
    """
    shared = gcd(block_rows, _MOST_SHARED_ROWS)
    for part in parts:
        rows = part.rows
        if len(parts) > 1 or len(rows) < part.shape[0]:
            shared = gcd(shared, block_rows // rows.step, rows.start // rows.step, len(rows))
    return shared if shared >= SMALLEST_GROUP else 1
