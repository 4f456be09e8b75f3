"""SmolLM2's real weights in a GGUF file, through the real server."""

import json

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.gguf_files import read_by_transformers, tokenizer_keys, write_gguf
from tests.support.promises import assert_idle_and_sealed
from tests.support.server import SMOLLM, Server

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """In a folder whose name the stub's Python cannot spell."""
    path = tmp_path_factory.mktemp("gguf") / "modèles" / "SmolLM2-135M-é-Q5_0.gguf"
    path.parent.mkdir()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOLLM), AutoTokenizer.from_pretrained(SMOLLM)
    types = {"token_embd|attn_v": "Q8_0", "": "Q5_0"}
    return write_gguf(path, model, types, keys=tokenizer_keys(tokenizer, "smollm"))


@pytest.fixture(scope="module")
def server(path):
    with Server(path, max_model_len=256, memory_limit="3GiB") as server:
        yield server


@pytest.fixture
def chat(server, path):
    with openai.OpenAI(base_url=f"http://{server.openai_url}/v1", api_key="unused", max_retries=0) as api:
        yield lambda **options: api.chat.completions.create(
            model=str(path), messages=QUESTION, temperature=0, max_tokens=48, **options
        )
    assert_idle_and_sealed(server)


def test_a_chat_has_the_logprobs_that_transformers_computes_from_the_file(chat, path):
    reply, tokenizer = chat(logprobs=True), AutoTokenizer.from_pretrained(SMOLLM)
    (choice,) = reply.choices
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop"), choice

    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(choice.message.content)
    with torch.no_grad():
        logits = read_by_transformers(path)(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1)[range(len(answer)), answer].tolist()
    assert reply.usage.prompt_tokens == len(prompt)
    # The CPU rounds the inputs of a quantised product to 8 bits.
    assert [each.logprob for each in choice.logprobs.content][: len(answer)] == pytest.approx(
        expected, abs=0.1
    )


def test_a_grammar_holds(chat):
    properties = {"city": {"enum": ["Paris", "Lyon"]}}
    schema = {"type": "object", "properties": properties, "required": ["city"], "additionalProperties": False}
    reply = chat(response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": schema}})
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}
