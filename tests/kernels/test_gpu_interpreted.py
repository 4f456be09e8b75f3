"""The GPU kernels against the reference, in Triton's interpreter, which hides races and layouts."""

from unittest import mock

import pytest
import torch
import triton.language as tl

from tests.support import triton_cases as cases
from tests.support.triton_interpreter import interpreter_process
from tests.support.triton_sampler_cases import compare_sampler, edge_rows, narrow_rows, random_rows
from ullage_kernels.gpu import attention
from ullage_kernels.gpu.kernels import GpuKernels
from ullage_kernels.self_check import check_kernels

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


@pytest.fixture(scope="module")
def interpret():
    with interpreter_process() as call:
        yield call


@each_dtype
def test_norms_match_the_reference_at_any_width_and_in_place(interpret, dtype):
    interpret(cases.compare_norms, "cpu", dtype, seed=dtype.itemsize)


@each_dtype
@pytest.mark.parametrize("int8", [False, True], ids=["plain", "int8"])
def test_products_activations_and_embeddings_match_the_reference(interpret, dtype, int8):
    interpret(cases.compare_matrices, "cpu", dtype, int8, seed=dtype.itemsize + int8)


@pytest.mark.parametrize("name", cases.ATTENTION_CASES)
def test_ragged_and_padded_batches_attend_as_the_reference_over_a_pool_of_nan(interpret, name):
    interpret(cases.compare_attention, "cpu", torch.float16, len(name), **cases.ATTENTION_CASES[name])


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [(torch.float32, torch.float32), (torch.float32, torch.float16), (torch.float16, torch.float32)],
    ids=str,
)
def test_attention_works_in_float32_and_over_a_cache_of_another_dtype(interpret, dtype, kv_dtype):
    shape = {"heads": (3, 1, 32), "block_size": 16, "window": 200, "head_norms": True, "rotary_size": 8}
    interpret(cases.compare_attention, "cpu", dtype, 1, kv_dtype=kv_dtype, **shape)


def compare_with_a_narrow_search():
    with mock.patch.object(attention, "_SEARCH_WIDTH", tl.constexpr(8)):
        cases.compare_many_chunks("cpu", torch.float32, 19)


def test_chunks_past_the_first_round_of_the_search_find_their_tiles(interpret):
    interpret(compare_with_a_narrow_search)


def test_blocks_past_element_2_to_the_31_are_written_and_read(interpret):
    interpret(cases.compare_far_blocks, "cpu", torch.float16)


def test_a_nan_in_a_sequences_cache_reaches_its_output_alone(interpret):
    interpret(cases.compare_poisoned_values, "cpu", torch.float32)


@pytest.mark.parametrize(("vocab_size", "count"), [(259, 30), (5000, 12), (50257, 2)])
def test_the_sampler_matches_the_reference_on_random_settings(interpret, vocab_size, count):
    interpret(compare_sampler, "cpu", torch.float16, random_rows, vocab_size, count, seed=count)


def test_the_sampler_matches_the_reference_on_faults_ties_and_extreme_settings(interpret):
    interpret(compare_sampler, "cpu", torch.float32, edge_rows, 300)


def test_top_k_and_top_p_keep_exactly_the_references_ids(interpret):
    interpret(compare_sampler, "cpu", torch.float32, narrow_rows, 700, 18)


def test_the_self_check_passes_the_gpu_set(interpret):
    results = interpret(check_kernels, GpuKernels, cases.bounds_for(torch.float16, sampler_rows=4), "cpu")
    assert [result for result in results if not result.passed] == []
