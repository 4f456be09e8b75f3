"""The scheduler on a tiny model, in a pool of 8 blocks of 16 tokens that starts full of NaN."""

from functools import partial

import pytest
import torch

from tests.support.rig import Rig
from ullage_kernels.cpu.kernels import CpuKernels
from ullage_kernels.sampling_tables import Outcome, Row

PROMPTS = [list(range(first, first + 40)) for first in (10, 60, 110, 160)]


@pytest.fixture
def new_rig(tiny_llama):
    settings = {"max_model_len": 128, "num_gpu_blocks_override": 8, "max_num_batched_tokens": 16}
    return partial(Rig, tiny_llama[0], kernel_type=CpuKernels, dtype="float32", cpu_threads=1, **settings)


@pytest.fixture
def alone(new_rig):
    rig = new_rig(enable_prefix_caching=False)
    return lambda prompt, **sampling: rig.generate([prompt], **sampling)[0]


def step_until(rig, condition):
    while not condition():
        rig.loop.step()


def test_requests_that_outgrow_the_pool_all_finish_as_transformers_does(new_rig, tiny_llama):
    rig, prompts = new_rig(), torch.tensor(PROMPTS)
    expected = tiny_llama[1].generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=60,
        do_sample=False,
        eos_token_id=None,
    )
    assert [reply.tokens for reply in rig.generate(PROMPTS, max_tokens=60)] == expected[:, 40:].tolist()
    assert rig.preemption_count > 0


def test_a_seeded_request_is_the_same_alone_beside_another_and_after_preemption(new_rig, alone):
    sampling = {
        "temperature": 0.9,
        "seed": 5,
        "max_tokens": 60,
        "prompt_logprobs": 1,
        "presence_penalty": 1.0,
    }
    rig, expected = new_rig(), alone(PROMPTS[1], **sampling)
    rig.submit(PROMPTS[0], temperature=1.0, max_tokens=60)
    reply = rig.submit(PROMPTS[1], **sampling)
    rig.run()
    assert (reply.scores, reply.prompt_scores) == (expected.scores, expected.prompt_scores)
    assert rig.preemption_count > 0


def test_a_running_stream_gets_a_token_in_every_step_of_a_newcomers_prompt(new_rig):
    rig = new_rig()
    stream = rig.submit([5], max_tokens=10)
    rig.loop.step()
    newcomer = rig.submit(list(range(10, 100)))
    step_until(rig, lambda: newcomer.scores)
    assert len(stream.scores) == rig.step_count == 1 + 90 // 15


def test_twins_that_arrive_together_compute_their_prompt_once(new_rig):
    replies = new_rig().generate([PROMPTS[0]] * 3, max_tokens=2)
    assert [reply.cached_token_count for reply in replies] == [0, 32, 32]


@pytest.mark.parametrize("victim_index", [0, 1])
def test_cancelling_one_of_two_that_share_a_prefix_never_changes_the_other(new_rig, alone, victim_index):
    prompts = [PROMPTS[0], PROMPTS[0][:36] + [7] * 14]
    expected = [alone(prompt, max_tokens=4).scores for prompt in prompts]
    for step_count in range(10):  # the last few come after both have ended
        rig = new_rig()
        replies = [rig.submit(prompt, max_tokens=4) for prompt in prompts]
        step_until(rig, lambda rig=rig, count=step_count: rig.step_count == count or not rig.loop.has_work)
        victim = replies[victim_index]
        known_count = len(victim.scores)
        rig.abort(victim)
        rig.abort(victim)
        rig.run()
        assert len(victim.scores) == known_count
        assert replies[1 - victim_index].scores == expected[1 - victim_index]
        # An unwritten block in the cache would still hold NaN.
        assert [reply.scores for reply in rig.generate(prompts, max_tokens=4)] == expected


@pytest.mark.parametrize("step_count", [2, 5], ids=["in its prompt", "in its reply"])
def test_a_nan_fails_its_own_request_and_spoils_no_later_user_of_the_blocks(new_rig, alone, step_count):
    rig = new_rig()
    healthy, doomed = rig.submit([5, 6], max_tokens=30), rig.submit(PROMPTS[0], max_tokens=30)
    step_until(rig, lambda: rig.step_count == step_count)
    (unfinished_page,) = rig.scheduler._running[doomed.id].runs[0].blocks[min(step_count, 3) - 1]
    rig.caches[:2, unfinished_page] = torch.nan
    known_count = len(doomed.scores)
    rig.run()
    assert (doomed.ending, len(doomed.scores)) == ("not_finite", known_count)
    assert healthy.scores == alone([5, 6], max_tokens=30).scores
    for prompt, reply in zip(PROMPTS, rig.generate(PROMPTS, max_tokens=8), strict=True):
        assert reply.scores == alone(prompt, max_tokens=8).scores


@pytest.mark.parametrize("stray", [2**31 - 1, 259, -1])
@pytest.mark.parametrize("place", ["token", "top_ids"])
def test_impossible_token_id_fails_its_own_request_and_is_never_delivered(new_rig, alone, place, stray):
    class StrayingKernels(CpuKernels):
        def sample(self, logits, rows, tables, out):
            super().sample(logits, rows, tables, out)
            ids = out.outcomes[:, Outcome.TOKEN] if place == "token" else out.top_ids[:, 0]
            ids[rows[:, Row.POSITION] == 42] = stray

    rig = new_rig(kernel_type=StrayingKernels)
    doomed, healthy = rig.generate([PROMPTS[0], [5, 6]], logprobs=1)
    assert (doomed.ending, doomed.scores) == ("out_of_range", alone(PROMPTS[0], logprobs=1).scores[:3])
    assert healthy.scores == alone([5, 6], logprobs=1).scores
