"""Products with, and look-ups in, row-major weights of 16 or 32 bits or of int8."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ullage_kernels.formats import GROUP_SIZE, group_count
from ullage_kernels.gpu import launch
from ullage_kernels.gpu.elementwise import tile_indices
from ullage_kernels.operands import Matrix

FEW_TOKENS = 64

_GROUP_SIZE = tl.constexpr(GROUP_SIZE)


class Tiling(NamedTuple):
    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int

    def constants(self) -> dict[str, int]:
        tile = {"TILE_TOKENS": self.tokens, "TILE_ROWS": self.rows, "TILE_COLUMNS": self.columns}
        return {**tile, "num_warps": self.warps, "num_stages": self.stages}


def tiling_for(dtype: torch.dtype, matrix: Matrix, *, few_tokens: bool) -> Tiling:
    """Tiles for `product_tile` on activations of `dtype`, within the 99 KiB of shared memory of sm_89."""
    if dtype == torch.float32 or matrix.format.dtype not in (dtype, torch.int8):
        return Tiling(tokens=32, rows=64, columns=32, warps=4, stages=3)  # no tensor cores, so in registers
    if few_tokens:  # the product is bound by reading the weights: many programs, long reads
        return Tiling(tokens=16, rows=32, columns=256, warps=4, stages=3)
    if matrix.format.scaled:
        # One stage: with more, Hopper's product is still reading its weights from registers when the next
        # ones are widened into them (https://github.com/triton-lang/triton/issues/9433).
        return Tiling(tokens=128, rows=128, columns=64, warps=8, stages=1)
    return Tiling(tokens=128, rows=256, columns=64, warps=8, stages=3)


def multiply(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    """out = x @ W.T, without the bias.

    `addmm` would send some shapes to cuBLASLt, which may allocate a workspace when it first meets one.
    """
    if matrix.scales is None:
        torch.mm(x, matrix.values.t(), out=out)
        return
    token_count = x.shape[0]
    tiling = tiling_for(x.dtype, matrix, few_tokens=token_count <= FEW_TOKENS)
    launch.run(
        _multiply_int8,
        (launch.tile_count(token_count, tiling.tokens), launch.tile_count(matrix.rows, tiling.rows)),
        x,
        matrix.values,
        matrix.scales,
        out,
        token_count,
        matrix.rows,
        COLUMNS=matrix.columns,
        GROUPS=matrix.scales.shape[1],
        **tiling.constants(),
    )


def multiply_by_head(x: Tensor, stack: Matrix, out: Tensor) -> None:
    """out[:, h] = x[:, h] @ W[h].T. Both are `[tokens, heads, size]`, and `x` may be part of each head."""
    token_count, head_count, _ = x.shape
    tiling = tiling_for(x.dtype, stack, few_tokens=token_count <= FEW_TOKENS)
    tiling = tiling._replace(
        rows=min(tiling.rows, launch.padded(stack.rows)),
        columns=min(tiling.columns, max(GROUP_SIZE, launch.padded(stack.columns))),
    )
    launch.run(
        _multiply_by_head,
        (
            launch.tile_count(token_count, tiling.tokens),
            launch.tile_count(stack.rows, tiling.rows),
            head_count,
        ),
        x,
        stack.values,
        stack.scales,
        out,
        token_count,
        HEADS=head_count,
        HEAD_STRIDE=x.stride(1),
        ROWS=stack.rows,
        COLUMNS=stack.columns,
        GROUPS=group_count(stack.columns),
        **tiling.constants(),
    )


def embed(table: Matrix, ids: Tensor, first_id: int, scale: float, out: Tensor) -> None:
    arguments = (ids, table.values, table.scales, out, first_id, table.rows, float(scale))
    launch.run_over_rows(_embed, out.shape, *arguments, GROUPS=group_count(table.columns))


@triton.jit
def product_tile(
    inputs: tl.tensor,
    is_input: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    is_row: tl.tensor,
    COLUMNS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The float32 products `[inputs, rows]`, summed in column order, given a pointer to the start of each.

    Int8 weights are scaled in float32 and rounded to the inputs' dtype. They are the left operand, which
    tensor cores take from registers. Float weights of another dtype than the inputs multiply in float32.
    """
    TILE_ROWS: tl.constexpr = rows.shape[0]
    TILE_GROUPS: tl.constexpr = TILE_COLUMNS // _GROUP_SIZE
    if scales is None:
        sums = tl.full((inputs.shape[0], TILE_ROWS), 0.0, tl.float32)
    else:
        sums = tl.full((TILE_ROWS, inputs.shape[0]), 0.0, tl.float32)
    for step in range((COLUMNS + TILE_COLUMNS - 1) // TILE_COLUMNS):
        columns = step * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
        x = tl.load(inputs[:, None] + columns, is_input[:, None] & (columns < COLUMNS), 0.0)
        weights = tl.load(rows[:, None] + columns, is_row[:, None] & (columns < COLUMNS), 0)
        if scales is None:
            if weights.dtype != x.dtype:
                x, weights = x.to(tl.float32), weights.to(tl.float32)
            sums = tl.dot(x, tl.trans(weights), sums, input_precision="ieee")
        else:
            groups = step * TILE_GROUPS + tl.arange(0, TILE_GROUPS)[None, :]
            factors = tl.load(
                scales[:, None] + groups, is_row[:, None] & (groups * _GROUP_SIZE < COLUMNS), 0.0
            )
            factors = tl.broadcast_to(factors[:, :, None], (TILE_ROWS, TILE_GROUPS, _GROUP_SIZE))
            weights = weights.to(tl.float32) * tl.reshape(factors, (TILE_ROWS, TILE_COLUMNS)).to(tl.float32)
            sums = tl.dot(weights.to(x.dtype), tl.trans(x), sums, input_precision="ieee")
    return sums if scales is None else tl.trans(sums)


# With `row_count` left open the LM head, whose batches differ, shares its variants with the layers.
@triton.jit(do_not_specialize=["token_count", "row_count"])
def _multiply_int8(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    token_count: tl.int32,
    row_count: tl.int32,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)).to(tl.int64)
    rows = (tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
    is_token, is_row = tokens < token_count, rows < row_count
    row_values, row_scales = values + rows * COLUMNS, scales + rows * GROUPS
    sums = product_tile(x + tokens * COLUMNS, is_token, row_values, row_scales, is_row, COLUMNS, TILE_COLUMNS)
    tl.store(out + tokens[:, None] * row_count + rows[None, :], sums, is_token[:, None] & is_row[None, :])


@triton.jit(do_not_specialize=["token_count"])
def _multiply_by_head(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    token_count: tl.int32,
    HEADS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)).to(tl.int64)
    rows, head = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.program_id(2)
    is_token, is_row = tokens < token_count, rows < ROWS
    heads, stack_rows = tokens * HEADS + head, head * ROWS + rows
    row_scales = None if scales is None else scales + stack_rows * GROUPS
    inputs, row_values = x + heads * HEAD_STRIDE, values + stack_rows * COLUMNS
    sums = product_tile(inputs, is_token, row_values, row_scales, is_row, COLUMNS, TILE_COLUMNS)
    tl.store(out + heads[:, None] * ROWS + rows[None, :], sums, is_token[:, None] & is_row[None, :])


@triton.jit(do_not_specialize=["ids", "token_count", "first_id", "row_count"])
def _embed(
    ids: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    first_id: tl.int32,
    row_count: tl.int32,
    scale: tl.float32,
    token_count: tl.int32,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    tokens, columns = tile_indices(TILE_TOKENS, TILE_WIDTH)
    inside = (tokens < token_count) & (columns < WIDTH)
    rows = tl.load(ids + tokens, tokens < token_count, 0).to(tl.int64) - first_id
    present = inside & (rows >= 0) & (rows < row_count)

    vectors = tl.load(values + rows * WIDTH + columns, present, 0).to(tl.float32)
    if scales is not None:
        vectors *= tl.load(scales + rows * GROUPS + columns // _GROUP_SIZE, present, 0.0).to(tl.float32)
    tl.store(out + tokens * WIDTH + columns, vectors * scale, inside)
