"""The order in which the encoder takes a tile's patches, and what it must know of each one's place.

The patches of a token are consecutive, and so are the tokens of a window. A class token comes last. The
patches are cut into bands, of whole tokens and whole windows, which go through a layer one at a time.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ullage.config.vision import VisionSpec
from ullage_kernels.scratch import Reserve

_Table = TypeVar("_Table", Tensor, np.ndarray)


class PatchTables(NamedTuple, Generic[_Table]):
    """A table that the family does not need is empty."""

    token_places: _Table  # for each token of the prompt, its index in the encoder's order
    rotary_positions: _Table  # [patches, 3]: zero, the row, the column
    taps: _Table  # [patches, taps]: rows of the learned position table
    tap_weights: _Table
    window_slots: _Table  # for each patch, which of its band's windows it is in
    window_positions: _Table  # and where in that window
    window_starts: _Table  # band by band: the first patch of each window within it, then its length


@dataclass(frozen=True)
class Band:
    rows: slice  # patches, and perhaps the class token
    tokens: slice
    window_starts: slice


@dataclass(frozen=True)
class PatchLayout:
    token_order: np.ndarray  # for each token in the encoder's order, its index when read row by row
    tables: PatchTables[np.ndarray]
    bands: list[Band]


def tap_count(spec: VisionSpec) -> int:
    """A table that is stretched is read bilinearly."""
    return 0 if not spec.position_side else 1 if spec.tile_size else 4


def band_windows(spec: VisionSpec, band_tokens: int) -> int:
    """The most windows in a band. Those at a picture's edge are small, so more of them fit."""
    return 2 * -(-band_tokens // spec.window_side**2) if spec.windowed_layers else 0


def reserve_tables(spec: VisionSpec, token_count: int, reserve: Reserve, name: str) -> PatchTables[Tensor]:
    row_count = token_count * spec.patches_per_token + spec.class_token
    windowed = bool(spec.windowed_layers)
    return PatchTables(
        reserve(name, (token_count,), torch.int32),
        reserve(name, (row_count if spec.rope_theta else 0, 3), torch.int32),
        reserve(name, (row_count, tap_count(spec)), torch.int32),
        reserve(name, (row_count, tap_count(spec)), torch.float32),
        reserve(name, (row_count * windowed,), torch.int32),
        reserve(name, (row_count * windowed,), torch.int32),
        reserve(name, (2 * token_count * windowed,), torch.int32),
    )


def lay_out(spec: VisionSpec, row_count: int, column_count: int, band_tokens: int) -> PatchLayout:
    """For a tile of that many rows and columns of tokens."""
    token_count, unit, merge = row_count * column_count, spec.patches_per_token, spec.merge_size
    order = np.arange(token_count, dtype=np.int32)
    slots = positions = starts = order[:0]
    if spec.windowed_layers:
        side = spec.window_side
        windows = order // column_count // side * -(-column_count // side) + order % column_count // side
        order = np.argsort(windows, kind="stable").astype(np.int32)
        bands, slots, positions, starts = _windowed_bands(spec, np.bincount(windows).tolist(), band_tokens)
    else:
        bands = [
            Band(slice(a * unit, b * unit + (spec.class_token and b == token_count)), slice(a, b), slice(0))
            for a, b in pairwise([*range(0, token_count, band_tokens), token_count])
        ]
    places = np.argsort(order)
    if spec.tokens_by_column:
        places = places.reshape(row_count, column_count).T.flatten()

    within = np.arange(unit, dtype=np.int32)
    rows = ((order // column_count * merge)[:, None] + within // merge).flatten()
    columns = ((order % column_count * merge)[:, None] + within % merge).flatten()
    rotary = np.stack([0 * rows, rows, columns], axis=1)[: len(rows) if spec.rope_theta else 0]
    taps, weights = _taps(spec, rows, columns)
    return PatchLayout(order, PatchTables(places, rotary, taps, weights, slots, positions, starts), bands)


def _windowed_bands(
    spec: VisionSpec, window_tokens: list[int], band_tokens: int
) -> tuple[list[Band], np.ndarray, np.ndarray, np.ndarray]:
    unit, groups = spec.patches_per_token, [window_tokens[:1]]
    for size in window_tokens[1:]:
        if sum(groups[-1]) + size > band_tokens or len(groups[-1]) == band_windows(spec, band_tokens):
            groups.append([])
        groups[-1].append(size)

    bands: list[Band] = []
    slots, positions, starts = [], [], []
    first = first_start = 0
    for group in groups:
        sizes, end, end_start = np.array(group) * unit, first + sum(group), first_start + len(group) + 1
        bands.append(Band(slice(first * unit, end * unit), slice(first, end), slice(first_start, end_start)))
        starts.append(np.concatenate([[0], sizes.cumsum()]))
        slots.append(np.arange(len(group)).repeat(sizes))
        positions.append(np.arange(sizes.sum()) - starts[-1][slots[-1]])
        first, first_start = end, end_start
    return bands, np.concatenate(slots), np.concatenate(positions), np.concatenate(starts)


def _taps(spec: VisionSpec, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    side = spec.position_side
    if not side:
        return np.empty((0, 0), np.int32), np.empty((0, 0), np.float32)
    if spec.tile_size:  # a class token has the table's first row
        own = np.append(rows * side + columns + spec.class_token, [0] * spec.class_token)[:, None]
        return own, np.ones(own.shape, np.float32)
    (row_taps, row_weights), (column_taps, column_weights) = _stretch(rows, side), _stretch(columns, side)
    taps = row_taps[:, :, None] * side + column_taps[:, None, :]
    return taps.reshape(-1, 4), (row_weights[:, :, None] * column_weights[:, None, :]).reshape(-1, 4)


def _stretch(indices: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The two entries of the table around each index, and their weights. The ends of both axes coincide."""
    place = indices.astype(np.float32) * np.float32(side - 1) / np.float32(max(indices.max(), 1))
    below = np.floor(place)
    taps = np.stack([below, np.minimum(below + 1, side - 1)], axis=1).astype(np.int32)
    return taps, np.stack([1 - (place - below), place - below], axis=1)
