"""Rounds x to 8 bits, in the groups in which it will be multiplied.

A group becomes a record: its integers, from -127 to 127; the float that 1 stands for, which is not finite
unless the whole group is; and a term for the weights' zeros. With offsets that is the group's sum, as a
float. Otherwise it is an integer: the dot product that codes of zero would give, negated.

A block's records are `[groups, tokens]`, which is the order in which a product reads them.
"""

from ullage_kernels.cpu.functions import ROUNDER
from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Floats, Ints, as_bytes, as_floats, stack_floats
from ullage_kernels.cpu.language.tiles import bits_of, fma, lane_max_magnitude, lane_sum
from ullage_kernels.cpu.language.transfers import load, store
from ullage_kernels.cpu.products.shares import first_token
from ullage_kernels.cpu.quantized.blocks import Block, QuantizedJob, block_tokens, group_count
from ullage_kernels.cpu.quantized.layout import Layout

ROUNDED_PER_TASK = 8
_ROUNDER_BITS = 0x4B40_0000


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
            size = block_tokens(stop - first)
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
    integers = bits_of(fma(values, 127 / max(highest, 1e-30), ROUNDER)) - _ROUNDER_BITS
    store(as_bytes(record), integers)
    scale = highest * (1 / 127)
    as_floats(record)[layout.quads] = scale
    if layout.has_offsets:
        as_floats(record)[layout.quads + 1] = scale * lane_sum(integers)
    else:
        record[layout.quads + 1] = -layout.zero * lane_sum(integers)
