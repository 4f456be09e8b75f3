"""The GPU kernels on each quantised format against the reference, in Triton's interpreter."""

import pytest
import torch

from tests.support import triton_format_cases as cases
from tests.support.triton_format_cases import FORMATS
from tests.support.triton_interpreter import interpreter_process

each_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(scope="module")
def interpret():
    with interpreter_process() as call:
        yield call


@each_format
def test_products_and_embeddings_match_the_reference(interpret, name):
    interpret(cases.compare_products, "cpu", torch.float16, FORMATS[name])


def test_a_float_product_and_its_bias_go_into_a_run_of_columns(interpret):
    interpret(cases.compare_products, "cpu", torch.float16, torch.float16)


@each_format
def test_experts_match_the_reference_beside_a_stack_of_another_format(interpret, name):
    formats = [torch.float16, *FORMATS.values(), torch.float16]
    place = formats.index(FORMATS[name])
    interpret(cases.compare_experts, "cpu", torch.float16, formats[place : place + 2])


def test_the_last_of_384_experts_is_read_past_element_2_to_the_31(interpret):
    interpret(cases.compare_far_experts, "cpu", torch.float16)


def test_every_small_float_is_decoded_exactly(interpret):
    interpret(cases.check_every_small_float, "cpu")


def test_a_weight_that_float16_can_hold_neither_overflows_nor_vanishes(interpret):
    interpret(cases.check_range_of_float16, "cpu")


def test_a_nan_factor_reaches_its_own_row_alone(interpret):
    interpret(cases.check_nan_factors, "cpu", torch.float16)
