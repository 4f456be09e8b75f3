import asyncio
import base64
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import numpy as np
import pytest

import ullage_client
from tests.client.fake_triton import HANG, step
from tests.support.server import free_port
from ullage.messages import errors as server_errors
from ullage_client import AsyncClient, Chat, Client

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(triton):
    with Client(triton.url) as client:
        yield client


@pytest.mark.parametrize(
    ("prompt", "name", "sent"),
    [
        ("鑫\0🦒", "text_input", "鑫\0🦒"),
        ([5, 49151], "input_ids", [5, 49151]),
        (np.array([5, 6]), "input_ids", [5, 6]),
        (HELLO, "messages", HELLO),
        (
            Chat(HELLO, add_generation_prompt=False),
            "messages",
            {"messages": HELLO, "add_generation_prompt": False},
        ),
    ],
)
def test_each_kind_of_prompt_travels_in_its_own_tensor(triton, client, prompt, name, sent):
    assert client.generate(prompt).text == "Hi"
    (inputs,) = triton.requests
    assert inputs[name] == sent
    assert {"text_input", "input_ids", "messages"} & set(inputs) == {name}


def test_options_arrive_unchanged_even_nan_and_none(triton, client):
    client.generate(
        "a", model="qwen", images=[b"\x89PNG"], max_tokens=None, top_p=math.nan, logit_bias={3: 1.5}
    )
    (inputs,) = triton.requests
    assert math.isnan(inputs["sampling_parameters"].pop("top_p"))
    assert inputs["sampling_parameters"] == {"max_tokens": None, "logit_bias": {"3": 1.5}}
    assert (inputs["model"], base64.b64decode(inputs["image"][0])) == ("qwen", b"\x89PNG")


@pytest.mark.parametrize("prompt", [[], [2**31], [1.5], "\ud800", [{"role": "user", "content": "\ud800"}]])
def test_a_prompt_that_cannot_be_packed_is_refused_before_sending(triton, client, prompt):
    with pytest.raises(ullage_client.InvalidRequestError):
        client.generate(prompt)
    assert not triton.requests


def test_samples_of_a_stream_stay_apart(triton, client):
    triton.script = [step(["a", "x"], [None, "stop"]), step(["b", ""], ["length", "stop"])]
    replies = list(client.stream("a", n=2))
    assert [[(each.text, each.token_count, each.finish_reason) for each in r.samples] for r in replies] == [
        [("a", 1, None), ("x", 1, "stop")],
        [("b", 1, "length"), ("", 0, "stop")],
    ]
    assert [reply.finished for reply in replies] == [False, True]


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (server_errors.InvalidRequestError.code, ullage_client.InvalidRequestError),
        (server_errors.ContextLengthError.code, ullage_client.ContextLengthError),
        (server_errors.UnavailableError.code, ullage_client.UnavailableError),
        (server_errors.OverloadedError.code, ullage_client.OverloadedError),
        (server_errors.RequestTimeoutError.code, ullage_client.RequestTimeoutError),
        (server_errors.EngineCrashError.code, ullage_client.UllageError),
    ],
)
def test_only_the_last_bracket_types_an_error(triton, client, code, kind):
    triton.script = [f"Quoting [overloaded] you. [{code}]"]
    with pytest.raises(ullage_client.UllageError) as caught:
        client.generate("a")
    assert (type(caught.value), caught.value.code, str(caught.value)) == (
        kind,
        code,
        "Quoting [overloaded] you.",
    )


def test_a_stream_that_ends_unfinished_is_an_error(triton, client):
    triton.script = [step("a")]
    with pytest.raises(ullage_client.UnavailableError):
        list(client.stream("a"))


def test_an_absent_server_is_unavailable_and_named():
    url = f"127.0.0.1:{free_port()}"
    with Client(url) as client, pytest.raises(ullage_client.UnavailableError, match=url):
        client.generate("a")


def test_only_streaming_ullage_models_are_listed(client):
    assert [model.name for model in client.models()] == ["llama", "llm", "qwen"]


def test_closing_a_stream_cancels_its_request(triton, client):
    triton.script = [step("a"), HANG]
    with closing(client.stream("a")) as replies:
        next(replies)
        triton.hung.get(timeout=30)
    triton.cancelled.get(timeout=30)


def test_cancelling_a_task_cancels_its_request_alone(triton):
    triton.script = lambda inputs: [HANG, step(inputs["text_input"], "stop")]

    async def scenario():
        async with AsyncClient(triton.url) as client:
            kept, dropped = (asyncio.create_task(client.generate(text)) for text in ("kept", "dropped"))
            for _ in range(2):
                await asyncio.to_thread(triton.hung.get, timeout=30)
            dropped.cancel()
            assert (await asyncio.to_thread(triton.cancelled.get, timeout=30))["text_input"] == "dropped"
            triton.release.set()
            assert (await kept).text == "kept"

    asyncio.run(scenario())


@pytest.mark.parametrize("last", [step("a", "stop"), "No. [overloaded]"], ids=["answer", "error"])
def test_a_finishing_call_is_left_to_end_by_itself(triton, client, last):
    async def first_reply():
        async with AsyncClient(triton.url) as async_client:
            return await anext(async_client.stream("a"))

    triton.script = [last, HANG]
    with ThreadPoolExecutor() as pool:
        reads = [pool.submit(next, client.stream("a")), pool.submit(asyncio.run, first_reply())]
        for _ in reads:
            triton.hung.get(timeout=30)
        early = wait(reads, timeout=0.2).done
        triton.release.set()
    assert not early
    assert triton.cancelled.empty()


def test_the_gateway_loads_nothing_heavy():
    script = "import sys, ullage_client.gateway.__main__; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "transformers", "ullage", "aiohttp"} & set(modules.split())
