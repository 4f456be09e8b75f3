"""Run each kernel of a set against the reference, to catch a wrong compiler, driver or device before serving.

Heads, states, blocks, vocabulary, routers, columns and formats are the model's.
Tokens, experts and rows are few.
"""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ullage_kernels.formats import QuantizedFormat
from ullage_kernels.interface import Bounds, Kernels
from ullage_kernels.operands import (
    Attention,
    Experts,
    LatentAttention,
    Matrix,
    Recurrence,
    Router,
    ScratchOperand,
)
from ullage_kernels.reference.kernels import ReferenceKernels
from ullage_kernels.self_check_trials import attention, experts, products, recurrence, rows, sampling
from ullage_kernels.self_check_trials.trial import CONTEXT, TOKENS, Trial

_ROUNDINGS_ALLOWED = 12
_LEAST_TOLERANCE = 5e-4
# A quantised product may round its inputs to 8 bits, in groups of up to 256. The largest of 256 normal
# numbers is about 3 deviations, a step is 1/127 of that, and the errors are uniform over a step. So a sum's
# error has this deviation, as a share of the sum's own.
_EIGHT_BIT_ROUNDING = 3 / 127 / math.sqrt(12)
_DEVIATIONS_ALLOWED = 10  # twice the worst of a million
_GATED = 2.5  # a gate multiplies each sum's error by the other sum, which gives the errors a long tail
_CHAINED = 3.5  # a second product rounds again, and more coarsely, since its inputs have a long tail too
_SHORT_CONTEXT = 128  # too short for a set to split among programs

Operand = Matrix | ScratchOperand
_Kind = TypeVar("_Kind", bound=Operand)


@dataclass(frozen=True)
class CheckResult:
    """`error` is the worst |got - wanted| / (|wanted| + its row's RMS); infinite for a NaN or wrong id."""

    name: str
    passed: bool
    error: float
    tolerance: float


class _Case(NamedTuple):
    operation: Callable[..., Iterator[Tensor]]  # of `self_check_trials`
    arguments: tuple[object, ...]
    tolerance: float
    max_context: int = 0  # 0 for the model's


def check_kernels(
    kernel_type: type[Kernels], bounds: Bounds, device: torch.device | str, operands: Iterable[Operand]
) -> list[CheckResult]:
    """One result for each operation that the operands call for: the case that came nearest to its tolerance.

    The operands may be on meta tensors, and must include a matrix. A GPU must be torch's current device.
    This allocates, outside any plan. If a kernel raises, a note names it.
    """
    results: dict[str, list[CheckResult]] = {}
    dtype = kernel_type(bounds, _on_meta).activation_dtype
    for operation, arguments, tolerance, max_context in _cases(list(operands), bounds, dtype):
        name = operation.__name__
        case_bounds = replace(
            bounds,
            max_context=max_context or max(bounds.max_context, CONTEXT),
            sampler_rows=len(sampling.SAMPLER_CASES) if operation is sampling.sample else 0,
        )
        try:
            tested = Trial(kernel_type, case_bounds, torch.device(device))
            oracle = Trial(ReferenceKernels, case_bounds, torch.device("cpu"))
            tested.input_dtype = oracle.input_dtype = dtype
            outputs = zip(operation(tested, *arguments), operation(oracle, *arguments), strict=True)
            error = max(_error(got, wanted) for got, wanted in outputs)
        except Exception as fault:
            fault.add_note(f"Raised while checking the `{name}` kernel.")
            raise
        results.setdefault(name, []).append(CheckResult(name, error <= tolerance, error, tolerance))
    return [max(cases, key=lambda case: case.error / case.tolerance) for cases in results.values()]


def _cases(operands: list[Operand], bounds: Bounds, dtype: torch.dtype) -> Iterator[_Case]:
    # More of a model's matrices read the residual stream than anything else.
    hidden_size = statistics.mode(each.columns for each in operands if isinstance(each, Matrix))
    matrices = _distinct(operands, Matrix, lambda each: (each.columns, each.format, each.bias is None))
    readers = {each.format: each for each in matrices if each.columns == hidden_size}.values()
    rounding, cache_rounding = _tolerance(dtype), _tolerance(dtype, bounds.kv_dtype)
    recurrences = _distinct(operands, Recurrence, _recurrence_key)

    for matrix in readers:
        yield _Case(products.embed, (matrix,), rounding)
    for operation in (
        rows.add,
        rows.rescale,
        rows.multiply,
        rows.norm,
        rows.add_norm,
        rows.sum_squares,
        rows.norm_by_sums,
    ):
        yield _Case(operation, (hidden_size,), rounding)
    for each in recurrences:  # their outputs are normed by head or by group, so in more rows than tokens
        head_count = 1 if each.rule == "delta" else each.head_count // each.key_head_count
        yield _Case(rows.norm, (head_count * each.value_size, 3 * TOKENS), rounding)
    for matrix in matrices:
        yield _Case(products.linear, (matrix,), _product_tolerance(bounds, dtype, [matrix]))
    for matrix in readers:
        yield _Case(products.activated_linear, (matrix,), _product_tolerance(bounds, dtype, [matrix], _GATED))
    for router in _distinct(operands, Router, _router_key):
        yield _Case(experts.route, (router,), _LEAST_TOLERANCE)
    for stacks in _distinct(operands, Experts, _experts_key):
        tolerance = _product_tolerance(bounds, dtype, [stacks.gate_up, stacks.down], _CHAINED)
        yield _Case(experts.mix_experts, (stacks,), tolerance)
    for heads in _distinct(operands, Attention, _attention_key):
        yield _Case(attention.rotate_and_cache, (heads,), cache_rounding)
        yield _Case(attention.attend, (heads,), cache_rounding)
        if heads.sinks is not None:  # which must count once, whether or not a context is split
            yield _Case(attention.attend, (heads,), cache_rounding, _SHORT_CONTEXT)
    for latent in _distinct(operands, LatentAttention, _latent_key):
        tolerance = _product_tolerance(bounds, dtype, [latent.key_up, latent.value_up], _CHAINED)
        yield _Case(attention.attend_latent, (latent,), max(cache_rounding, tolerance))
    for each in recurrences:
        yield _Case(recurrence.recur, (each,), rounding)
    if bounds.sampler_rows:
        yield _Case(sampling.sample, (), _LEAST_TOLERANCE)


def _distinct(operands: list[Operand], kind: type[_Kind], key: Callable[[_Kind], Hashable]) -> list[_Kind]:
    return list({key(each): each for each in operands if isinstance(each, kind)}.values())


def _router_key(router: Router) -> Hashable:
    choice = (router.top_k, router.group_count, router.top_group_count, router.scoring, router.renormalize)
    return _matrix_key(router.matrix), choice, _shapes(router.selection_bias, router.expert_scales)


def _experts_key(stacks: Experts) -> Hashable:
    return stacks.top_k, stacks.activation, _matrix_key(stacks.gate_up), _matrix_key(stacks.down)


def _attention_key(heads: Attention) -> Hashable:
    sizes = (heads.head_count, heads.kv_head_count, heads.head_size)
    options = (heads.projections, heads.value_norm is None, bool(heads.soft_cap))
    return sizes, options, _shapes(heads.rotary, heads.rotary_axes, heads.query_scales, heads.sinks)


def _latent_key(latent: LatentAttention) -> Hashable:
    return latent.head_count, latent.rotary_size, _matrix_key(latent.key_up), _matrix_key(latent.value_up)


def _recurrence_key(layer: Recurrence) -> Hashable:
    sizes = (layer.head_count, layer.key_head_count, layer.key_size, layer.value_size)
    return layer.rule, sizes, _shapes(layer.taps, layer.bias, layer.skip)


def _matrix_key(matrix: Matrix) -> Hashable:
    return matrix.rows, matrix.columns, matrix.gated, matrix.format, matrix.bias is None


def _shapes(*tensors: Tensor | None) -> Hashable:
    return tuple(None if tensor is None else tensor.shape for tensor in tensors)


def _on_meta(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _product_tolerance(
    bounds: Bounds, dtype: torch.dtype, matrices: list[Matrix], growth: float = 1
) -> float:
    formats = [matrix.format for matrix in matrices]
    floats = _tolerance(dtype, *(format for format in formats if isinstance(format, torch.dtype)))
    if bounds.weight_dtype == torch.float32 or not any(isinstance(each, QuantizedFormat) for each in formats):
        return floats
    return math.hypot(
        floats, growth * _DEVIATIONS_ALLOWED * _EIGHT_BIT_ROUNDING
    )  # the errors are independent


def _tolerance(*dtypes: torch.dtype) -> float:
    return max(_LEAST_TOLERANCE, *(_ROUNDINGS_ALLOWED * torch.finfo(dtype).eps for dtype in dtypes))


def _error(got: Tensor, wanted: Tensor) -> float:
    got = got.cpu()
    if not wanted.is_floating_point():
        return 0.0 if got.equal(wanted) else math.inf
    got, wanted = got.float(), wanted.float()
    sizes = wanted.abs() + wanted.square().mean(dim=-1, keepdim=True).sqrt() + 1e-6
    return float(((got - wanted).abs() / sizes).nan_to_num(math.inf, math.inf).max())
