"""Clients that go away, a full queue, and SIGTERM, on a server with two slots and a queue of four."""

import contextlib
import json
import random
import signal
import time
import urllib.request

import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import InferenceServerException

from tests.support.server import Server, is_alive, wait_until
from tests.support.wire import Stream, generate, open_post, stream_error, tensors, text_of, unary_error

SLOT_COUNT, QUEUE_LENGTH = 2, 4
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}  # minutes of work
SHORT = {"text_input": "Once upon a time", "temperature": 0, "max_tokens": 4}
LONG_PROMPT_TOKENS = 7000


@pytest.fixture(scope="module")
def narrow_server():
    settings = {"max_num_seqs": SLOT_COUNT, "max_queued_requests": QUEUE_LENGTH, "max_num_batched_tokens": 64}
    with Server(drain_seconds=6, **settings) as server:
        server.known_answer = generate(server, **SHORT)
        yield server


@pytest.fixture
def server(narrow_server):
    yield narrow_server
    wait_for_load(narrow_server, running=0, waiting=0)
    assert generate(narrow_server, **SHORT) == narrow_server.known_answer
    wait_until(lambda: narrow_server.metric("ullage_kv_used_blocks") == 0)
    assert narrow_server.metric("ullage_engine_restarts_total") == 0


def wait_for_load(server, *, running, waiting):
    gauges = ("ullage_running_requests", "ullage_waiting_requests")
    wait_until(lambda: tuple(map(server.metric, gauges)) == (running, waiting))


def long_prompt(seed):
    """Different for each seed, so that the prefix cache cannot shorten the prefill."""
    return random.Random(seed).choices(range(1000, 40_000), k=LONG_PROMPT_TOKENS)


def grpc_stream(server, **prompt):
    return Stream(server, stream=True, parameters=ENDLESS, **prompt)


def grpc_unstreamed(server, **prompt):
    return Stream(server, parameters=ENDLESS, **prompt)


@contextlib.contextmanager
def grpc_unary(server, **prompt):
    with grpcclient.InferenceServerClient(server.grpc_url) as client:
        call = client.async_infer(
            "llm_unary", tensors(grpcclient, prompt), lambda **_: None, parameters=ENDLESS
        )
        yield
        call.cancel()


def http_stream(server, **prompt):
    return contextlib.closing(
        open_post(server, "models/llm/generate_stream", {"stream": True, **prompt, **ENDLESS})
    )


GRPC_CLIENTS = [grpc_stream, grpc_unstreamed, grpc_unary]


@pytest.mark.parametrize("client", [*GRPC_CLIENTS, http_stream])
def test_a_client_that_leaves_in_decode_frees_its_slot_and_blocks(server, client):
    generated = server.metric("ullage_generated_tokens_total")
    finished = server.metric("vllm:request_params_n_count")
    with client(server, text_input="Count:"):
        wait_until(lambda: server.metric("ullage_generated_tokens_total") > generated + 4)
    wait_for_load(server, running=0, waiting=0)
    assert server.metric("vllm:request_params_n_count") == finished


@pytest.mark.parametrize("client", GRPC_CLIENTS)
def test_a_client_that_leaves_in_prefill_gets_no_token_computed(server, client):
    generated = server.metric("ullage_generated_tokens_total")
    with client(server, input_ids=long_prompt(client.__name__)):
        wait_until(lambda: server.metric("ullage_kv_used_blocks") > 4)
    wait_for_load(server, running=0, waiting=0)
    assert server.metric("ullage_generated_tokens_total") == generated


@pytest.mark.parametrize("client", GRPC_CLIENTS)
def test_a_client_that_leaves_the_queue_gives_its_place_back(server, client):
    with grpc_stream(server, text_input="One"), grpc_stream(server, text_input="Two"):
        wait_for_load(server, running=2, waiting=0)
        with client(server, text_input="Three"):
            wait_for_load(server, running=2, waiting=1)
        wait_for_load(server, running=2, waiting=0)


def test_an_http_client_that_leaves_before_its_first_token_is_dropped_once_it_runs(server):
    """Triton 2.51 does not look at an HTTP connection until it has something to write to it."""
    with grpc_stream(server, text_input="One"), grpc_stream(server, text_input="Two"):
        wait_for_load(server, running=2, waiting=0)
        with http_stream(server, text_input="Three"), http_stream(server, input_ids=long_prompt(0)[:300]):
            wait_for_load(server, running=2, waiting=2)
    wait_for_load(server, running=0, waiting=0)


def test_cancelling_at_every_moment_leaves_triton_standing(server):
    """Triton 2.51 has crashed on cancellations that race with responses and with the end of a request."""
    randomness = random.Random(0)
    for _ in range(60):
        with Stream(
            server, text_input="Hi", stream=True, parameters={"max_tokens": randomness.randint(1, 3)}
        ):
            time.sleep(randomness.uniform(0, 0.06))


def test_with_a_full_queue_and_a_long_prefill_health_is_green_and_the_excess_is_refused(server):
    with contextlib.ExitStack() as clients:
        for seed in range(SLOT_COUNT + QUEUE_LENGTH):
            clients.enter_context(grpc_stream(server, input_ids=long_prompt(seed)))
        gauges = ("ullage_running_requests", "ullage_waiting_requests")
        wait_until(lambda: sum(map(server.metric, gauges)) == SLOT_COUNT + QUEUE_LENGTH)
        for flag in ("--ready", "--live"):
            assert server.health(flag, "--timeout-seconds=1").returncode == 0
        assert json.loads(generate(server, describe=True)[1]["description"])["ready"]
        assert stream_error(server, text_input="One more").endswith(" [overloaded]")
        status, message = unary_error(server, text_input="One more")
        assert (status, message.endswith(" [overloaded]")) == (503, True)


def test_a_request_past_its_timeout_is_unavailable(server):
    status, message = unary_error(
        server, text_input="Count:", sampling_parameters=ENDLESS | {"timeout_seconds": 0.3}
    )
    assert (status, message.endswith(" [timeout]")) == (503, True)


# This ends the module's server, so it stays last.
@pytest.mark.slow
def test_sigterm_lets_streams_finish_or_gives_them_a_final_error(narrow_server):
    server, processes = narrow_server, narrow_server.descendants()
    body = json.dumps({"prompt": "Count:", "stream": True, **ENDLESS}).encode()
    with contextlib.ExitStack() as clients:
        endless_events = clients.enter_context(
            urllib.request.urlopen(f"http://{server.openai_url}/v1/completions", body, timeout=60)
        )
        wait_for_load(server, running=1, waiting=0)
        with server.engine_paused():
            sampling = {"temperature": 0, "max_tokens": SHORT["max_tokens"]}
            brief = clients.enter_context(Stream(server, text_input=SHORT["text_input"], parameters=sampling))
            wait_for_load(server, running=1, waiting=1)
            endless = clients.enter_context(grpc_stream(server, text_input="Count:"))
            wait_for_load(server, running=1, waiting=2)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not json.loads(generate(server, describe=True)[1]["description"])["ready"])
        assert stream_error(server, text_input="Too late").endswith(" [unavailable]")
        assert text_of(brief) == server.known_answer[1]["text_output"]
        with pytest.raises(InferenceServerException, match=r"shut down.*\[unavailable\]$"):
            list(endless)
        assert b'"error"' in endless_events.read()
    assert server.process.wait(timeout=30) == 0
    assert not any(map(is_alive, processes))
