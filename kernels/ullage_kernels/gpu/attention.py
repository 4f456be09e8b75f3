"""Paged attention for any mix of chunks and decodes.

The queries that share a KV head are laid out token by token, a row for each head of the group, and cut into
tiles, so keys and values are read once for the group. A batch with too few tiles to fill the device is also
split along the context, and a second kernel merges the parts.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ullage_kernels.gpu import chunk_tiles, launch
from ullage_kernels.gpu.chunk_tiles import locate
from ullage_kernels.gpu.elementwise import soft_capped
from ullage_kernels.interface import Bounds
from ullage_kernels.operands import Attention, Batch, PagedCache
from ullage_kernels.scratch import Scratch

_PARTS = "attention scratch.parts"
_LOG_MASSES = "attention scratch.log_masses"

_SPLIT_TILE_ROWS = 32768  # a batch is split until its tiles have this many rows in all
_MOST_SPLITS = 64
_LEAST_SPLIT_KEYS = tl.constexpr(128)  # a multiple of every tile's keys
_MERGE_TILE_SIZE = 8192
_UNLIMITED = 2**30  # positions: beyond any context, yet safe to add to one in 32 bits
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in units of log2, for `exp2`


class _Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # loads go through the block table, so 5 stages are needed to run a whole step ahead


class PagedAttention:
    def __init__(self, bounds: Bounds, scratch: Scratch) -> None:
        self._bounds, self._scratch = bounds, scratch
        self._most_splits = min(
            _MOST_SPLITS, launch.tile_count(bounds.max_context, 2 * _LEAST_SPLIT_KEYS.value)
        )

    def reserve_scratch(self, attention: Attention) -> None:
        part_count = min(_SPLIT_TILE_ROWS, self._bounds.max_tokens * attention.head_count * self._most_splits)
        self._scratch.require(_PARTS, part_count * attention.head_size, torch.float32)
        self._scratch.require(_LOG_MASSES, part_count, torch.float32)

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        batch: Batch,
        cache: PagedCache,
        out: Tensor,
        rotated: Tensor | None = None,
    ) -> None:
        """`out` may be `qkv` if that holds only queries.

        With `rotated`, `[tokens, heads, size]`, the cache holds latents. Each is both key and value, and is
        followed by a part of the key that meets `rotated`.
        """
        token_count, chunk_count = qkv.shape[0], batch.chunk_starts.shape[0] - 1
        group_size = attention.head_count // attention.kv_head_count
        tiling = _long_tiling(self._bounds, attention.head_size)
        short_rows = min(max(16, launch.padded(group_size)), tiling.rows)
        # An encoder has no decodes to gain by short tiles or splits, so images of all sizes share a variant.
        most_splits = self._most_splits if attention.causal else 1
        tile_per_chunk = attention.causal and batch.longest_chunk * group_size <= short_rows
        if tile_per_chunk:
            tiling = tiling._replace(
                rows=short_rows, warps=4 if short_rows <= 32 and attention.head_size <= 256 else 8
            )
        tile_count = chunk_count if tile_per_chunk else chunk_tiles.tile_count(batch, group_size, tiling.rows)
        program_count = tile_count * attention.kv_head_count
        split_count = max(1, min(most_splits, _SPLIT_TILE_ROWS // (program_count * tiling.rows)))
        row_count = token_count * attention.head_count
        assert split_count == 1 or row_count * split_count <= len(self._scratch[_LOG_MASSES])
        rotated_size = 0 if rotated is None else rotated.shape[2]
        launch.run(
            _attend,
            (program_count, split_count),
            qkv,
            rotated,
            cache.blocks,
            attention.sinks,
            out,
            self._scratch[_PARTS],
            self._scratch[_LOG_MASSES],
            batch.slots,
            batch.positions,
            batch.chunk_starts,
            cache.block_table,
            cache.block_table.stride(0),
            cache.blocks.stride(0) if rotated is None else 0,
            cache.blocks.stride(1),
            chunk_count,
            min(attention.window or _UNLIMITED, _UNLIMITED),
            0 if attention.causal else _UNLIMITED,
            attention.scale * _LOG2_E.value,
            attention.soft_cap * _LOG2_E.value or None,
            GROUP_SIZE=group_size,
            KV_HEADS=attention.kv_head_count,
            QKV_HEADS=qkv.shape[1] // attention.head_size,
            HEAD_SIZE=attention.head_size,
            ROTATED_SIZE=rotated_size,
            ROTATED_STRIDE=0 if rotated is None else rotated.stride(1),
            BLOCK_SIZE=self._bounds.block_size,
            TILE_PER_CHUNK=tile_per_chunk,
            TILE_ROWS=tiling.rows,
            TILE_KEYS=tiling.keys,
            TILE_WIDTH=launch.padded(attention.head_size),
            TILE_ROTATED=launch.padded(rotated_size) if rotated_size else 0,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if split_count > 1:
            self._merge(row_count, attention.head_size, split_count, out)

    def _merge(self, row_count: int, head_size: int, split_count: int, out: Tensor) -> None:
        tile_splits, tile_width = launch.padded(self._most_splits), launch.padded(head_size)
        tile_rows = max(1, _MERGE_TILE_SIZE // (tile_splits * tile_width))
        launch.run(
            _merge,
            (launch.tile_count(row_count, tile_rows),),
            self._scratch[_PARTS],
            self._scratch[_LOG_MASSES],
            out,
            row_count,
            split_count,
            HEAD_SIZE=head_size,
            TILE_ROWS=tile_rows,
            TILE_SPLITS=tile_splits,
            TILE_WIDTH=tile_width,
            num_warps=8,
        )


def _long_tiling(bounds: Bounds, head_size: int) -> _Tiling:
    """The largest tiles that fit in registers, and in the 99 KiB of shared memory of sm_86 and sm_89."""
    width = launch.padded(head_size)
    if torch.float32 in (bounds.weight_dtype, bounds.kv_dtype):
        size = 64 if width <= 32 else 32 if width <= 128 else 16
        return _Tiling(rows=size, keys=size, warps=8, stages=3 if width <= 256 else 1)
    if width > 256:
        return _Tiling(rows=32, keys=32, warps=8, stages=3)
    if width > 128:
        return _Tiling(rows=64, keys=32, warps=8, stages=3)
    return _Tiling(rows=128, keys=64, warps=8, stages=5 if bounds.kv_dtype == bounds.weight_dtype else 3)


@triton.jit(
    do_not_specialize=[
        "slots",
        "positions",
        "chunk_starts",
        "block_table",
        "table_stride",
        "chunk_count",
        "window",
        "lookahead",
    ]
)
def _attend(
    qkv: tl.tensor,
    rotated: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    log_masses: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    chunk_starts: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.int32,
    values_offset: tl.int64,
    block_stride: tl.int64,
    chunk_count: tl.int32,
    window: tl.int32,
    lookahead: tl.int32,
    log2_scale: tl.float32,
    log2_cap: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QKV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTATED_SIZE: tl.constexpr,
    ROTATED_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_PER_CHUNK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    TILE_ROTATED: tl.constexpr,
) -> None:
    """One tile of queries against one split of its keys, by online softmax in position order.

    A query at p sees positions above p - window, up to p + lookahead or the end of its chunk. Products take
    operands in the dtype of `qkv` and sum in float32. With several splits the results go to `parts`,
    `[tokens * heads, splits, head_size]`, and the log2 of their softmax denominators to `log_masses`.
    """
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, split_count = tl.program_id(1), tl.num_programs(1)
    if TILE_PER_CHUNK:
        chunk, tiles_after = tile, 0
    else:
        chunk, tiles_after = locate(tile, chunk_starts, chunk_count, GROUP_SIZE, TILE_ROWS)
    first_token = tl.load(chunk_starts + chunk)
    length = tl.load(chunk_starts + chunk + 1) - first_token
    # A chunk's last tile has the most keys, so it is started first.
    tiles_before = (length * GROUP_SIZE + TILE_ROWS - 1) // TILE_ROWS - 1 - tiles_after
    if tiles_before < 0:
        return

    first_row = tiles_before * TILE_ROWS
    rows = first_row + tl.arange(0, TILE_ROWS)
    is_row = rows < length * GROUP_SIZE
    tokens = (first_token + rows // GROUP_SIZE).to(tl.int64)
    heads = kv_head * GROUP_SIZE + rows % GROUP_SIZE
    out_rows = tokens * (GROUP_SIZE * KV_HEADS) + heads
    part_rows = out_rows * split_count + split

    first_position = tl.load(positions + first_token)
    asking = first_position + rows // GROUP_SIZE
    begin = tl.maximum(first_position + first_row // GROUP_SIZE - window + 1, 0)
    end = first_position + tl.minimum((first_row + TILE_ROWS - 1) // GROUP_SIZE + lookahead + 1, length)
    aligned_begin = begin // TILE_KEYS * TILE_KEYS
    span = ((end - aligned_begin - 1) // (split_count * _LEAST_SPLIT_KEYS) + 1) * _LEAST_SPLIT_KEYS
    split_begin = aligned_begin + split * span
    if split_begin >= end:
        tl.store(log_masses + part_rows, float("-inf"), is_row)
        return

    columns = tl.arange(0, TILE_WIDTH)[None, :]
    inside = is_row[:, None] & (columns < HEAD_SIZE)
    query_rows = tokens * QKV_HEADS + heads
    queries = tl.load(qkv + query_rows[:, None] * HEAD_SIZE + columns, inside, 0.0)
    if rotated is not None:
        rotated_columns = tl.arange(0, TILE_ROTATED)[None, :]
        is_rotated = rotated_columns < ROTATED_SIZE
        rotated_places = rotated + out_rows[:, None] * ROTATED_STRIDE + rotated_columns
        rotated_queries = tl.load(rotated_places, is_row[:, None] & is_rotated, 0.0)
    table_row = block_table + tl.load(slots + first_token).to(tl.int64) * table_stride
    lowest, highest = (asking - window + 1)[:, None], tl.minimum(asking + lookahead, end - 1)[:, None]

    peak = tl.full((TILE_ROWS,), -1e30, tl.float32)  # finite, for rows that see nothing in their first keys
    mass = tl.full((TILE_ROWS,), 0.0, tl.float32)
    if sinks is not None:  # they are counted once, in the first split, which always has keys
        sink = tl.load(sinks + heads, split == 0, float("-inf")) * _LOG2_E
        peak = tl.maximum(peak, sink)
        mass = tl.exp2(sink - peak)
    sums = tl.full((TILE_ROWS, TILE_WIDTH), 0.0, tl.float32)
    for first_key in range(split_begin, tl.minimum(split_begin + span, end), TILE_KEYS):
        context = first_key + tl.arange(0, TILE_KEYS)
        blocks = tl.load(table_row + context // BLOCK_SIZE, context < end, 0).to(tl.int64)
        places = (kv_head * BLOCK_SIZE + context % BLOCK_SIZE) * (HEAD_SIZE + ROTATED_SIZE)
        entries = cache + (blocks * block_stride + places)[:, None]
        # A zero weight would not cancel a stale NaN, so keys and values that no query sees are not read.
        is_seen = ((context >= begin) & (context < end))[:, None]
        wanted = is_seen & (columns < HEAD_SIZE)
        keys = tl.load(entries + columns, wanted, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if rotated is None:
            values = tl.load(entries + values_offset + columns, wanted, 0.0).to(queries.dtype)
        else:
            values = keys
            tails = tl.load(entries + HEAD_SIZE + rotated_columns, is_seen & is_rotated, 0.0).to(
                queries.dtype
            )
            scores = tl.dot(rotated_queries, tl.trans(tails), scores, input_precision="ieee")

        scores *= log2_scale
        if log2_cap is not None:
            scores = soft_capped(scores, log2_cap)
        scores = tl.where((context[None, :] >= lowest) & (context[None, :] <= highest), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        sums = tl.dot(weights.to(queries.dtype), values, sums * decay[:, None], input_precision="ieee")
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)

    divisor = tl.where(mass == 0, 1.0, mass)
    sums /= divisor[:, None]
    if split_count == 1:
        tl.store(out + out_rows[:, None] * HEAD_SIZE + columns, sums, inside)
    else:
        tl.store(parts + part_rows[:, None] * HEAD_SIZE + columns, sums, inside)
        tl.store(log_masses + part_rows, peak + tl.log2(divisor), is_row)


@triton.jit(do_not_specialize=["row_count", "split_count"])
def _merge(
    parts: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    row_count: tl.int32,
    split_count: tl.int32,
    HEAD_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    """The mean of each row's parts, weighted by their masses. A split without keys has a stale part."""
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    splits, columns = tl.arange(0, TILE_SPLITS)[None, :], tl.arange(0, TILE_WIDTH)[None, :]
    part_rows = tl.minimum(rows, row_count - 1) * split_count + splits
    logs = tl.load(log_masses + part_rows, splits < split_count, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 1)[:, None])

    written = (logs != float("-inf"))[:, :, None] & (columns < HEAD_SIZE)[:, None, :]
    values = tl.load(parts + part_rows[:, :, None] * HEAD_SIZE + columns[:, None, :], written, 0.0)
    means = tl.sum(values * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + rows * HEAD_SIZE + columns, means, (rows < row_count) & (columns < HEAD_SIZE))
