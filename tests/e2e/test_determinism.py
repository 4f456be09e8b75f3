"""Same request, same answer: text, tokens and logprobs, bit for bit, on real weights."""

import pytest

from tests.support.promises import (
    EVERY_OPTION,
    LICENSE_TEXT,
    answer,
    answers,
    assert_idle_and_sealed,
    mixed_requests,
)
from tests.support.server import Server

_LENGTH = {"max_tokens": 48, "ignore_eos": True}
REQUESTS = [
    ("A greedy reader found: " + LICENSE_TEXT[1000:1200], _LENGTH | {"temperature": 0}),
    ("A random reader found: " + LICENSE_TEXT[2000:2200], _LENGTH | {"temperature": 0.9, "seed": 5}),
    ("A picky reader found: " + LICENSE_TEXT[3000:3200], _LENGTH | EVERY_OPTION | {"seed": 6}),
    ("A critic found: " + LICENSE_TEXT[4000:4200], _LENGTH | {"temperature": 0, "prompt_logprobs": 5}),
]


@pytest.fixture(scope="module")
def alone(smollm_server):
    hits = smollm_server.metric("ullage_prefix_hit_tokens_total")
    found = [answer(smollm_server, prompt, **options) for prompt, options in REQUESTS]
    assert smollm_server.metric("ullage_prefix_hit_tokens_total") == hits
    assert all(len(each.scores) == 48 for each in found)
    return found


@pytest.fixture(scope="module")
def uncached_server():
    """Every token is really computed again, in chunks that no block's edge lines up with."""
    settings = {"max_num_seqs": 16, "max_num_batched_tokens": 23, "num_gpu_blocks_override": 16}
    with Server(max_model_len=256, enable_prefix_caching=False, **settings) as server:
        yield server


def test_a_prefix_hit_changes_no_bit(smollm_server, alone):
    hits = smollm_server.metric("ullage_prefix_hit_tokens_total")
    assert answers(smollm_server, REQUESTS) == alone
    assert smollm_server.metric("ullage_prefix_hit_tokens_total") >= hits + 3 * 32
    assert_idle_and_sealed(smollm_server)


def test_a_batch_of_16_changes_no_bit(smollm_server, alone):
    unseeded = [(prompt, _LENGTH) for prompt, _ in mixed_requests(12, 32)]
    assert answers(smollm_server, unseeded + REQUESTS)[12:] == alone
    assert_idle_and_sealed(smollm_server)


@pytest.mark.slow
def test_another_chunk_size_changes_no_bit(uncached_server, alone):
    assert answers(uncached_server, REQUESTS[:2]) + answers(uncached_server, REQUESTS[2:]) == alone
    assert uncached_server.metric("ullage_prefix_hit_tokens_total") == 0
    assert_idle_and_sealed(uncached_server)


def test_preemption_changes_no_bit(uncached_server, alone):
    """Three fit at first and then outgrow the pool, so whoever is preempted has an answer to match."""
    preemptions = uncached_server.metric("ullage_preemptions_total")
    assert answers(uncached_server, REQUESTS * 2) == alone * 2
    assert uncached_server.metric("ullage_preemptions_total") > preemptions
    assert_idle_and_sealed(uncached_server)
