"""Each option's effect through the async engine, against transformers where it has the option."""

import asyncio
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.tiny import byte_tokenizer
from ullage.messages.errors import InvalidRequestError
from ullage.messages.requests import Chat

ENGINE_SETTINGS = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 32}
PROMPT = (40, 41, 42, 40, 41, 50, 60)
EOS = 2


@pytest.fixture(scope="module")
def model(tiny_llama):
    return tiny_llama[1]


@pytest.fixture(scope="module")
def plain(model):
    return generated(model)


def generated(model, **options):
    options = {"max_new_tokens": 24, "do_sample": False} | options
    prompt = torch.tensor([PROMPT])
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[
        0, len(PROMPT) :
    ].tolist()


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def ours(served, **sampling):
    return served.answer(PROMPT, **{"max_tokens": 24} | sampling).token_ids


def test_greedy_tokens_and_logprobs_match(served, model, plain):
    update = served.ask(PROMPT, max_tokens=24, logprobs=3, prompt_logprobs=3)
    sample, tokens = update.samples[0], [*PROMPT, *plain]
    assert sample.token_ids == plain
    expected = logits_of(model, tokens).log_softmax(-1)
    for score, row, token in zip(
        update.prompt_logprobs + sample.logprobs, expected, tokens[1:], strict=False
    ):
        assert (score.token_id, score.rank) == (token, 1 + (row > row[token]).sum())
        assert list(score.top_ids) == row.topk(3).indices.tolist()
        assert [score.logprob, *score.top_logprobs] == pytest.approx(
            row[[token, *score.top_ids]].tolist(), abs=1e-4
        )
    assert sample.cumulative_logprob == pytest.approx(sum(score.logprob for score in sample.logprobs))


@pytest.mark.parametrize("penalty", [0.6, 3.0])
def test_repetition_penalty_matches(served, model, plain, penalty):
    assert ours(served, repetition_penalty=penalty) == generated(model, repetition_penalty=penalty) != plain


@pytest.mark.parametrize(("presence", "frequency"), [(-1.5, 0.0), (0.0, -0.7), (-2.0, 0.6)])
def test_presence_and_frequency_penalties_count_the_output_alone(served, model, plain, presence, frequency):
    def penalise(ids, scores):
        counts = ids[0, len(PROMPT) :].bincount(minlength=scores.shape[1])
        return scores - presence * (counts > 0) - frequency * counts

    expected = generated(model, logits_processor=[penalise])
    assert ours(served, presence_penalty=presence, frequency_penalty=frequency) == expected != plain


def test_logit_bias_matches(served, model, plain):
    biases = {plain[0]: -100.0, 77: 3.5}
    expected = generated(model, sequence_bias=[[[token], bias] for token, bias in biases.items()])
    assert ours(served, logit_bias=biases) == expected and 77 in expected


def test_allowed_token_ids_match(served, model):
    allowed = [7, 31, 32, 200, 258]
    expected = generated(model, prefix_allowed_tokens_fn=lambda *_: allowed)
    assert ours(served, allowed_token_ids=tuple(allowed)) == expected


def test_bad_words_match(served, model):
    letters, tokenizer = {"prefix_allowed_tokens_fn": lambda *_: list(range(67, 73))}, byte_tokenizer()
    free = generated(model, **letters)
    words = [free[2:5], free[:1]]
    expected = generated(model, bad_words_ids=words, **letters)
    bad_words = tuple(tokenizer.decode(word) for word in words)
    assert ours(served, bad_words=bad_words, allowed_token_ids=tuple(range(67, 73))) == expected != free


def test_a_stop_id_ends_the_reply_but_adds_no_text(served, model, plain):
    expected = generated(model, eos_token_id=[EOS, plain[5]])
    sample = served.answer(PROMPT, max_tokens=24, stop_token_ids=(plain[5],))
    assert (sample.token_ids, sample.finish_reason) == (expected, "stop")
    assert sample.text == byte_tokenizer().decode(expected[:-1], skip_special_tokens=True)


def test_min_tokens_holds_off_the_end_and_ignore_eos_passes_it(served, model):
    eager = {"logit_bias": {EOS: 100.0}}
    expected = generated(model, min_new_tokens=5, sequence_bias=[[[EOS], 100.0]])
    assert ours(served, min_tokens=5, **eager) == expected and len(expected) == 6
    assert ours(served, **eager) == [EOS]
    sample = served.answer(PROMPT, max_tokens=3, ignore_eos=True, skip_special_tokens=False, **eager)
    assert (sample.text, sample.finish_reason) == ("</s>" * 3, "length")


def test_options_that_leave_no_token_fail_that_request(served):
    with pytest.raises(InvalidRequestError, match="No token was allowed after 0"):
        ours(served, allowed_token_ids=(EOS,), min_tokens=1)


@pytest.mark.parametrize(
    ("sampling", "warpers"),
    [
        ({"temperature": 0.4}, []),
        ({"temperature": 2.0, "top_k": 4}, [TopKLogitsWarper(4)]),
        ({"temperature": 0.7, "top_p": 0.4}, [TopPLogitsWarper(0.4)]),
        ({"temperature": 1.5, "min_p": 0.5}, [MinPLogitsWarper(0.5)]),
        ({"temperature": 1.0, "top_k": 10, "top_p": 0.6}, [TopKLogitsWarper(10), TopPLogitsWarper(0.6)]),
    ],
    ids=["temperature", "top_k", "top_p", "min_p", "top_k and top_p"],
)
def test_samples_follow_the_distribution_that_transformers_draws_from(served, model, sampling, warpers):
    scores = logits_of(model, PROMPT)[-1:] / sampling["temperature"]
    for warper in warpers:
        scores = warper(None, scores)
    expected = 512 * scores[0].softmax(-1)
    updates = [served.ask(PROMPT, n=128, max_tokens=1, seed=seed, **sampling) for seed in range(4)]
    counts = Counter(sample.token_ids[0] for update in updates for sample in update.samples)
    assert len(counts) > 1 and all(expected[token] > 0 for token in counts)
    assert all(abs(counts[token] - mean) <= 4 * mean.sqrt() + 2 for token, mean in enumerate(expected))


def test_a_seed_fixes_each_sample_whatever_runs_beside_it(served):
    options = {"temperature": 0.9, "max_tokens": 24, "ignore_eos": True}

    async def together():
        return await asyncio.gather(
            *(served.result(PROMPT, seed=seed, n=3, **options) for seed in (None, 5, 6, None))
        )

    updates = served.run(together())
    assert updates[1].samples[0] == served.answer(PROMPT, seed=5, **options)
    assert len({tuple(sample.token_ids) for update in updates for sample in update.samples}) == 12


def test_a_stop_string_cuts_the_text_and_the_joined_stream_is_the_whole_reply(served):
    letters = {"allowed_token_ids": tuple(range(67, 93)), "max_tokens": 24}
    whole = served.answer(PROMPT, **letters).text
    stop = whole[10:13]

    async def streamed():
        return [update.samples[0] async for update in served.stream(PROMPT, stop=(stop,), **letters)]

    pieces = served.run(streamed())
    assert "".join(piece.text for piece in pieces) == whole[: whole.index(stop)]
    assert pieces[-1].finish_reason == "stop"
    kept = served.answer(PROMPT, stop=(stop,), include_stop_str_in_output=True, **letters)
    assert kept.text == whole[: whole.index(stop) + 3]


def test_prompt_logprobs_are_equal_and_complete_when_the_prompt_is_cached(served):
    prompt = tuple(range(100, 140))
    first, second = (served.ask(prompt, prompt_logprobs=2, n=2) for _ in range(2))
    assert served.ask(prompt).cached_token_count == 32
    assert [score.token_id for score in first.prompt_logprobs] == list(prompt[1:])
    assert first.prompt_logprobs == second.prompt_logprobs
    assert served.ask((5,), prompt_logprobs=2).prompt_logprobs == []


def test_a_chat_is_answered_as_its_templated_prompt_is(served):
    messages = [{"role": "user", "content": "hi"}]
    prompt = byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    update = served.ask(Chat(messages=messages))
    assert (update.prompt_token_ids, update.samples[0]) == (prompt, served.answer(tuple(prompt)))
