"""The CPU kernels against the reference set, and against themselves in other batches."""

import dataclasses
import itertools
import math

import pytest
import torch

from ullage_kernels.cpu.kernels import CpuKernels
from ullage_kernels.interface import Bounds
from ullage_kernels.operands import Batch, Norm
from ullage_kernels.quantizing import INT8, quantize
from ullage_kernels.reference.kernels import ReferenceKernels

BOUNDS = Bounds(
    max_tokens=700,
    max_sequences=8,
    max_context=700,
    block_size=16,
    sampler_rows=0,
    vocab_size=1,
    max_top_count=0,
    weight_dtype=torch.bfloat16,
    kv_dtype=torch.float16,
    thread_count=2,
)
FORMATS = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "int8": INT8,
}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def reserve(name, shape, dtype):
    return torch.zeros(shape, dtype=dtype)


def build(kind=CpuKernels, **changes):
    return kind(dataclasses.replace(BOUNDS, **changes), reserve)


def both(**changes):
    """In float32, so that x is not rounded. `test_cpu_quantized` has the oracle for that."""
    changes["weight_dtype"] = torch.float32
    return build(**changes), build(ReferenceKernels, **changes)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))


def in_format(values, format):
    return values if isinstance(format, torch.dtype) else quantize(values, format)


def stored(kernels, values, bias=None, gated=False, format=FORMATS["bfloat16"]):
    matrix = kernels.matrix(reserve, "w", tuple(values.shape), format, bias=bias is not None, gated=gated)
    for first in range(0, len(values), 75):
        kernels.store(matrix, first, in_format(values[first : first + 75], format))
    if bias is not None:
        matrix.bias.copy_(bias)
    return matrix


def stored_stack(kernels, values, format, bias=None, gated=False):
    stack = kernels.matrix(reserve, "w", tuple(values.shape), format, bias=bias is not None, gated=gated)
    for index, rows in enumerate(values):
        kernels.store(stack.of_expert(index), 0, in_format(rows, format))
    if bias is not None:
        stack.bias.copy_(bias)
    return stack


def batch_of(chunks, axis_count=1):
    """From chunks of (slot, begin, end)."""
    lengths = [end - begin for _, begin, end in chunks]
    positions = torch.cat([torch.arange(begin, end) for _, begin, end in chunks])
    turns = positions[:, None] * torch.tensor([3, 5, 11])[:axis_count] % BOUNDS.max_context
    return Batch(
        torch.cat([torch.full((end - begin,), slot) for slot, begin, end in chunks]).int(),
        positions.int(),
        turns.squeeze(1).int(),
        torch.tensor([0, *itertools.accumulate(lengths)]).int(),
        max(lengths),
    )


def chunkings(length):
    """Thread counts, each with steps whose last chunks take slot 0 to `length`, at times beside another."""
    for thread_count, sizes in (1, [1]), (2, [1, 2, 3, 5, 17, 1, 64]), (3, [4, 1, 255]):
        ends = itertools.takewhile(lambda end: end < length, itertools.accumulate(itertools.cycle(sizes)))
        spans = enumerate(itertools.pairwise([0, *ends, length]))
        yield thread_count, [[(1, 0, 7)] * (step % 3 == 2) + [(0, *span)] for step, span in spans]


def product(kernels, x, matrix, activation=None):
    """The kernel's output, after checking that it wrote nothing around it."""
    fenced = torch.full((len(x) + 2, matrix.rows // (2 if matrix.gated else 1)), 7.0)
    if activation:
        kernels.activated_linear(x, matrix, activation, fenced[1:-1])
    else:
        kernels.linear(x, matrix, fenced[1:-1])
    assert (fenced[[0, -1]] == 7).all()
    return fenced[1:-1]


@each_format
@pytest.mark.parametrize("shape", [(1, 1), (37, 45), (200, 576), (130, 1399), (40, 2099)])
def test_linear_matches_the_reference(format, shape):
    values, bias = torch.randn(shape[::-1]).T / shape[1] ** 0.5, torch.randn(shape[0])
    sets = [(kernels, stored(kernels, values, bias, format=format)) for kernels in both()]
    for token_count in 1, 2, 3, 4, 5, 6, 7, 16, 131:
        x = torch.randn(token_count, shape[1])
        actual, expected = (product(kernels, x, matrix) for kernels, matrix in sets)
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@each_format
@pytest.mark.parametrize("token_count", [1, 13])
def test_linear_writes_to_a_run_of_columns(format, token_count):
    kernels, x, wider = build(), torch.randn(token_count, 45), torch.full((token_count, 100), 7.0)
    matrix = stored(kernels, torch.randn(37, 45), format=format)
    expected = torch.nn.functional.pad(product(kernels, x, matrix), (16, 47), value=7.0)
    kernels.linear(x, matrix, wider[:, 16:53])
    assert_same_bits(wider, expected)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid"])
def test_activations_match_the_reference(activation, gated):
    values, bias = torch.randn(86, 1), torch.randn(86)
    x = torch.cat([torch.linspace(-9, 9, 301), torch.tensor([-1e4, -100, 100, 1e4, math.nan])])[:, None]
    actual, expected = (product(each, x, stored(each, values, bias, gated), activation) for each in both())
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5, equal_nan=True)


def test_clamped_swiglu_matches_the_reference_and_clamps_no_infinity():
    sizes = torch.cat([torch.linspace(-9, 9, 19), torch.tensor([-1e4, 1e4, -3e38, 3e38, math.nan])])
    x, values = torch.cartesian_prod(sizes, sizes), 2 * torch.eye(2)  # so that one side alone overflows
    actual, expected = (
        product(each, x, stored(each, values, gated=True), "clamped_swiglu") for each in both()
    )
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("activation", [None, "silu", "sigmoid"])
@pytest.mark.parametrize("expanded", [False, True])
def test_multiply_matches_the_reference(activation, expanded):
    x, wider = torch.randn(72, 45), 3 * torch.randn(70, 100)
    x[2, 0], wider[0, 60] = math.nan, math.nan
    factors = wider[0, 16:61].expand(70, -1) if expanded else wider[:, 16:61]
    results = x.clone(), x.clone()
    for kernels, fenced in zip(both(), results, strict=True):
        kernels.multiply(fenced[1:-1], factors, activation)
    torch.testing.assert_close(*results, equal_nan=True)


@each_format
def test_a_product_has_the_same_bits_in_any_batch_and_on_any_threads(format):
    values, bias, x = torch.randn(310, 1399), torch.randn(310), torch.randn(140, 1399)
    sets = [build(thread_count=thread_count) for thread_count in (1, 2, 3)]
    sets = [(kernels, stored(kernels, values, bias, True, format)) for kernels in sets]
    whole = product(sets[1][0], x, sets[1][1], "silu")
    for (kernels, matrix), token_count in itertools.product(sets, [1, 2, 3, 4, 5, 6, 16, 67]):
        rows = torch.randperm(len(x))[:token_count]
        assert_same_bits(product(kernels, x[rows], matrix, "silu"), whole[rows])


@each_format
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_poisoned_row_spoils_its_own_product_only(format, poison):
    kernels, x = build(), torch.randn(7, 45)
    matrix = stored(kernels, torch.randn(37, 45), format=format)
    x[5] = 0
    clean = product(kernels, x, matrix)
    x[3, 0] = poison
    spoilt = product(kernels, x, matrix)
    assert not spoilt[3].isfinite().any()
    assert not clean[5].any()
    assert_same_bits(spoilt[[0, 1, 2, 4, 5, 6]], clean[[0, 1, 2, 4, 5, 6]])


@each_format
def test_embed_reads_back_the_stored_rows(format):
    values, ids = torch.randn(101, 45), torch.arange(115, dtype=torch.int32)
    outputs = [torch.full((len(ids), 45), math.nan) for _ in range(2)]
    for kernels, out in zip(both(), outputs, strict=True):
        kernels.embed(stored(kernels, values, format=format), ids, 7, 1.5, out)
    torch.testing.assert_close(*outputs, rtol=1e-6, atol=0)


@pytest.mark.parametrize("width", [1, 45, 576])
@pytest.mark.parametrize("centred", [False, True])
def test_norms_match_the_reference_in_place(width, centred):
    norm = Norm(torch.randn(width), torch.randn(width) if centred else None, 1e-5)
    x, update = torch.randn(70, width) + 3, torch.randn(70, width)
    x[5, 0] = math.nan
    results = []
    for kernels in both():
        plain, residual, out = x.clone(), x.clone(), update.clone()
        kernels.norm(plain, norm, plain)
        kernels.add_norm(residual, out, norm, out)
        results.append((plain, residual, out))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-3 if width == 1 else 1e-5, equal_nan=True)
    alone = x[66:67].clone()
    build().norm(alone, norm, alone)
    assert_same_bits(alone, results[0][0][66:67])


def test_a_norm_split_by_columns_is_the_whole_norm():
    kernels, rows, weight = build(), torch.randn(70, 120), torch.randn(93)
    rows[5, 20] = math.nan
    expected = rows.clone()
    expected[:, 16:109] = torch.nn.functional.rms_norm(rows[:, 16:109], [93], weight, 0.1)
    shards, sums = [(rows[:, 16:64], weight[:48]), (rows[:, 64:109], weight[48:])], torch.empty(2, 70)
    for (shard, _), out in zip(shards, sums, strict=True):
        kernels.sum_squares(shard, out)
    total = sums.sum(dim=0)
    for shard, shard_weight in shards:
        kernels.norm_by_sums(shard, total, 93, Norm(shard_weight, None, 0.1))
    torch.testing.assert_close(rows, expected, equal_nan=True)


@pytest.mark.parametrize("gated", [False, True])
def test_add_matches_the_reference(gated):
    total, update, gate = torch.randn(72, 45), torch.randn(70, 45), 9 * torch.randn(70, 1)
    update[3, 44], gate[4] = math.nan, math.nan
    totals = total.clone(), total.clone()
    for kernels, fenced in zip(both(), totals, strict=True):
        kernels.add(fenced[1:-1], update, gate if gated else None)
    torch.testing.assert_close(*totals, equal_nan=True)


@pytest.mark.parametrize("soft_cap", [0.0, 30.0, 50.0])
def test_rescale_is_accurate_at_every_magnitude(soft_cap):
    sizes = torch.cat([torch.logspace(-30, 30, 500), torch.linspace(0, 400, 2001), torch.tensor([math.inf])])
    actual = torch.stack([sizes, -sizes, sizes * math.nan])
    expected = actual.double()
    build().rescale(actual, 0.75, soft_cap)
    build(ReferenceKernels).rescale(expected, 0.75, soft_cap)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-6, atol=0, equal_nan=True)
