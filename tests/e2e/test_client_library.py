"""The client library, `ullage chat` and `ullage bench` against the real server."""

import json
import subprocess

import pytest

from tests.support.server import SMOLLM, ULLAGE
from ullage_client import Client, ContextLengthError, ModelNotFoundError


@pytest.fixture
def client(smollm_server):
    with Client(smollm_server.grpc_url) as client:
        yield client


def test_text_and_its_token_ids_give_the_same_answer(client):
    whole = client.generate("The capital of France is", temperature=0, max_tokens=4, return_prompt=True)
    replies = list(client.stream(whole.prompt.token_ids, temperature=0, max_tokens=4))
    assert whole.text.startswith(" Paris")
    assert "".join(reply.text for reply in replies) == whole.text
    assert sum(reply.samples[0].token_count for reply in replies) == 4


def test_the_model_describes_itself(client):
    (model,) = client.models()
    assert (model.name, model.served_model_name, model.ready) == ("llm", SMOLLM, True)
    with pytest.raises(ContextLengthError, match=str(model.max_model_len)):
        client.generate([5] * model.max_model_len)


def test_an_unknown_model_is_a_typed_error(client):
    with pytest.raises(ModelNotFoundError):
        client.generate("a", model="absent")


def test_chat_answers_in_the_terminal(smollm_server):
    command = [*ULLAGE, "chat", "--url", smollm_server.grpc_url, "--temperature", "0"]
    result = subprocess.run(command, input="What is the capital of France?\n", capture_output=True, text=True)
    assert (result.returncode, "Paris" in result.stdout) == (0, True), result.stderr


@pytest.mark.parametrize("route", ["openai", "triton"])
def test_bench_sends_exactly_the_lengths_asked_for(smollm_server, tmp_path, route):
    url = f"http://{smollm_server.openai_url}" if route == "openai" else smollm_server.grpc_url
    flags = ["--requests", "4", "--input-tokens", "50", "--output-tokens", "3", "--rate", "100"]
    subprocess.run([*ULLAGE, "bench", url, *flags, "--json", tmp_path / "out.json"], check=True)
    record = json.loads((tmp_path / "out.json").read_text())
    assert (record["completed"], record["input_tokens"], record["output_tokens"]) == (4, 200, 12)
