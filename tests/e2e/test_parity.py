"""Logprobs of a long text, through the real server, against float32 transformers."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.promises import LICENSE_PATH, MIB, PssWatch, answer, assert_idle_and_sealed
from tests.support.server import SMOLLM, Server

TOP_COUNT = 5
_TILE_ROWS = 200


class Oracle:
    """A text of 4,000 tokens. Attention is causal, so one pass serves every prefix of it too."""

    @torch.inference_mode()
    def __init__(self):
        text = LICENSE_PATH.read_text()  # 2,215 tokens
        text += " ".join(random.Random(0).choices(text.split(), k=2000))  # which no model knows by heart
        self.ids = AutoTokenizer.from_pretrained(SMOLLM).encode(text)[:4000]
        assert len(self.ids) == 4000
        self._model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        self._hidden = self._model.model(torch.tensor([self.ids]), use_cache=False).last_hidden_state[0]

    @torch.inference_mode()
    def errors(self, reply, token_count):
        """The largest at each position among the top five, taken both by token and by rank."""
        scores = reply.prompt_scores + reply.scores
        assert [score.token.id for score in reply.prompt_scores] == self.ids[1:token_count]
        assert len(scores) == token_count
        errors = []
        for first in range(0, token_count, _TILE_ROWS):
            tops = [score.top[:TOP_COUNT] for score in scores[first : first + _TILE_ROWS]]
            ids = torch.tensor([[token.id for token in top] for top in tops])
            served = torch.tensor([[token.logprob for token in top] for top in tops])
            expected = self._model.lm_head(self._hidden[first : first + len(tops)]).log_softmax(-1)
            differences = served - expected.gather(1, ids), served - expected.topk(TOP_COUNT).values
            errors.append(torch.cat(differences, 1).abs().amax(1))
        largest = torch.cat(errors)
        print(f"Errors: {largest[:2200].max():.2g} in 2,200 positions, {largest.max():.2g} in all")
        return largest


@pytest.fixture(scope="module")
def oracle():
    return Oracle()


def scored(server, ids):
    return answer(server, ids, max_tokens=1, temperature=0, logprobs=TOP_COUNT, prompt_logprobs=TOP_COUNT)


def test_float32_is_within_a_thousandth_of_transformers_with_a_pool_that_fills_the_memory_limit(oracle):
    limit_bytes = 2560 * MIB
    with Server(dtype="float32", max_model_len=2208, memory_limit=limit_bytes) as server:
        with PssWatch(server) as pss:
            reply = scored(server, oracle.ids[:2200])
        assert limit_bytes - MIB < server.metric("ullage_planned_memory_bytes") <= limit_bytes
        assert_idle_and_sealed(server)
    assert oracle.errors(reply, 2200).max() < 1e-3
    assert pss.peak_bytes <= limit_bytes


def test_by_default_4000_prompt_logprobs_match_transformers_inside_the_plan(smollm_server, oracle):
    with PssWatch(smollm_server) as pss:
        reply = scored(smollm_server, oracle.ids)
    errors = oracle.errors(reply, 4000)
    assert errors[:2200].max() < 0.05
    assert errors.max() < 0.1  # float16 KV has rare outliers: 0.06 was seen on another text
    assert pss.peak_bytes <= smollm_server.metric("ullage_planned_memory_bytes")
    assert pss.growth_bytes < 64 * MIB  # the logits would take 750 MiB if they were not tiled
    assert_idle_and_sealed(smollm_server)
