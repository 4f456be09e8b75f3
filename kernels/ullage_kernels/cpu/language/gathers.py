"""Reads one row of a tile from several places."""

from typing import Any

from numba import types

from ullage_kernels.cpu.language.formats import widened
from ullage_kernels.cpu.language.pointers import I64, STORAGE, primitive
from ullage_kernels.cpu.language.tiles import TileType, concatenated, joined
from ullage_kernels.cpu.language.transfers import read


@primitive
def gather_runs(_: Any, pointer: Any, offsets: Any, count: Any, runs: Any, lanes: Any) -> Any:
    """One row of floats: `runs` runs of `lanes` each, both constant powers of two.

    Run i is read at `pointer + offsets[i]`. From `count` on, the first is read again in its place.
    """
    tile = TileType(types.float32, 1, runs.literal_value * lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, parts = builder.load(args[1]), []
        for run in range(runs.literal_value):
            own = builder.load(builder.gep(args[1], [I64(run)]))
            offset = builder.select(builder.icmp_signed(">", args[2], I64(run)), own, first)
            stored = read(
                builder, builder.gep(args[0], [offset]), STORAGE[pointer.element], lanes.literal_value
            )
            parts.append(widened(builder, stored, pointer.element))
        return joined(builder, [concatenated(builder, parts)])

    return tile(pointer, offsets, types.int64, runs, lanes), emit
