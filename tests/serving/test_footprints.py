"""What a request is charged, and how the requests of a batch share the queue."""

import asyncio
import json
import tracemalloc

import pytest

from ullage.config.limits import MIB
from ullage.messages.errors import InvalidRequestError, OverloadedError
from ullage.messages.requests import Chat, Request, SamplingParams
from ullage_protocol.json_limits import parse_json

ENGINE_SETTINGS = {"max_model_len": 64, "max_num_seqs": 4, "max_queued_bytes": 8 * MIB}
HELLO = [{"role": "user", "content": "a"}]
HEAVY = {"max_tokens": 60, "n": 8, "logprobs": 20, "ignore_eos": True}  # 1.3 MiB


@pytest.mark.parametrize(
    "values",
    [[{}] * 5000, [[]] * 5000, [{f"{key}": {f"k{key}": {}}} for key in range(2000)], ["🦒" + "a" * 30_000]],
    ids=["objects", "lists", "keys", "wide text"],
)
def test_a_chat_is_charged_its_objects_before_and_after_admission(served, values):
    text = json.dumps(values).encode()
    tracemalloc.start()
    chat = Chat(messages=HELLO, chat_template_kwargs={"unused": parse_json("messages", text)})
    object_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    async def charges():
        stream, held = served.stream(chat, max_tokens=1), served.engine._context.quota._held
        before = held[stream]
        await stream.wait_for_more(30)
        after = held[stream]
        await stream.result()
        return before, after

    assert min(served.run(charges())) > object_bytes


def test_a_chat_whose_objects_could_never_be_queued_is_told_what_to_cut(served):
    with pytest.raises(InvalidRequestError, match="Send fewer messages, tools or chat_template_kwargs"):
        served.ask(Chat(messages=HELLO, chat_template_kwargs={"unused": [{}] * 50_000}))


def test_an_echo_is_charged_for_each_sample_by_its_text_and_not_its_tokens(served, monkeypatch):
    tokenizer = served.engine._context.tokenizer
    monkeypatch.setattr(tokenizer, "encode", lambda *_, **__: [5])  # as one that drops control characters

    async def ask(**fields):
        request = Request("🦒" + "\x04" * 20_000, SamplingParams(n=64, max_tokens=1), **fields)
        return await served.engine.generate(request).result()

    assert len(served.run(ask()).samples) == 64
    with pytest.raises(InvalidRequestError, match="exclude_input_in_output"):
        served.run(ask(prepend_prompt=True))
    monkeypatch.undo()


def test_a_batch_larger_than_the_queue_runs_in_turn_within_half_of_it(served):
    async def scenario(**sampling):
        streams = [served.stream("abc", **HEAVY, **sampling) for _ in range(9)]
        results = asyncio.gather(*(stream.result() for stream in streams), return_exceptions=True)
        peak_bytes = 0
        while not results.done():
            peak_bytes = max(peak_bytes, served.engine._context.quota._held_bytes)
            await asyncio.sleep(0.001)
        return [type(result) for result in results.result()], peak_bytes

    endings, peak_bytes = served.run(scenario(fairness_id="batch"))
    assert not any(issubclass(ending, Exception) for ending in endings)
    assert 3 * MIB < peak_bytes <= 4 * MIB
    assert OverloadedError in served.run(scenario())[0]


@pytest.mark.parametrize("batch_count", [0, 3], ids=["requests", "batches"])
def test_large_requests_leave_the_end_of_the_queue_to_small_ones(served, batch_count):
    async def scenario():
        # Over a 64th of the queue: each request by itself, or any two of a batch.
        large = {"max_tokens": 60, "n": 1 if batch_count else 2, "logprobs": 8 if batch_count else 20}
        ids = [f"batch {index % batch_count}" if batch_count else None for index in range(120)]
        crowd = [served.stream("abc", fairness_id=each, **large) for each in ids]
        quota = served.engine._context.quota
        async with asyncio.timeout(30):  # a busy machine admits them slowly
            while quota._held_bytes <= 6.5 * MIB:
                await asyncio.sleep(0.01)
        # They stay unread, so they keep their bytes.
        await asyncio.gather(*(stream.wait_for_more(1) for stream in crowd))
        held_bytes = quota._held_bytes
        try:
            return held_bytes, await served.result("abc", max_tokens=40, logprobs=20, ignore_eos=True)
        finally:
            for stream in crowd:
                stream.cancel()

    held_bytes, small = served.run(scenario())
    assert 6.5 * MIB < held_bytes <= 7 * MIB
    assert len(small.samples[0].token_ids) == 40


def test_another_request_is_admitted_between_the_prompts_of_a_batch(served, monkeypatch):
    processor, order = served.engine._context.admission._processor, []
    admit = processor.admit
    monkeypatch.setattr(
        processor, "admit", lambda request, grammar: order.append(request.prompt) or admit(request, grammar)
    )

    async def scenario():
        streams = [served.stream("batch", max_tokens=1, fairness_id="batch") for _ in range(20)]
        streams.append(served.stream("other", max_tokens=1))
        await asyncio.gather(*(stream.result() for stream in streams))

    served.run(scenario())
    assert order.index("other") == 1
