"""Rotates queries and keys, and writes keys and values to the paged cache.

One head's part of a block is a run of spans, each of SPAN positions:

    keys     [head_size, SPAN]               so that scores are computed with one position to a lane
    values   [head_size / SPAN, SPAN, SPAN]  by slice of the head, position, then element of the slice

A cache of latents has keys only. Transposing each square of a span of keys gives a span of values.
"""

from typing import NamedTuple

from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Floats, Ints, Longs, Stored, stack_floats
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.language.transfers import load, load_first, scatter, store, store_first
from ullage_kernels.cpu.norms import normalize_row

SPAN = 16
MAX_HEAD_SIZE = 512
_TOKENS_PER_TASK = 32


class PagedBatch(NamedTuple):
    """A batch, and one layer's cache."""

    token_count: int
    slots: Ints
    positions: Ints
    block_table: Ints
    table_width: int
    keys: Stored
    value_offset: int  # elements from a span of keys to the same span of values, or to the staged latents
    block_stride: int
    block_shift: int  # log2 of the block size
    head_count: int
    kv_head_count: int
    head_size: int
    value_size: int  # less than `head_size` for latents, whose values are the start of their keys


class RotaryJob(NamedTuple):
    pages: PagedBatch
    qkv: Floats
    heads_per_token: int
    written_count: int  # KV heads, or 0 if the layer writes nothing
    first_value: int  # heads from a key to its value: 0 if the keys are the values
    rotary: Floats
    rotary_size: int
    rotary_positions: Ints
    rotary_axes: Ints  # may be absent
    query_scales: Floats  # may be absent
    query_weight: Floats  # of a norm, and may be absent
    query_epsilon: float
    key_weight: Floats
    key_epsilon: float
    value_weight: Floats
    value_epsilon: float
    no_bias: Floats  # address 0
    pool: Longs


@inlined
def key_offset(pages: PagedBatch, slot: int, kv_head: int, position: int) -> int:
    """Elements from `pages.keys` to the span that holds a position's key."""
    block = pages.block_table[slot * pages.table_width + (position >> pages.block_shift)]
    within = (kv_head << pages.block_shift) + (position & ((1 << pages.block_shift) - SPAN))
    return block * pages.block_stride + within * pages.head_size


def rotate_and_cache(job: RotaryJob) -> None:
    in_parallel(_cache_tokens, job, -(-job.pages.token_count // _TOKENS_PER_TASK), job.pool)


@routine
def _cache_tokens(job: RotaryJob, task: int, thread: int) -> None:
    pages, size, half = job.pages, job.pages.head_size, job.rotary_size // 2
    mixed_angles, normed_value = stack_floats(MAX_HEAD_SIZE), stack_floats(MAX_HEAD_SIZE)
    for token in range(task * _TOKENS_PER_TASK, min((task + 1) * _TOKENS_PER_TASK, pages.token_count)):
        row, slot, position = (
            job.qkv + token * job.heads_per_token * size,
            pages.slots[token],
            pages.positions[token],
        )
        angles = job.rotary + job.rotary_positions[token] * job.rotary_size
        if job.rotary_axes:
            angles = mixed_angles
            for pair in range(half):
                source = (
                    job.rotary + job.rotary_positions[3 * token + job.rotary_axes[pair]] * job.rotary_size
                )
                angles[pair], angles[half + pair] = source[pair], source[half + pair]
        for head in range(pages.head_count + job.written_count):
            x, kv_head = row + head * size, head - pages.head_count
            span, lane = pages.keys + key_offset(pages, slot, max(kv_head, 0), position), position % SPAN
            weight, epsilon = job.query_weight, job.query_epsilon
            if kv_head >= 0:  # the value goes first, since it may be the key as it comes
                value, weight, epsilon = x + job.first_value * size, job.key_weight, job.key_epsilon
                if job.value_weight:
                    normalize_row(value, size, job.value_weight, job.no_bias, job.value_epsilon, normed_value)
                    value = normed_value
                for at in range(0, size, SPAN):
                    store(span + (pages.value_offset + (at + lane) * SPAN), load(value + at, SPAN))
            if weight:
                normalize_row(x, size, weight, job.no_bias, epsilon, x)
            rotate(x, angles, half)
            if kv_head >= 0:
                for at in range(0, size, SPAN):
                    scatter(span + (at * SPAN + lane), SPAN, load(x + at, SPAN))
            elif job.query_scales:
                for at in range(0, size, SPAN):
                    store(x + at, load(x + at, SPAN) * job.query_scales[position])


@inlined
def rotate(x: Floats, angles: Floats, half: int) -> None:
    for at in range(0, half, SPAN):
        left = half - at
        cos, sin = load_first(angles + at, left, SPAN), load_first(angles + (half + at), left, SPAN)
        first, second = load_first(x + at, left, SPAN), load_first(x + (half + at), left, SPAN)
        store_first(x + at, left, first * cos - second * sin)
        store_first(x + (half + at), left, second * cos + first * sin)
