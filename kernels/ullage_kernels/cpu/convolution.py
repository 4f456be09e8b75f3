"""The first half of a recurrence: each token's convolved heads and gates, which depend on no matrix.

The query heads, the key heads and the value heads are numbered together here, in the order of their
channels. A channel adds its bias and then its taps, from the oldest input to the newest. A sum of squares
adds element i to lane i % STRIP, and folds the lanes in halves.
"""

import math
from typing import NamedTuple

from ullage_kernels.cpu.functions import sigmoid
from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Floats, Ints, Longs, stack_floats
from ullage_kernels.cpu.language.threads import in_parallel, pool_size
from ullage_kernels.cpu.language.tiles import fma, full, lane_sum
from ullage_kernels.cpu.language.transfers import load, store

STRIP = 16
MAX_SIZE = 256
_TOKENS_PER_TASK = 16


class Layer(NamedTuple):
    """As `operands.Recurrence`."""

    is_delta: bool
    head_count: int
    key_head_count: int
    key_size: int
    value_size: int
    tap_count: int
    taps: Floats
    bias: Floats  # may be absent
    log_decay: Floats
    step_bias: Floats
    skip: Floats  # may be absent


class RecurrenceJob(NamedTuple):
    layer: Layer
    channels: Floats
    channel_stride: int
    logits: Floats
    logit_stride: int
    out: Floats
    token_count: int
    slots: Ints
    positions: Ints
    chunk_starts: Ints
    chunk_count: int
    states: Floats  # a row is the last inputs, [taps - 1, channels] with the oldest first, then the matrices
    state_stride: int
    convolved: Floats  # scratch: [tokens, size] for one head after another
    gates: Floats  # scratch [value heads, tokens, 2]: the decay, and the strength of the write
    pool: Longs


class Chunk(NamedTuple):
    start: int
    end: int
    is_first: bool  # of its sequence, so that the state holds nothing yet
    state: Floats


@inlined
def chunk_at(job: RecurrenceJob, index: int) -> Chunk:
    start, end = job.chunk_starts[index], job.chunk_starts[index + 1]
    return Chunk(start, end, job.positions[start] == 0, job.states + job.slots[start] * job.state_stride)


@inlined
def channel_count(layer: Layer) -> int:
    return 2 * layer.key_head_count * layer.key_size + layer.head_count * layer.value_size


@inlined
def head_channels(layer: Layer, head: int) -> tuple[int, int]:
    """A head's first channel, and its size."""
    value_head = head - 2 * layer.key_head_count
    if value_head < 0:
        return head * layer.key_size, layer.key_size
    return 2 * layer.key_head_count * layer.key_size + value_head * layer.value_size, layer.value_size


@inlined
def convolved_head(job: RecurrenceJob, head: int, token: int) -> Floats:
    channel, size = head_channels(job.layer, head)
    return job.convolved + (channel * job.token_count + token * size)


@routine
def fill_with_zeros(x: Floats, count: int) -> None:
    for at in range(0, count, STRIP):
        store(x + at, full(1, STRIP, 0.0))


def convolve(job: RecurrenceJob) -> None:
    """A few tokens make too few tasks, so their heads are then shared out too."""
    run_count = -(-job.token_count // _TOKENS_PER_TASK)
    part_count = -(-pool_size(job.pool) // run_count)
    in_parallel(_convolve_part, (job, part_count), run_count * part_count, job.pool)


@routine
def _convolve_part(work: tuple[RecurrenceJob, int], task: int, thread: int) -> None:
    job, part_count = work
    layer = job.layer
    first, part = task // part_count * _TOKENS_PER_TASK, task % part_count
    head_count, index = 2 * layer.key_head_count + layer.head_count, 0
    zeros = stack_floats(MAX_SIZE)
    fill_with_zeros(zeros, MAX_SIZE)
    for token in range(first, min(first + _TOKENS_PER_TASK, job.token_count)):
        while job.chunk_starts[index + 1] <= token:
            index += 1
        chunk = chunk_at(job, index)
        for head in range(head_count * part // part_count, head_count * (part + 1) // part_count):
            channel, size = head_channels(layer, head)
            out, sums = convolved_head(job, head, token), layer.bias + channel if layer.bias else zeros
            for tap in range(layer.tap_count):
                inputs = _inputs(job, chunk, token + 1 + tap - layer.tap_count, channel, zeros)
                taps = layer.taps + (tap * channel_count(layer) + channel)
                for at in range(0, size, STRIP):
                    store(
                        out + at,
                        fma(load(inputs + at, STRIP), load(taps + at, STRIP), load(sums + at, STRIP)),
                    )
                sums = out
            squares = full(1, STRIP, 0.0)
            for at in range(0, size, STRIP):
                x = load(out + at, STRIP)
                x = x * sigmoid(x)
                store(out + at, x)
                squares = fma(x, x, squares)
            if head >= 2 * layer.key_head_count:
                _write_gates(job, token, head - 2 * layer.key_head_count)
            elif layer.is_delta:
                scale = 1 / math.sqrt(
                    (lane_sum(squares) + 1e-6) * (size if head < layer.key_head_count else 1)
                )
                for at in range(0, size, STRIP):
                    store(out + at, load(out + at, STRIP) * scale)


@inlined
def _inputs(job: RecurrenceJob, chunk: Chunk, token: int, channel: int, zeros: Floats) -> Floats:
    """A token's inputs from `channel` on. The token may be one of those just before the chunk."""
    layer = job.layer
    if token >= chunk.start:
        return job.channels + (token * job.channel_stride + channel)
    row = token - chunk.start + layer.tap_count - 1
    return zeros if chunk.is_first else chunk.state + (row * channel_count(layer) + channel)


@inlined
def _write_gates(job: RecurrenceJob, token: int, head: int) -> None:
    layer = job.layer
    logits, gates = job.logits + token * job.logit_stride, job.gates + 2 * (head * job.token_count + token)
    logit = logits[head] + layer.step_bias[head]
    step = logit if logit > 20 else math.log1p(math.exp(logit))
    gates[0] = math.exp(-math.exp(layer.log_decay[head]) * step)
    gates[1] = 1 / (1 + math.exp(-logits[layer.head_count + head])) if layer.is_delta else step


@routine
def keep_last_inputs(job: RecurrenceJob, chunk: Chunk, part: int, part_count: int) -> None:
    """Update a share of the state's channels, once every token of the chunk has been convolved."""
    layer = job.layer
    head_count, zeros = 2 * layer.key_head_count + layer.head_count, stack_floats(MAX_SIZE)
    fill_with_zeros(zeros, MAX_SIZE)
    for row in range(layer.tap_count - 1):
        for head in range(head_count * part // part_count, head_count * (part + 1) // part_count):
            channel, size = head_channels(layer, head)
            inputs = _inputs(job, chunk, chunk.end + 1 + row - layer.tap_count, channel, zeros)
            for at in range(0, size, STRIP):
                store(chunk.state + (row * channel_count(layer) + channel + at), load(inputs + at, STRIP))
