"""From a request's prompt to its token ids, with a tokenizer that adds a BOS."""

from types import SimpleNamespace

import pytest
from tokenizers.processors import TemplateProcessing

from tests.support.tiny import TINY_VOCAB_SIZE, byte_tokenizer
from ullage.messages.requests import Chat, Request, SamplingParams
from ullage.serving.admission.input_processor import InputProcessor
from ullage.serving.tokenizer import Tokenizer

LIMITS = SimpleNamespace(max_model_len=64, max_queued_bytes=2**27, vocab_size=TINY_VOCAB_SIZE, encoder=None)
HELLO = [{"role": "user", "content": "Hi"}]


def with_bos():
    pretrained = byte_tokenizer()
    pretrained.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return pretrained


def admit(pretrained, prompt, **sampling):
    processor = InputProcessor(LIMITS, Tokenizer(pretrained, TINY_VOCAB_SIZE, (2,)), None)
    return processor.admit(Request(prompt, SamplingParams(**sampling)))


@pytest.mark.parametrize(
    ("given", "to_text", "to_chat"), [(None, True, False), (True, True, True), (False, False, False)]
)
def test_special_tokens_are_added_to_text_and_not_to_chat_unless_the_request_says(given, to_text, to_chat):
    oracle = with_bos()
    rendered = oracle.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert oracle.encode("Hi") == [1, *oracle.encode("Hi", add_special_tokens=False)]
    for prompt, expected in (
        ("Hi", oracle.encode("Hi", add_special_tokens=to_text)),
        (Chat(messages=HELLO), oracle.encode(rendered, add_special_tokens=to_chat)),
        ((5, 6), [5, 6]),
    ):
        assert admit(with_bos(), prompt, add_special_tokens=given).prompt == expected


def test_a_template_sees_no_null_field_and_no_null_arguments():
    pretrained = byte_tokenizer()
    pretrained.chat_template = (
        "{% for m in messages %}{{ m.content }}{{ m.name }}"
        "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{% endfor %}"
    )
    messages = [
        {"role": "assistant", "content": ["a"], "name": None, "tool_calls": None},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"name": "f", "arguments": None}}],
        },
    ]
    assert admit(pretrained, Chat(messages=messages)).prompt_text == "a{}"
