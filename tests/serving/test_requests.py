"""Requests that are bad, too many, too slow or abandoned, through the async engine."""

import asyncio
import signal
import threading
from math import inf, nan

import psutil
import pytest

from tests.support.tiny import TINY_VOCAB_SIZE
from ullage.messages.errors import (
    ContextLengthError,
    InvalidRequestError,
    OverloadedError,
    RequestCancelledError,
    RequestTimeoutError,
)
from ullage.messages.requests import Chat

ENGINE_SETTINGS = {"max_model_len": 64, "max_num_seqs": 4, "max_queued_requests": 32}
LAST_ID = TINY_VOCAB_SIZE - 1


@pytest.mark.parametrize("field", ["logprobs", "prompt_logprobs"])
def test_logprobs_work_at_the_cap_and_are_refused_above_it(served, field):
    update = served.ask("abc", **{field: 20})
    scores = update.prompt_logprobs or update.samples[0].logprobs
    assert {len(score.top_ids) for score in scores} == {20}
    for count in (21, 1_000_000):
        with pytest.raises(InvalidRequestError, match=f"{field} is {count}, but must be from 0 to 20"):
            served.ask("abc", **{field: count})


@pytest.mark.parametrize("field", ["prompt", "stop_token_ids", "allowed_token_ids", "logit_bias"])
def test_only_ids_in_the_vocabulary_are_taken(served, field):
    def ask(token):
        return served.ask(**{"prompt": "abc", field: {token: 1.0} if field == "logit_bias" else (token,)})

    assert ask(LAST_ID).finished
    for token in (LAST_ID + 1, -1):
        with pytest.raises(InvalidRequestError, match=f"{field} is {token}, but must be from 0 to {LAST_ID}"):
            ask(token)
    with pytest.raises(InvalidRequestError):
        ask(5.0)


def test_a_prompt_must_leave_room_for_one_token(served):
    sample = served.answer("x" * 63, max_tokens=10, ignore_eos=True)
    assert (len(sample.token_ids), sample.finish_reason) == (1, "length")
    for prompt in ("x" * 64, "x" * 65, (5,) * 64):
        with pytest.raises(ContextLengthError, match=f"has {len(prompt)} tokens, but max_model_len is 64"):
            served.ask(prompt, max_tokens=10)


def test_a_bad_value_is_refused_by_name_and_never_reaches_the_engine(served):
    reals = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"]
    wholes = ["n", "top_k", "seed", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs"]
    cases = [(field, value) for field in reals for value in (nan, inf, -3.0, 10**400, "1", None)]
    cases += [(field, value) for field in wholes for value in (nan, 1.5, 10**5000, -(2**64), "1")]
    cases += [(field, value) for field in ("stop", "bad_words") for value in ("x", ("",), ("\ud800",), (1,))]
    cases += [("logit_bias", {5: nan}), ("allowed_token_ids", ()), ("ignore_eos", "no"), ("n", 0)]
    cases += [("timeout_seconds", value) for value in (0, -1, nan, inf)]
    restarts = served.engine.statistics().restarts
    for field, value in cases:
        with pytest.raises(InvalidRequestError, match=field):
            served.ask("abc", **{field: value})
    assert served.engine.statistics().restarts == restarts


def test_extreme_values_that_are_allowed_give_an_answer(served):
    extremes = {"temperature": 1e-30, "top_p": 0.0, "top_k": 2**31 - 1, "min_p": 1.0, "seed": 2**64 - 1}
    greedy = served.answer("abc").token_ids
    assert served.answer("abc", **extremes).token_ids == greedy
    assert served.answer("abc", **extremes | {"temperature": 100.0, "seed": -(2**63)}).token_ids == greedy
    assert served.answer("abc", max_tokens=2**31 - 1, temperature=1e-5, repetition_penalty=0.01).finish_reason


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        ("", "0 tokens"),
        ((), "0 tokens"),
        ("a\ud800", "lone surrogate"),
        (Chat(messages=[]), "messages is empty"),
        (Chat(messages=[{"content": "a"}]), "role"),
        (Chat(messages=[{"role": "user", "content": "\ud800"}]), "Unicode"),
        (Chat(messages=[{"role": "user", "content": 5}]), "content"),
        (Chat(messages=[{"role": "user"}], chat_template_kwargs={"chat_template": "x"}), "may not set"),
    ],
    ids=range(8),
)
def test_a_bad_prompt_is_refused_with_its_cause(served, prompt, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        served.ask(prompt)


def test_a_100_megabyte_prompt_is_refused_before_it_is_queued(served):
    async def send():
        served.stream("x" * 100_000_000)

    with pytest.raises(ContextLengthError, match=r"100000000 bytes.*at most 65536"):
        served.run(send())


def test_a_prompt_of_ids_grows_to_the_context_and_is_then_refused(served):
    before, history = served.engine.statistics(), (5, 6, 7)
    for _ in range(5):
        sample = served.answer(history, max_tokens=14, ignore_eos=True)
        history += tuple(sample.token_ids)
    assert (len(history), len(sample.token_ids), sample.finish_reason) == (64, 5, "length")
    with pytest.raises(ContextLengthError, match="has 67 tokens, but max_model_len is 64"):
        served.ask((*history, 5, 6, 7))
    after = served.engine.statistics()
    assert (after.kv_blocks_total, after.allocations_after_seal) == (before.kv_blocks_total, 0)


def test_a_burst_gets_answers_up_to_the_queues_bound_and_quick_refusals_beyond(served):
    async def burst():
        return await asyncio.gather(*(served.result("known") for _ in range(300)), return_exceptions=True)

    descriptor_count, expected = psutil.Process().num_fds(), served.answer("known")
    outcomes = served.run(burst())
    assert [outcome.samples[0] for outcome in outcomes[:36]] == [expected] * 36
    assert all(isinstance(error, OverloadedError) and "36 requests" in str(error) for error in outcomes[36:])
    assert served.engine.statistics().refusals["overloaded"] >= 264
    assert psutil.Process().num_fds() <= descriptor_count


def test_the_queue_is_bounded_in_bytes_that_replies_could_come_to(served):
    async def crowd():
        streams = [served.stream("abc", n=128, max_tokens=60, logprobs=20) for _ in range(6)]  # 20 MiB each
        readers = [asyncio.create_task(stream.result()) for stream in streams]
        (refused,), _ = await asyncio.wait(readers, return_when=asyncio.FIRST_COMPLETED)
        for stream in streams:
            stream.cancel()
        await asyncio.gather(*readers, return_exceptions=True)
        return refused.exception()

    error = served.run(crowd())
    assert isinstance(error, OverloadedError) and "128.0 MiB that max_queued_bytes allows" in str(error)


def test_a_timeout_ends_a_request_that_the_engine_is_not_getting_to(served):
    served.signal_engine(signal.SIGSTOP)
    try:
        with pytest.raises(RequestTimeoutError, match=r"0\.05 s"):
            served.ask("abc", timeout_seconds=0.05)
    finally:
        served.signal_engine(signal.SIGCONT)


def test_a_reader_who_never_reads_stalls_nobody_and_then_gets_everything(served):
    async def dawdle():
        stream = served.stream("abc", max_tokens=40, ignore_eos=True, logprobs=1)
        expected = await served.result("abc", max_tokens=40, ignore_eos=True, logprobs=1)
        await served.result("abc")
        return [update.samples async for update in stream], expected.samples

    updates, expected = served.run(dawdle())
    assert updates == [expected]


def test_huge_prompts_that_are_being_tokenised_stall_nobody(served, monkeypatch):
    processor, release = served.engine._context.admission._processor, threading.Event()
    admit = processor.admit
    monkeypatch.setattr(
        processor,
        "admit",
        lambda request, grammar: (len(request.prompt) < 9 or release.wait(60)) and admit(request, grammar),
    )

    async def overtake():
        huge = [served.stream("x" * 60_000) for _ in range(4)]
        try:
            assert (await served.result("abc", timeout_seconds=20)).finished
        finally:
            release.set()
        return await asyncio.gather(*(stream.result() for stream in huge), return_exceptions=True)

    assert all("has 60000 tokens" in str(error) for error in served.run(overtake()))


@pytest.mark.parametrize("update_count", [0, 1, 2])
def test_cancelling_at_any_point_and_twice_gives_one_ending(served, update_count):
    async def abandon():
        stream = served.stream("abc", n=128, max_tokens=None, ignore_eos=True)
        for _ in range(update_count):
            await anext(stream)
        stream.cancel()
        stream.cancel()
        await stream.result()

    with pytest.raises(RequestCancelledError):
        served.run(abandon())


def test_cancelling_the_task_that_reads_cancels_the_request(served):
    async def abandon():
        reader = asyncio.create_task(served.result("abc", n=16, max_tokens=None, ignore_eos=True))
        await asyncio.sleep(0)
        reader.cancel()
        await asyncio.wait([reader])

    served.run(abandon())


def test_a_summary_has_the_counts_and_the_times_that_the_request_reached(served):
    async def summary_of(prompt):
        stream = served.stream(prompt, n=2, max_tokens=5, ignore_eos=True)
        await asyncio.gather(stream.result(), return_exceptions=True)
        return stream.summary()

    answered, refused = served.run(summary_of("abc")), served.run(summary_of("x" * 60_000))
    assert (answered.prompt_tokens, answered.sample_token_counts) == (3, [5, 5])
    assert 0 < answered.queue_seconds < answered.first_token_seconds <= answered.total_seconds
    assert (refused.sample_token_counts, refused.queue_seconds, refused.first_token_seconds) == (
        [],
        None,
        None,
    )
