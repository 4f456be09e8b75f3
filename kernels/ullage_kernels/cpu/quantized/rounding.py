"""Rounds x to 8 bits, in the groups in which it will be multiplied.

A group becomes a record of 32-bit words:

1. Its integers, a quad to a word.
2. The float that 1 stands for, which is NaN unless the whole group is finite.
3. With offsets, the group's sum as a float. Otherwise the integer from which a dot product starts, which
   takes away the codes' zero.
4. If the layout uses `winograd`, the integer from which that dot product starts.

A block's records are `[groups, tokens]`, which is the order in which a product reads them.
"""

from numba import float32

from ullage_kernels.cpu.functions import ROUNDER, ROUNDER_BITS
from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Floats, Ints, as_bytes, as_floats, stack_floats
from ullage_kernels.cpu.language.tiles import bits_of, fma, lane_max_magnitude, lane_sum
from ullage_kernels.cpu.language.transfers import load, store
from ullage_kernels.cpu.products.shares import first_token
from ullage_kernels.cpu.quantized.blocks import Block, QuantizedJob, block_tokens, group_count
from ullage_kernels.cpu.quantized.layout import Layout
from ullage_kernels.cpu.quantized.winograd import input_excess

ROUNDED_PER_TASK = 8


@inlined
def first_record(job: QuantizedJob, block: Block, group: int) -> Ints:
    index = block.first_token * group_count(job.weights) + group * block.token_count
    return job.records + index * job.weights.layout.record_words


@routine
def round_tokens(job: QuantizedJob, task: int, thread: int) -> None:
    low, high = task * ROUNDED_PER_TASK, (task + 1) * ROUNDED_PER_TASK
    for matrix in range(job.product.matrix_count):
        first, stop = first_token(job.product, matrix), first_token(job.product, matrix + 1)
        for token in range(max(first, low), min(stop, high)):
            size = block_tokens(stop - first, job.product.columns)
            start = token - (token - first) % size
            _round_token(job, Block(matrix, start, min(size, stop - start)), token)


@inlined
def _round_token(job: QuantizedJob, block: Block, token: int) -> None:
    layout, columns = job.weights.layout, job.weights.columns
    x, origins = job.product.x + token * columns, job.weights.table + block.matrix * columns
    gathered = stack_floats(layout.group)
    for group in range(group_count(job.weights)):
        at = group * layout.group
        source = x + at
        if layout.is_sorted:
            for index in range(layout.group):
                gathered[index] = x[origins[at + index]]
            source = gathered
        elif columns - at < layout.group:
            for index in range(layout.group):
                gathered[index] = source[index] if at + index < columns else 0.0
            source = gathered
        record = first_record(job, block, group) + (token - block.first_token) * layout.record_words
        _round_group(layout, source, record)


@inlined
def _round_group(layout: Layout, x: Floats, record: Ints) -> None:
    values = load(x, layout.group)
    highest = lane_max_magnitude(values)
    steps = float32(layout.largest_input) / max(highest, float32(1e-30))
    integers = bits_of(fma(values, steps, ROUNDER)) - ROUNDER_BITS
    store(as_bytes(record), integers)
    poison = highest - highest  # an infinite scale could make every output -inf, which relu would hide
    scale, total = highest * float32(1 / layout.largest_input) + poison, lane_sum(integers)
    as_floats(record)[layout.quads] = scale
    zeros = 0 if layout.has_offsets else layout.zero * total
    if layout.has_offsets:
        as_floats(record)[layout.quads + 1] = scale * float32(total)
    else:
        record[layout.quads + 1] = -zeros
    if layout.uses_winograd:
        record[layout.quads + 2] = ROUNDER_BITS - zeros - lane_sum(input_excess(layout, integers))
