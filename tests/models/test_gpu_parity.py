"""Every family on the GPU kernels: interpreted anywhere, and compiled where there is a GPU."""

import pytest
import torch

from tests.support.bare_decoder import oracle_logits, random_ids, run_on_gpu_kernels
from tests.support.crowded_run import assert_scores_match, crowded_run_on_gpu_kernels
from tests.support.families import FAMILY_CASES
from tests.support.tiny import TINY_VOCAB_SIZE
from tests.support.triton_interpreter import interpreter_process

EVERY_KERNEL = {"gpt2", "minimax_m2", "qwen3_5", "nemotron_h", "deepseek_v3", "gpt_oss", "gemma4"}


@pytest.fixture(scope="module")
def interpret():
    with interpreter_process() as interpret:
        yield interpret


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in EVERY_KERNEL else pytest.mark.slow) for name in FAMILY_CASES],
)
def test_chunked_cached_and_preempted_requests_match(saved_case, interpret, name):
    folder, model = saved_case(name)
    assert_scores_match(model, interpret(crowded_run_on_gpu_kernels, folder))


def test_interpreted_logits_match_far_past_a_window(saved_case, interpret):
    folder, model = saved_case("gemma3")
    ids = random_ids(301, TINY_VOCAB_SIZE)
    logits = interpret(run_on_gpu_kernels, folder, ids, (200, 100, 1), "cpu")
    torch.testing.assert_close(torch.from_numpy(logits), oracle_logits(model, ids), rtol=0, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("name", FAMILY_CASES)
def test_compiled_logits_match(saved_case, name):
    folder, model = saved_case(name)
    ids = random_ids(2048, TINY_VOCAB_SIZE)
    logits = run_on_gpu_kernels(folder, ids, (256, 1, 37), "cuda")
    torch.testing.assert_close(torch.from_numpy(logits), oracle_logits(model, ids), rtol=0, atol=2e-2)
