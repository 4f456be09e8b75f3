"""The GPU kernels on each quantised format, on a real device. A dry run interprets them, at small sizes."""

import pytest
import torch

from tests.support import triton_format_cases as cases
from tests.support.triton_cases import bounds_for, meta_operands
from tests.support.triton_format_cases import FORMATS
from tests.support.triton_interpreter import interpreter_process
from ullage_kernels.gpu.kernels import GpuKernels
from ullage_kernels.self_check import check_kernels

pytestmark = pytest.mark.gpu
each_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(scope="module")
def run(device):
    if device == "cuda":
        yield lambda function, *arguments, **keywords: function(*arguments, **keywords)
        torch.cuda.empty_cache()
    else:
        with interpreter_process() as interpret:
            yield interpret


@pytest.fixture
def dtype(device):
    return torch.bfloat16 if device == "cuda" else torch.float16  # the interpreter has no bfloat16


@each_format
def test_products_and_embeddings_match_the_reference_at_odd_sizes(run, device, name):
    run(cases.compare_products, device, torch.float16, FORMATS[name])


@each_format
def test_products_match_the_reference_over_many_pipelined_tiles(run, device, dtype, name):
    shape = (4096, 4096) if device == "cuda" else (32, 1024)
    run(cases.compare_products, device, dtype, FORMATS[name], shape, (1, 16, 64, 130))


@pytest.mark.parametrize("names", [("q8_0", "q8_0"), ("awq", "activation_order"), ("q4_k", "q6_k")], ids=str)
@pytest.mark.parametrize("count", [8, 64])
def test_experts_match_the_reference_in_two_formats(run, device, dtype, names, count):
    sizes = {"hidden_size": 1024, "units": 768, "token_counts": (1, 40, 1024)} if device == "cuda" else {}
    run(cases.compare_experts, device, dtype, [FORMATS[name] for name in names], count=count, **sizes)


def test_products_and_experts_work_in_float32(run, device):
    run(cases.compare_products, device, torch.float32, FORMATS["q5_k"], (20, 300), (33,))
    run(cases.compare_experts, device, torch.float32, [FORMATS["mxfp4"]] * 2, (2,))


def test_the_last_of_384_experts_is_read_past_element_2_to_the_31(run, device, dtype):
    run(cases.compare_far_experts, device, dtype)


def test_every_small_float_is_decoded_exactly(run, device):
    run(cases.check_every_small_float, device)


def test_a_weight_that_float16_can_hold_neither_overflows_nor_vanishes(run, device):
    run(cases.check_range_of_float16, device)


def test_a_nan_factor_reaches_its_own_row_alone(run, device, dtype):
    run(cases.check_nan_factors, device, dtype)


@pytest.mark.parametrize("name", ["fp8_blocks", "mxfp4", "nvfp4"])
def test_the_self_check_passes_with_experts(run, device, dtype, name):
    bounds = bounds_for(dtype)
    sizes = (
        {"heads": (32, 8, 128), "units": 14336} if device == "cuda" else {"heads": (2, 1, 16), "units": 32}
    )
    results = run(
        check_kernels, GpuKernels, bounds, device, meta_operands(bounds, format=FORMATS[name], **sizes)
    )
    assert [result for result in results if not result.passed] == []


@pytest.mark.parametrize("token_count", [1, 40, 72])
def test_a_graph_of_mixed_formats_replays_without_compiling_or_allocating(run, device, dtype, token_count):
    run(cases.check_graph, device, dtype, token_count)
