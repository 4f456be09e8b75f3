"""The CPU kernels on every quantised format, against float64 products of the values that define it."""

import dataclasses
import math

import pytest
import torch
from torch.nn import functional

from tests.kernels.test_cpu_kernels import assert_same_bits, build, product, reserve
from ullage_kernels.formats import Factor, QuantizedFormat
from ullage_kernels.operands import Experts
from ullage_kernels.quantized_rows import QuantizedRows, random_rows

F16, F32, U8 = torch.float16, torch.float32, torch.uint8
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_SUBSCALES = Factor(U8, 32), Factor(F16, 256)


@dataclasses.dataclass(frozen=True)
class Case:
    format: QuantizedFormat
    columns: int
    rounded_group: int  # columns of x that share a scale, or 0 if x is not rounded
    weight_dtype: torch.dtype = torch.bfloat16


def case(columns, rounded_group, codes, *scales, **options):
    return Case(QuantizedFormat(codes=codes, scales=scales, **options), columns, rounded_group)


CASES = {
    "q8_0": case(333, 32, "uint8", Factor(F16, 32), zero=128),
    "int4": case(333, 32, "uint4", Factor(torch.int8, 32), Factor(F32, 0), zero=8),
    "int8-vocabulary": case(333, 16, "uint8", Factor(F16, 16), zero=128),
    "awq": case(384, 32, "uint4", Factor(F16, 128), zero=Factor(U8, 128)),
    "w4a16": case(320, 32, "uint4", Factor(torch.bfloat16, 128), zero=8),
    "w8a16": case(256, 32, "uint8", Factor(F32, 0), zero=Factor(U8, 0)),
    "sorted": case(320, 32, "uint4", Factor(F16, 64), zero=Factor(U8, 64), indexed_groups=5),
    "uneven": case(150, 0, "uint8", Factor(F16, 64), zero=Factor(U8, 64), indexed_groups=5),
    "fp8": case(333, 0, "e4m3", Factor(F32, 0)),
    "fp8-blocks": case(333, 0, "e4m3", Factor(E8M0, 128, rows=16)),
    "mxfp4": case(320, 32, "e2m1", Factor(E8M0, 32)),
    "nvfp4": case(336, 16, "e2m1", Factor(E4M3, 16), Factor(F32, 0)),
    "q4_k": case(512, 32, "uint4", *_SUBSCALES, minimums=_SUBSCALES),
    "q5_k": case(512, 32, "uint5", *_SUBSCALES, minimums=_SUBSCALES),
    "q6_k": case(288, 16, "uint6", Factor(torch.int8, 16), Factor(F16, 96), zero=32),
}
CASES |= {
    f"{name}-float32": dataclasses.replace(CASES[name], rounded_group=0, weight_dtype=F32)
    for name in ("sorted", "nvfp4", "q5_k")
}
_QUICK = "q8_0", "int4", "fp8-blocks"  # each other case costs a compilation
each_case = pytest.mark.parametrize(
    "case",
    [pytest.param(CASES[name], id=name, marks=() if name in _QUICK else pytest.mark.slow) for name in CASES],
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def drawn(format, row_count, columns):
    """Scales are of either sign, a factor differs between groups of rows, and a table between matrices."""
    rows = random_rows(format, (row_count, columns), columns**-0.5, torch.default_generator)
    scales, *others = rows.factors
    changes = torch.tensor([1, 2, -1, -0.5] if scales.dtype not in (U8, E8M0) else [1, 0.5])
    shared = format.scales[0].rows
    chosen = changes[torch.randint(len(changes), scales.shape)][torch.arange(row_count) // shared]
    groups = None if rows.groups is None else rows.groups[torch.randperm(columns)]
    return QuantizedRows(format, rows.codes, ((scales.float() * chosen).to(scales.dtype), *others), groups)


def held(kernels, *matrices, gated=False, bias=None):
    """One matrix or a stack, stored in uneven runs of rows."""
    shape = (len(matrices),) * (len(matrices) > 1) + tuple(matrices[0].codes.shape)
    whole = kernels.matrix(reserve, "w", shape, matrices[0].format, bias=bias is not None, gated=gated)
    for index, rows in enumerate(matrices):
        for first in range(0, len(rows), 75):
            run = slice(first, first + 75)
            part = dataclasses.replace(
                rows, codes=rows.codes[run], factors=tuple(f[run] for f in rows.factors)
            )
            kernels.store(whole.of_expert(index) if len(matrices) > 1 else whole, first, part)
    if bias is not None:
        whole.bias.copy_(bias)
    return whole


def inputs(token_count, columns, case, rows):
    """x, and what it is once rounded: whole steps of each group's scale, to which x adds less than half."""
    if not case.rounded_group:
        return (torch.randn(token_count, columns),) * 2
    shape = token_count, -(-columns // case.rounded_group), case.rounded_group
    largest = {"uint4": 120, "uint5": 112, "e2m1": 112}.get(case.format.codes, 127)
    steps, errors = torch.randint(1 - largest, largest, shape).float(), 0.9 * (torch.rand(shape) - 0.5)
    steps[..., 0], errors[..., 0] = largest * torch.randn(shape[:2]).sign(), 0
    turns = torch.randint(columns % case.rounded_group or case.rounded_group, ()).item()
    scales = torch.rand(*shape[:2], 1) / 40
    order = slice(None) if rows.groups is None else rows.groups.argsort(stable=True).argsort()
    pair = ((each * scales).roll(turns, 2).flatten(1)[:, :columns] for each in (steps + errors, steps))
    return tuple(each[:, order].contiguous() for each in pair)


def exact(x, rows):
    return (x.double() @ rows.dequantized().double().T).float()


@each_case
@pytest.mark.parametrize("shape", [(1, False), (203, False), (160, True), (106, True)], ids=str)
def test_a_product_is_that_of_the_values_and_the_rounded_inputs(case, shape):
    row_count, gated = shape
    kernels, rows = build(weight_dtype=case.weight_dtype), drawn(case.format, row_count, case.columns)
    bias = torch.randn(row_count)
    matrix = held(kernels, rows, gated=gated, bias=bias)
    for token_count in 1, 2, 4, 7, 16, 131:
        x, rounded = inputs(token_count, case.columns, case, rows)
        expected = exact(rounded, rows) + bias
        if gated:
            expected = expected[:, : row_count // 2].relu() * expected[:, row_count // 2 :]
        actual = product(kernels, x, matrix, "relu" if gated else None)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4 if gated else 2e-5)


@each_case
def test_the_largest_codes_and_inputs_saturate_nothing(case):
    kernels, rows = build(weight_dtype=case.weight_dtype), drawn(case.format, 32, case.columns)
    extremes = {"e4m3": (126, 254), "e2m1": (7, 15)}.get(case.format.codes, (0, 2**case.format.bits - 1))
    rows.codes[::2], rows.codes[1::2] = extremes
    odd_quads = torch.arange(case.columns) // 4 % 2 == 1
    rows.codes[16::2, odd_quads], rows.codes[17::2, odd_quads] = reversed(extremes)
    if isinstance(case.format.zero, Factor):
        zeros = rows.factors[len(case.format.scales)]
        zeros[::4], zeros[1::4], zeros[2::4], zeros[3::4] = *extremes, *reversed(extremes)
    ones, signs = torch.ones(case.columns), torch.where(odd_quads, -1.0, 1.0)
    x = torch.stack([ones, -ones, signs, -signs] * 3)[:11]
    actual = product(kernels, x, held(kernels, rows))
    torch.testing.assert_close(actual, exact(x, rows), rtol=1e-5, atol=2e-4)


@each_case
def test_a_product_has_the_same_bits_in_any_batch_and_on_any_threads(case):
    rows, x = drawn(case.format, 310, case.columns), torch.randn(140, case.columns)
    whole = None
    for thread_count in 2, 1, 3:
        kernels = build(weight_dtype=case.weight_dtype, thread_count=thread_count)
        matrix = held(kernels, rows)
        whole = product(kernels, x, matrix) if whole is None else whole
        for token_count in 1, 2, 3, 4, 5, 9, 16, 67:
            chosen = torch.randperm(len(x))[:token_count]
            assert_same_bits(product(kernels, x[chosen], matrix), whole[chosen])


@each_case
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_poisoned_row_spoils_its_own_product_only(case, poison):
    kernels, x = build(weight_dtype=case.weight_dtype), torch.randn(7, case.columns)
    matrix = held(kernels, drawn(case.format, 37, case.columns))
    x[5] = 0
    clean = product(kernels, x, matrix)
    x[3, 0], x[6, -1] = poison, poison
    spoilt = product(kernels, x, matrix)
    assert not spoilt[[3, 6]].isfinite().any()
    assert not clean[5].any()
    assert_same_bits(spoilt[[0, 1, 2, 4, 5]], clean[[0, 1, 2, 4, 5]])


@pytest.mark.parametrize("poison", [math.inf, -math.inf])
def test_relu_hides_no_infinity(poison):
    """With scales of one sign, an infinite input could make every sum -inf."""
    kernels, case = build(), CASES["q8_0"]
    rows = random_rows(case.format, (37, case.columns), 0.1, torch.default_generator)
    x = torch.randn(2, case.columns)
    x[:, 5] = poison
    assert not product(kernels, x, held(kernels, rows), "relu2").isfinite().any()


@each_case
def test_embed_reads_back_the_values_exactly(case):
    kernels, rows = build(weight_dtype=case.weight_dtype), drawn(case.format, 101, case.columns)
    out = torch.full((115, case.columns), math.nan)
    kernels.embed(held(kernels, rows), torch.arange(115).int(), 7, 1.5, out)
    assert torch.equal(out, functional.pad(1.5 * rows.dequantized(), (0, 0, 7, 7)))


def test_every_e4m3_code_and_e8m0_scale_is_decoded():
    case, every = CASES["fp8-blocks"], torch.arange(256, dtype=U8)
    codes = every.repeat(256 * 16, 2)[:, : case.columns]
    rows = QuantizedRows(case.format, codes, (every.repeat_interleave(16)[:, None].repeat(1, 3).view(E8M0),))
    kernels, out = build(), torch.empty(256, case.columns)
    kernels.embed(held(kernels, rows), 16 * every.int(), 0, 1.0, out)
    torch.testing.assert_close(out, rows.dequantized()[::16], rtol=0, atol=0, equal_nan=True)


@each_case
def test_each_expert_is_its_own_two_products(case):
    """Rounding between the two is too abrupt for a tolerance, so the oracle is the dense product."""
    kernels, width = build(weight_dtype=case.weight_dtype), case.columns
    ups, downs = ([drawn(case.format, rows, width) for _ in range(5)] for rows in (2 * width, width))
    up_biases, down_biases = torch.randn(5, 2 * width), torch.randn(5, width)
    gate_up, down = held(kernels, *ups, gated=True, bias=up_biases), held(kernels, *downs, bias=down_biases)
    experts = Experts(count=5, top_k=2, activation="silu", gate_up=gate_up, down=down)
    kernels.reserve_scratch(experts)
    ids = torch.tensor([[0, 2]] * 3 + [[2, 4]] * 137 + [[3, 2]] + [[4, 2]] * 13)[torch.randperm(154)]
    x, out, outputs = torch.randn(154, width), torch.empty(154, width), torch.empty(154, 2, width)
    weights = 2.0 ** torch.randint(-2, 2, (154, 2))  # so that a fused multiplication has the same bits
    kernels.mix_experts(x, experts, ids.int(), weights, out)
    for expert in 0, 2, 3, 4:
        up = held(kernels, ups[expert], gated=True, bias=up_biases[expert])
        units = product(kernels, x[(ids == expert).any(1)], up, "silu")
        outputs[ids == expert] = product(
            kernels, units, held(kernels, downs[expert], bias=down_biases[expert])
        )
    assert torch.equal(out, (outputs * weights[..., None]).sum(1))


@each_case
def test_a_matrix_takes_about_its_stored_size(case):
    format, rows, columns = case.format, 256, 2048
    matrix = build(weight_dtype=case.weight_dtype).matrix(reserve, "w", (rows, columns), format)
    stored = rows * columns * format.bits // 8
    stored += sum(rows // f.rows * format.group_count(f, columns) * f.dtype.itemsize for f in format.factors)
    assert matrix.values.nbytes + sum(factor.nbytes for factor in matrix.factors) <= 1.002 * stored
