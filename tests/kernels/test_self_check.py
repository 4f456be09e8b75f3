from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.triton_cases import bounds_for
from ullage_kernels.reference.kernels import ReferenceKernels
from ullage_kernels.self_check import check_kernels

TINY = bounds_for(torch.bfloat16, sampler_rows=4)
KERNELS = ["embed", "norm", "add_norm", "linear", "activated_linear", "rotate_and_cache", "attend", "sample"]


class Bfloat16Kernels(ReferenceKernels):
    """Right, but rounding wherever a GPU would."""

    activation_dtype = torch.bfloat16

    def linear(self, x, matrix, out):
        super().linear(x, replace(matrix, bias=None), out)
        if matrix.bias is not None:
            out += matrix.bias

    def activated_linear(self, x, matrix, activation, out):
        product = x.new_empty(len(x), matrix.rows)
        self.linear(x, matrix, product)
        identity = replace(matrix, values=torch.eye(matrix.rows), scales=None, bias=None)
        super().activated_linear(product, identity, activation, out)


class Int8ActivationKernels(ReferenceKernels):
    """Right, but with one int8 scale for each row of activations, the coarsest scheme in use."""

    def linear(self, x, matrix, out):
        super().linear(self._quantized(x), matrix, out)

    def activated_linear(self, x, matrix, activation, out):
        super().activated_linear(self._quantized(x), matrix, activation, out)

    def _quantized(self, x):
        step = x.abs().amax(dim=1, keepdim=True) / 127
        return (x / step).round() * step


class ColumnMajorBlocks(ReferenceKernels):
    def _pages(self, cache):
        return cache.unflatten(-1, (self.bounds.head_size, self.bounds.block_size)).transpose(-1, -2)


def failures(kernel_type, bounds=TINY):
    return [result.name for result in check_kernels(kernel_type, bounds, "cpu") if not result.passed]


def planted(name, change):
    """A bfloat16 set in which `change(call, *arguments)` stands in for one kernel."""

    class Planted(Bfloat16Kernels):
        def __init__(self, bounds, scratch):
            super().__init__(bounds, scratch)
            right = Bfloat16Kernels(bounds, scratch)  # apart, since reference kernels call one another
            for kernel in KERNELS:
                setattr(self, kernel, getattr(right, kernel))
            setattr(self, name, partial(change, getattr(right, name)))

    return Planted


def one_nan(call, *arguments):
    call(*arguments)
    arguments[-1][-1, -1] = torch.nan


def test_every_kernel_gets_a_result():
    results = check_kernels(ReferenceKernels, TINY, "cpu")
    assert [(result.name, result.passed, result.error) for result in results] == [
        (k, True, 0) for k in KERNELS
    ]


def test_a_set_that_never_samples_is_not_asked_to():
    results = check_kernels(ReferenceKernels, replace(TINY, sampler_rows=0), "cpu")
    assert [result.name for result in results] == KERNELS[:-1]


def test_the_smallest_limits_can_be_checked():
    assert (
        failures(ReferenceKernels, replace(TINY, max_tokens=1, max_context=2, max_top_count=0, vocab_size=2))
        == []
    )


def test_a_private_cache_layout_passes():
    assert failures(ColumnMajorBlocks) == []


@pytest.mark.parametrize(("kernel_type", "int8"), [(Bfloat16Kernels, False), (Int8ActivationKernels, True)])
def test_honest_rounding_uses_at_most_half_the_tolerance(kernel_type, int8):
    bounds = replace(TINY, head_count=16, head_size=128, widest_input=8192, int8_weights=int8)
    results = check_kernels(kernel_type, bounds, "cpu")
    assert [result for result in results if result.error > result.tolerance / 2] == []
    assert max(result.error for result in results) > 0.001


FAULTS = [
    ("embed", lambda call, table, ids, first_id, scale, out: call(table, ids, first_id + 1, scale, out)),
    ("norm", lambda call, x, norm, out: call(x, replace(norm, bias=None), out)),
    ("add_norm", lambda call, residual, *rest: call(residual.clone(), *rest)),
    ("linear", lambda call, x, matrix, out: call(x[:64], matrix, out[:64])),
    ("activated_linear", lambda call, x, matrix, activation, out: call(x, matrix, "relu", out)),
    (
        "rotate_and_cache",
        lambda call, qkv, attention, *rest: call(qkv, replace(attention, key_norm=None), *rest),
    ),
    ("attend", lambda call, qkv, attention, *rest: call(qkv, replace(attention, window=0), *rest)),
    ("attend", lambda call, qkv, attention, *rest: call(qkv, replace(attention, causal=True), *rest)),
    ("attend", one_nan),
    ("sample", lambda call, logits, *rest: call(logits.nan_to_num(), *rest)),
    ("sample", lambda call, x, rows, tables, out: call(x, rows, replace(tables, masks=~tables.masks), out)),
]


@pytest.mark.parametrize(("name", "change"), FAULTS, ids=[name for name, _ in FAULTS])
def test_a_wrong_kernel_is_named(name, change):
    assert failures(planted(name, change)) == [name]


def test_a_kernel_that_raises_is_named():
    with pytest.raises(ZeroDivisionError, match="`attend` kernel"):
        failures(planted("attend", lambda *arguments: 1 / 0))
