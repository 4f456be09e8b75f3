"""SmolLM2's real weights in a GGUF file, through the real server."""

import json
from contextlib import contextmanager
from functools import partial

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


@contextmanager
def chatting(path, **settings):
    with Server(path, max_model_len=256, memory_limit="3GiB", **settings) as server:
        with openai.OpenAI(base_url=f"http://{server.openai_url}/v1", api_key="unused", max_retries=0) as api:
            yield partial(
                api.chat.completions.create, model=str(path), messages=QUESTION, temperature=0, max_tokens=48
            )
        assert_idle_and_sealed(server)


def test_by_default_it_answers_a_chat_and_keeps_to_a_grammar(path):
    properties = {"city": {"enum": ["Paris", "Lyon"]}}
    schema = {"type": "object", "properties": properties, "required": ["city"], "additionalProperties": False}
    with chatting(path) as chat:
        (choice,) = chat().choices
        held = chat(
            response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
        )

    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop"), choice
    assert json.loads(held.choices[0].message.content) == {"city": "Paris"}


def test_in_float32_a_chat_has_the_logprobs_that_transformers_computes_from_the_file(path):
    """In any other dtype the CPU rounds the inputs of a quantised product to 8 bits."""
    with chatting(path, dtype="float32") as chat:
        reply = chat(logprobs=True)

    (choice,), tokenizer = reply.choices, AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(choice.message.content)
    with torch.no_grad():
        logits = read_by_transformers(path)(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1)[range(len(answer)), answer].tolist()
    logprobs = [each.logprob for each in choice.logprobs.content]
    assert (reply.usage.prompt_tokens, len(answer) > 3) == (len(prompt), True)
    assert logprobs[: len(answer)] == pytest.approx(expected, abs=1e-3)
