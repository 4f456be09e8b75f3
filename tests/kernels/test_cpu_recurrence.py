"""The CPU recurrences against the reference set, and against themselves in other chunks."""

import math

import pytest
import torch

from tests.kernels.test_cpu_kernels import assert_same_bits, batch_of, both, build, chunkings
from ullage_kernels.operands import Recurrence

LENGTH = 100
SHAPES = {  # the rule, value heads, key heads, key size, value size, taps
    "delta": ("delta", 4, 2, 32, 48, 4),
    "largest": ("delta", 1, 1, 256, 256, 8),
    "mamba2": ("mamba2", 6, 2, 48, 16, 4),
    "two-taps": ("mamba2", 3, 1, 16, 80, 2),
}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


class Layer:
    """The same seed gives every layer of a shape the same weights and sequences. Its states begin as NaN."""

    def __init__(self, kernels, shape):
        rule, head_count, key_head_count, key_size, value_size, tap_count = shape
        torch.manual_seed(0)
        self.kernels, self.width = kernels, 2 * key_head_count * key_size + head_count * value_size
        self.recurrence = Recurrence(
            rule=rule,
            head_count=head_count,
            key_head_count=key_head_count,
            key_size=key_size,
            value_size=value_size,
            taps=torch.randn(tap_count, self.width) / tap_count**0.5,
            bias=None if rule == "delta" else torch.randn(self.width) / 4,
            log_decay=torch.linspace(-5, 2, head_count),
            step_bias=torch.randn(head_count),
            skip=None if rule == "delta" else torch.randn(head_count),
        )
        kernels.reserve_scratch(self.recurrence)
        self.sequences = torch.randn(3, LENGTH, self.width + head_count * (2 if rule == "delta" else 1))
        self.sequences[:, 30:32, self.width :] = torch.tensor([[100.0], [-100.0]])
        self.rows = torch.full((4, self.recurrence.state_size + 16), math.nan)

    def step(self, chunks):
        batch, recurrence = batch_of(chunks), self.recurrence
        rows = torch.cat([self.sequences[slot][begin:end] for slot, begin, end in chunks])
        channels, logits = rows[:, : self.width], rows[:, self.width :].contiguous()
        fenced = torch.full((len(rows) + 2, recurrence.head_count * recurrence.value_size), 7.0)
        self.kernels.recur(channels, logits, recurrence, batch, self.rows[:, :-16], fenced[1:-1])
        assert (fenced[[0, -1]] == 7).all()
        assert self.rows[3].isnan().all() and self.rows[:, -16:].isnan().all()
        return fenced[1:-1].split(batch.chunk_starts.diff().tolist())


@each_shape
def test_recurrences_match_the_reference(shape):
    layers = [Layer(kernels, shape) for kernels in both()]
    for chunks in [
        [(2, 0, 40), (0, 0, 1), (1, 0, 2)],
        [(0, 1, 2), (1, 2, 35), (2, 40, 41)],
        [(2, 0, 3), (0, 2, 100), (1, 35, 37)],
        [(2, 3, 4)],
    ]:
        actual, expected = (torch.cat(layer.step(chunks)) for layer in layers)
        scale = expected.abs().amax(dim=1, keepdim=True)
        torch.testing.assert_close(actual / scale, expected / scale, rtol=0, atol=1e-5)


@each_shape
def test_a_recurrence_has_the_same_bits_however_a_prompt_is_chunked(shape):
    unchunked = Layer(build(), shape)
    (whole,) = unchunked.step([(0, 0, LENGTH)])
    for thread_count, steps in chunkings(LENGTH):
        layer = Layer(build(thread_count=thread_count), shape)
        assert_same_bits(torch.cat([layer.step(chunks)[-1] for chunks in steps]), whole)
        assert_same_bits(layer.rows[0], unchunked.rows[0])


@each_shape
@pytest.mark.parametrize("part", ["query", "key", "value", "step", "last logit"])
def test_nan_spreads_as_in_the_reference(shape, part):
    layers = [Layer(kernels, shape) for kernels in both()]
    width, key_width = layers[0].width, shape[2] * shape[3]
    column = {"query": 0, "key": key_width, "value": width - 1, "step": width, "last logit": -1}[part]
    for layer in layers:
        layer.sequences[0, 9, column] = math.nan
    for chunks in [(0, 0, 10), (1, 0, 5)], [(1, 5, 6), (0, 10, 25)]:
        actual, expected = (torch.cat(layer.step(chunks)).isnan() for layer in layers)
        assert actual.any()
        assert torch.equal(actual, expected)


@each_shape
def test_padding_that_shares_a_slot_stays_finite_and_disturbs_no_other(shape):
    alone, padded = (Layer(build(thread_count=3), shape) for _ in range(2))
    for position in range(8):
        chunk = 0, position, position + 1
        real, *padding = padded.step([chunk, *[(2, 0, 1)] * 9])
        assert_same_bits(real, alone.step([chunk])[0])
        assert torch.cat(padding).isfinite().all()
