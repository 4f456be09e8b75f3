"""One streamed completion in each protocol, as its pieces of text. A stream that ends early raises."""

import json

import httpx

from tests.deployment.containers import API_KEY
from tests.support.wire import Stream

PROMPT = "The capital of France is"


def _sampling(token_count):
    return {"max_tokens": token_count, "temperature": 0, "ignore_eos": True}


def _events(url, body, headers=None):
    with httpx.stream("POST", url, json=body, headers=headers, timeout=120, trust_env=False) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: ") and line != "data: [DONE]":
                event = json.loads(line.removeprefix("data: "))
                assert "error" not in event, event
                yield event


def openai_stream(server, token_count):
    body = {"model": "llm", "prompt": PROMPT, "stream": True, **_sampling(token_count)}
    headers = {"Authorization": f"Bearer {API_KEY}"}
    for event in _events(f"http://{server.openai_url}/v1/completions", body, headers):
        yield event["choices"][0]["text"]
    assert event["choices"][0]["finish_reason"] == "length"


def http_stream(server, token_count):
    body = {"text_input": PROMPT, "stream": True, "return_finish_reason": True, **_sampling(token_count)}
    for event in _events(f"http://{server.http_url}/v2/models/llm/generate_stream", body):
        yield event["text_output"]
    assert event["finish_reason"] == "length"


def grpc_stream(server, token_count):
    inputs = {"text_input": PROMPT, "stream": True, "return_finish_reason": True}
    with Stream(server, **inputs, sampling_parameters=json.dumps(_sampling(token_count))) as stream:
        for response in stream:
            yield response["text_output"][0]
    assert response["finish_reason"] == ["length"]


PROTOCOLS = (openai_stream, http_stream, grpc_stream)
