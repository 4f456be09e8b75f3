import pytest

from tests.support.rig import Rig
from ullage.config.settings import Speculation
from ullage.scheduling.drafter import Drafter
from ullage_kernels.cpu.kernels import CpuKernels

SPECULATION = Speculation(num_speculative_tokens=4, prompt_lookup_min=1, prompt_lookup_max=3)


@pytest.mark.parametrize(
    ("tokens", "most", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 3, 9, 9, 2, 3], 9, [4, 5, 6, 3]),
        ([1, 7, 1, 8, 9, 1], 2, [8, 9]),
        ([5, 1, 2, 1, 2], 9, [1, 2, 1, 2]),
        ([1, 2, 3], 9, []),
        ([1], 9, []),
        ([0xD800, 0xDC00, 262_143, 0xD800], 2, [0xDC00, 262_143]),
    ],
    ids=["longest match", "latest match", "a loop", "no match", "one token", "ids that are no characters"],
)
def test_a_draft_is_what_followed_the_same_ending(tokens, most, expected):
    assert Drafter(SPECULATION).propose(tokens, most) == expected


def test_misses_pause_drafting_for_longer_and_a_hit_resets_the_pause():
    drafter, pauses = Drafter(SPECULATION), []
    for accepted_count in (0, 0, 0, 0, 0, 0, 1, 0):
        drafter.record(accepted_count)
        pauses.append(next(count for count in range(99) if drafter.propose([1, 1], 4)))
    assert pauses == [1, 2, 4, 8, 16, 16, 0, 1]


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 0.9, "seed": 5, "top_k": 3},
        {"repetition_penalty": 0.7, "frequency_penalty": 0.05, "presence_penalty": 0.5},
        {"min_tokens": 20, "stop_token_ids": (9,), "logit_bias": {7: 12.0, 8: 12.0, 9: 9.0}},
    ],
    ids=["greedy", "seeded", "penalties", "stops"],
)
def test_speculation_gives_what_plain_decoding_does_in_fewer_steps(tiny_llama, sampling):
    sampling = {
        "max_tokens": 60,
        "logprobs": 2,
        "prompt_logprobs": 1,
        "logit_bias": {7: 12.0, 8: 12.0},
    } | sampling
    prompts = [[7, 8] * 9, [20, 21, 22, 7], list(range(30, 70))]
    outcomes = []
    for speculation in (None, SPECULATION):
        rig = Rig(tiny_llama[0], CpuKernels, max_model_len=96, cpu_threads=1, speculative_config=speculation)
        outcomes.append((rig.generate(prompts, **sampling), rig.step_count))
    (plain, plain_step_count), (speculated, step_count) = outcomes
    assert speculated == plain and step_count < plain_step_count
