"""Three rotary positions for each token, for models that give an image's tokens a row and a column.

Text has one position three times. An image's tokens share the first, and add their row to the second and
their column to the third. Later text goes on from the largest, so it lags behind its place in the cache.
"""

import numpy as np

from ullage.messages.steps import Chunk, SlotAssignment, TileGrid


class RotaryPositions:
    """All of it follows from where the images are, so a replayed sequence gets the same positions."""

    def __init__(self, slot_count: int) -> None:
        self._grids: dict[int, list[TileGrid]] = {}  # by slot, for sequences with images
        self._lags = np.zeros(slot_count, np.int32)  # of the text after the last image

    def assign(self, assignment: SlotAssignment) -> None:
        self._grids.pop(assignment.slot, None)
        if assignment.grids:
            self._grids[assignment.slot] = assignment.grids
        self._lags[assignment.slot] = sum(map(_lag, assignment.grids))

    def fill(self, out: np.ndarray, chunks: list[Chunk], slots: np.ndarray, positions: np.ndarray) -> None:
        """`out` is `[tokens, 3]`. `slots` and `positions` have an entry for each token."""
        out[:] = (positions - self._lags[slots])[:, None]
        if not self._grids:
            return
        end = 0
        for chunk in chunks:
            first, end = end, end + chunk.token_count
            grids = self._grids.get(chunk.slot)
            if grids and chunk.start < _end(grids[-1]):
                _fill_among_images(out[first:end], chunk.start, grids)


def _fill_among_images(out: np.ndarray, start: int, grids: list[TileGrid]) -> None:
    """Each image that has not ended before a token gives that token its lag back."""
    for grid in grids:
        first, end = (min(max(edge - start, 0), len(out)) for edge in (grid.position, _end(grid)))
        out[:end] += _lag(grid)
        index = np.arange(first, end) + (start - grid.position)
        out[first:end] += np.stack([0 * index, *np.divmod(index, grid.column_count)], axis=1) - index[:, None]


def _end(grid: TileGrid) -> int:
    return grid.position + grid.row_count * grid.column_count


def _lag(grid: TileGrid) -> int:
    return grid.row_count * grid.column_count - max(grid.row_count, grid.column_count)
