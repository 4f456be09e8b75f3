from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.triton_cases import attention_of, bounds_for, meta_operands
from ullage_kernels.formats import INT8
from ullage_kernels.reference.kernels import ReferenceKernels
from ullage_kernels.self_check import check_kernels

TINY = bounds_for(torch.bfloat16, sampler_rows=4)
OPERANDS = meta_operands(TINY)
ELEMENTWISE = ["embed", "add", "rescale", "norm", "add_norm", "sum_squares", "norm_by_sums"]
DENSE = [*ELEMENTWISE, "linear", "activated_linear"]
KERNELS = [*DENSE, "route", "mix_experts", "rotate_and_cache", "attend", "sample"]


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

    def sum_squares(self, x, out):
        super().sum_squares(x.float(), out)

    def mix_experts(self, x, experts, ids, weights, out):
        outputs = x.new_empty(experts.count, *x.shape)
        for expert, output in enumerate(outputs):
            units = x.new_empty(len(x), experts.down.columns)
            self.activated_linear(x, experts.gate_up.of_expert(expert), experts.activation, units)
            self.linear(units, experts.down.of_expert(expert), output)
        out.copy_((outputs[ids, torch.arange(len(x))[:, None]] * weights[..., None]).sum(dim=1))


class Int8ActivationKernels(ReferenceKernels):
    """Right, but with one int8 scale for each row of activations, the coarsest scheme in use."""

    def linear(self, x, matrix, out):
        super().linear(self._quantized(x), matrix, out)

    def activated_linear(self, x, matrix, activation, out):
        super().activated_linear(self._quantized(x), matrix, activation, out)

    mix_experts = Bfloat16Kernels.mix_experts

    def _quantized(self, x):
        step = x.abs().amax(dim=1, keepdim=True) / 127
        return (x / step).round() * step


class ColumnMajorBlocks(ReferenceKernels):
    def _pages(self, cache, head_size):
        return cache.blocks.unflatten(-1, (-1, head_size, self.bounds.block_size)).transpose(-1, -2)


def failures(kernel_type, bounds=TINY, operands=OPERANDS):
    return [
        result.name for result in check_kernels(kernel_type, bounds, "cpu", operands) if not result.passed
    ]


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


def changed(**changes):
    """A fault that gives a kernel another router, experts or attention than it was given."""
    return lambda call, x, operand, *rest: call(x, replace(operand, **changes), *rest)


def rounded_logits(call, x, router, *rest):
    logits = (x.float() @ router.matrix.values.float().T).bfloat16()
    identity = replace(router.matrix, values=torch.eye(router.matrix.rows))
    call(logits, replace(router, matrix=identity), *rest)


def expert_capacity(call, x, experts, ids, weights, out):
    """An expert drops its tokens past the 70th."""
    places = (
        torch.nn.functional.one_hot(ids.long(), experts.count).sum(dim=1).cumsum(dim=0).gather(1, ids.long())
    )
    call(x, experts, ids, weights * (places <= 70), out)


def rotation_by_cache_position(call, qkv, attention, batch, cache):
    call(qkv, attention, replace(batch, rotary_positions=batch.positions), cache)


def test_every_kernel_gets_a_result():
    results = check_kernels(ReferenceKernels, TINY, "cpu", OPERANDS)
    assert [(result.name, result.passed, result.error) for result in results] == [
        (k, True, 0) for k in KERNELS
    ]


def test_a_model_is_not_asked_to_sample_route_or_attend_unless_it_does():
    results = check_kernels(ReferenceKernels, replace(TINY, sampler_rows=0), "cpu", OPERANDS[:1])
    assert [result.name for result in results] == DENSE


def test_each_distinct_shape_is_checked_once_however_many_layers_have_it():
    head_sizes = []

    def attend(call, qkv, attention, *rest):
        head_sizes.append(attention.head_size)
        call(qkv, attention, *rest)

    operands = [*OPERANDS[:2], attention_of(2, 1, 32)]
    assert failures(planted("attend", attend), operands=iter(operands * 3)) == []
    assert head_sizes == [16] * 4 + [32] * 4


def test_the_tolerance_of_int8_does_not_excuse_a_float_matrix():
    def a_little_off(call, x, matrix, out):
        call(x, matrix, out)
        out += 0.12

    quantized = meta_operands(TINY, format=INT8)[:1]
    assert failures(planted("linear", a_little_off), operands=quantized) == []
    assert failures(planted("linear", a_little_off), operands=[OPERANDS[0], *quantized]) == ["linear"]


def test_a_near_tie_of_experts_may_be_broken_either_way():
    def nudged(call, x, router, *rest):
        bias = router.selection_bias + 2e-5 * torch.arange(router.matrix.rows).cos()
        call(x, replace(router, selection_bias=bias), *rest)

    operands = meta_operands(TINY, expert_count=1024, top_k=32)
    assert failures(planted("route", nudged), operands=[operands[0], operands[-2]]) == []


def test_the_smallest_limits_can_be_checked():
    assert (
        failures(ReferenceKernels, replace(TINY, max_tokens=1, max_context=2, max_top_count=0, vocab_size=2))
        == []
    )


def test_a_private_cache_layout_passes():
    assert failures(ColumnMajorBlocks) == []


@pytest.mark.parametrize(("kernel_type", "int8"), [(Bfloat16Kernels, False), (Int8ActivationKernels, True)])
def test_honest_rounding_uses_at_most_half_the_tolerance(kernel_type, int8):
    operands = meta_operands(TINY, heads=(16, 2, 128), units=8192, format=INT8 if int8 else None)
    results = check_kernels(kernel_type, TINY, "cpu", operands)
    assert [result for result in results if result.error > result.tolerance / 2] == []
    assert max(result.error for result in results) > 0.001


FAULTS = [
    ("embed", lambda call, table, ids, first_id, scale, out: call(table, ids, first_id + 1, scale, out)),
    ("add", lambda call, total, update, gate: call(total, update)),
    ("rescale", lambda call, x, scale, soft_cap: call(x, scale)),
    ("rescale", lambda call, x, *rest: call(x.clamp_(-1e4, 1e4), *rest)),
    ("sum_squares", lambda call, x, out: call(x.as_strided(x.shape, (x.shape[1], 1)), out)),
    ("norm_by_sums", lambda call, x, sums, full_width, norm: call(x, sums, x.shape[1], norm)),
    ("norm", lambda call, x, norm, out: call(x, replace(norm, bias=None), out)),
    ("add_norm", lambda call, residual, *rest: call(residual.clone(), *rest)),
    ("linear", lambda call, x, matrix, out: call(x[:64], matrix, out[:64])),
    ("activated_linear", lambda call, x, matrix, activation, out: call(x, matrix, "relu", out)),
    ("route", changed(selection_bias=None)),
    ("route", changed(top_group_count=8)),
    ("route", changed(renormalize=False)),
    ("route", rounded_logits),
    ("route", lambda call, x, *rest: call(x.nan_to_num(), *rest)),
    ("mix_experts", changed(activation="relu")),
    ("mix_experts", lambda call, x, experts, ids, *rest: call(x, experts, ids.sort().values, *rest)),
    ("mix_experts", expert_capacity),
    ("rotate_and_cache", changed(key_norm=None)),
    ("attend", changed(window=0)),
    ("attend", changed(causal=True)),
    ("attend", changed(soft_cap=0.0)),
    ("attend", one_nan),
    ("sample", lambda call, logits, *rest: call(logits.nan_to_num(), *rest)),
    ("sample", lambda call, x, rows, tables, out: call(x, rows, replace(tables, masks=~tables.masks), out)),
]


@pytest.mark.parametrize(("name", "change"), FAULTS, ids=[name for name, _ in FAULTS])
def test_a_wrong_kernel_is_named(name, change):
    assert failures(planted(name, change)) == [name]


def test_rotating_by_the_cache_position_is_caught():
    assert "rotate_and_cache" in failures(planted("rotate_and_cache", rotation_by_cache_position))


def test_a_kernel_that_raises_is_named():
    with pytest.raises(ZeroDivisionError, match="`attend` kernel"):
        failures(planted("attend", lambda *arguments: 1 / 0))
