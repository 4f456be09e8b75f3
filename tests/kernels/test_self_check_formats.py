"""The self-check on quantised matrices: it passes the rounding that is allowed, and no wrong decoding."""

from dataclasses import replace

import pytest
import torch

from tests.support.composed_kernels import ComposedKernels
from tests.support.triton_cases import bounds_for, meta, meta_experts, meta_latent_attention
from tests.support.triton_format_cases import FORMATS
from ullage_kernels.reference.kernels import ReferenceKernels
from ullage_kernels.self_check import check_kernels

BOUNDS = bounds_for(torch.bfloat16)
KERNELS = ReferenceKernels(BOUNDS, meta)
PRODUCTS = ["linear", "activated_linear"]


class EightBitKernels(ComposedKernels):
    """Right, but with the coarsest activations that a set may give a quantised matrix."""

    def linear(self, x, matrix, out):
        super().linear(self._rounded(x), matrix, out)

    def activated_linear(self, x, matrix, activation, out):
        super().activated_linear(self._rounded(x), matrix, activation, out)

    def _rounded(self, x):
        groups = x.split(256, dim=1)
        steps = [group.abs().amax(dim=1, keepdim=True) / 127 for group in groups]
        return torch.cat(
            [(group / step).round() * step for group, step in zip(groups, steps, strict=True)], 1
        )


def misreading(format, fault):
    """A set that has `fault(rows)` where it was given rows of one format. Its tolerance is bfloat16's."""

    class Misreading(ReferenceKernels):
        activation_dtype = torch.bfloat16

        def store(self, matrix, first_row, rows):
            super().store(matrix, first_row, fault(rows) if matrix.format == format else rows)

        def linear(self, x, matrix, out):
            super().linear(x, _with_float_bias(matrix), out)

        def activated_linear(self, x, matrix, activation, out):
            super().activated_linear(x, _with_float_bias(matrix), activation, out)

        def sum_squares(self, x, out):
            super().sum_squares(x.float(), out)

        mix_experts = EightBitKernels.mix_experts

    return Misreading


def _with_float_bias(matrix):
    return matrix if matrix.bias is None else replace(matrix, bias=matrix.bias.float())


def dense(format, columns=512):
    return KERNELS.matrix(meta, "", (64, columns), format)


def failures(kernel_type, operands, bounds=BOUNDS):
    return [each.name for each in check_kernels(kernel_type, bounds, "cpu", operands) if not each.passed]


def in_codes(change):
    return lambda rows: replace(rows, codes=change(rows.codes))


def in_factor(index, change):
    def fault(rows):
        factors = list(rows.factors)
        factors[index] = change(factors[index].float()).to(factors[index].dtype)
        return replace(rows, factors=tuple(factors))

    return fault


swapped_nibbles = in_codes(lambda codes: codes.unflatten(1, (-1, 2)).flip(2).flatten(1))


def next_group(index):
    return in_factor(index, lambda values: values.roll(1, dims=1))


FAULTS = {
    "swapped_nibbles": ("q4_0", swapped_nibbles),
    "no_fifth_bit": ("q5_k", in_codes(lambda codes: codes & 0xF)),
    "no_sign_of_a_code": ("mxfp4", in_codes(lambda codes: codes & 0x7)),
    "no_sign_of_a_scale": ("q6_k", in_factor(0, torch.abs)),
    "zero_points_taken_for_8": ("awq", in_factor(1, lambda zeros: 0 * zeros + 8)),
    "zero_points_off_by_1": ("awq", in_factor(1, lambda zeros: zeros + 1)),
    "no_minimums": ("q4_k", in_factor(2, torch.zeros_like)),
    "next_scale": ("q8_0", next_group(0)),
    "next_e8m0_scale": ("mxfp4", next_group(0)),
    "next_coarse_scale": ("q6_k", next_group(1)),
    "next_minimum": ("q4_k", next_group(2)),
    "first_block_of_rows": ("fp8_blocks", in_factor(0, lambda scales: scales[:1].expand_as(scales))),
    "first_rows_scale": ("nvfp4", in_factor(1, lambda scales: scales[:1].expand_as(scales))),
    "no_table_of_groups": ("activation_order", lambda rows: replace(rows, groups=rows.groups.sort().values)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_misread_format_is_named_in_each_kernel_that_reads_it(fault):
    name, change = FAULTS[fault]
    assert failures(misreading(FORMATS[name], change), [dense(FORMATS[name])]) == ["embed", *PRODUCTS]


def test_each_format_of_a_mixed_model_is_checked():
    formats = [FORMATS[name] for name in ("q4_0", "awq", "mxfp4")]
    operands = [
        dense(formats[0], 64),
        dense(formats[1], 64),
        dense(formats[2], 96),
        dense(torch.bfloat16, 64),
    ]
    named = [failures(misreading(format, swapped_nibbles), operands) for format in (*formats, None)]
    assert named == [["embed", *PRODUCTS], ["embed", *PRODUCTS], ["linear"], []]


@pytest.mark.parametrize(
    ("name", "fault"), [("q4_k", swapped_nibbles), ("q6_k", next_group(1))], ids=["up", "down"]
)
def test_each_stack_of_experts_is_checked_in_its_own_format(name, fault):
    first, second = (
        meta_experts(KERNELS, FORMATS[each], 64, 2, 512, top_k=1)[1] for each in ("q4_k", "q6_k")
    )
    operands = [dense(torch.bfloat16, 32), replace(first, down=second.down)]
    assert failures(misreading(FORMATS[name], fault), operands) == ["mix_experts"]


def test_a_misread_stack_of_latent_attention_is_named():
    operands = [dense(torch.bfloat16, 32), meta_latent_attention(KERNELS, FORMATS["q4_0"], 2, 32, 16, 16, 16)]
    assert failures(misreading(FORMATS["q4_0"], swapped_nibbles), operands) == ["attend_latent"]
    assert failures(misreading(None, swapped_nibbles), operands) == []


@pytest.mark.slow
def test_at_its_worst_the_allowed_rounding_uses_one_to_two_thirds_of_the_tolerance():
    worst = {}
    for name, activation in (
        ("fp8", "silu"),
        ("q4_k", "silu"),
        ("nvfp4", "relu2"),
        ("mxfp4", "clamped_swiglu"),
    ):
        form = {"top_k": 3, "activation": activation, "bias": activation == "clamped_swiglu"}
        _, experts = meta_experts(KERNELS, FORMATS[name], 2048, 16, 4096, **form)
        for each in check_kernels(EightBitKernels, BOUNDS, "cpu", [dense(FORMATS[name], 2048), experts]):
            worst[each.name] = max(worst.get(each.name, 0), each.error / each.tolerance)
    assert all(1 / 3 < worst[name] < 2 / 3 for name in [*PRODUCTS, "mix_experts"]), worst


def test_activations_may_be_rounded_neither_in_float32_nor_for_a_float_matrix():
    quantized, in_float32 = dense(FORMATS["q8_0"]), bounds_for(torch.float32)
    assert failures(EightBitKernels, [quantized]) == []
    assert failures(EightBitKernels, [quantized], in_float32) == PRODUCTS
    assert failures(EightBitKernels, [quantized, dense(torch.float16)]) == PRODUCTS
