"""Grammars and budgets around a thought. Random weights would never close one, so the masks do it all."""

import asyncio
import json
import os
import re
import signal
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from tests.serving.test_structured_output import SCHEMA, options
from tests.serving.test_text import ids_of, score, sentencepiece_tokenizer
from tests.support.native_replies import FAMILIES, forcing, functions_of
from tests.support.tiny import CHAT_TEMPLATE, byte_tokenizer
from ullage.config.limits import MIB, Limits
from ullage.grammars.matchers import Grammars, Matchers
from ullage.grammars.translation import check_grammar
from ullage.messages.errors import InvalidRequestError
from ullage.messages.requests import Chat, Request, SamplingParams
from ullage.serving.admission.input_processor import InputProcessor
from ullage.serving.output.sample import Sample
from ullage.serving.tokenizer import Tokenizer
from ullage_client.gateway.tools.call_grammar import call_grammar
from ullage_client.gateway.tools.choice import ToolUse
from ullage_protocol.replies.reply_format import ReplyFormat
from ullage_protocol.value_types import StructuredOutput

TEMPLATE = CHAT_TEMPLATE + "{{ ending }}"
ENGINE_SETTINGS = {
    "max_model_len": 160,
    "num_gpu_blocks_override": 10,
    "chat_template": TEMPLATE,
    "reasoning_parser": "qwen3",
}
EOS, YES = 2, StructuredOutput("choice", '["yes", "<b>"]')
HARMONY_TOKENS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"


def chat(ending="", text="go"):
    return Chat(messages=[{"role": "user", "content": text}], chat_template_kwargs={"ending": ending})


class Model:
    """Admission and masks, with no engine."""

    def __init__(self, pretrained, thoughts="think", *, splits=True):
        pretrained.chat_template = TEMPLATE
        self.tokenizer = tokenizer = Tokenizer(pretrained, len(pretrained), (EOS,))
        self._grammars = Grammars(SimpleNamespace(tokenizer_json=tokenizer.json, eos_token_ids=(EOS,)))
        limits = Limits(
            max_model_len=256,
            max_num_seqs=1,
            max_num_batched_tokens=16,
            block_size=16,
            vocab_size=tokenizer.size,
            max_logprobs=0,
            max_queued_requests=0,
            max_queued_bytes=64 * MIB,
        )
        form = ReplyFormat(thoughts=thoughts, splits_thoughts=splits)
        self._processor = InputProcessor(limits, tokenizer, self._grammars, None, form)

    def admit(self, prompt, structure=None, budget=None, **sampling):
        sampling = SamplingParams(structured_outputs=structure, thinking_token_budget=budget, **sampling)
        grammar = structure and check_grammar(structure, lambda: None).grammar
        self.admitted = self._processor.admit(Request(prompt, sampling), grammar)
        return self.admitted

    def ids(self, text):
        return ids_of(self.tokenizer, text)

    def masks(self, ids):
        """The ids allowed before each of `ids` and after the last. A replay must end with the same."""
        matchers = Matchers(self._grammars, self.admitted.grammar, self.admitted.thought.rule)
        for count in range(len(ids) + 1):
            bits = matchers.advance(0, ids[:count][-1:])
            assert bits == matchers.advance(1, ids[:count])
            matchers.drop(1)
            bits = bits or b"\xff" * self.tokenizer.size  # UNCONSTRAINED
            yield np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")[: self.tokenizer.size]

    def can_write(self, text):
        ids = [*self.ids(text), EOS]
        return all(mask[token] for token, mask in zip(ids, self.masks(ids), strict=False))

    def forced_after(self, text):
        ids = self.ids(text)
        length = len(ids)
        while len(allowed := np.flatnonzero([*self.masks(ids)][-1])) == 1:
            ids.append(int(allowed[0]))
        return self.tokenizer.decode(ids[length:])


def with_tokens(tokens, *, special):
    pretrained = byte_tokenizer()
    pretrained.add_tokens(tokens, special_tokens=special)
    return pretrained


@pytest.fixture(scope="module", params=["spelt", "added", "special"])
def model(request):
    tags = [] if request.param == "spelt" else ["<think>", "</think>"]
    return Model(with_tokens(tags, special=request.param == "special"))


def test_a_grammar_applies_after_a_thought_that_the_model_may_open(model):
    model.admit(chat(), YES)
    for text in ("yes", "<b>", "<think>no <b> </thin\n</think>\n\nyes", "\n<think></think><b>"):
        assert model.can_write(text), text
    for text in ("no", "\nyes", "<think>yes", "<think>a</think>", "<think>a</think>no", "yes<think></think>"):
        assert not model.can_write(text), text


def test_a_grammar_applies_after_a_thought_that_the_template_opened_or_closed(model):
    model.admit(chat("<think>\n"), YES)
    assert model.can_write("Hm.\n</think>\nyes") and not model.can_write("yes")
    model.admit(chat("<think>\n\n</think>\n\n"), YES)
    assert model.can_write("yes") and not model.can_write("<think></think>yes")


def test_a_budget_closes_a_thought_once_and_then_leaves_the_model_free(model):
    model.admit(chat(), budget=3)
    assert [model.forced_after(text) for text in ("<think>ab", "<think>abc", "abcdef")] == [
        "",
        "</think>",
        "",
    ]
    assert model.forced_after("<think>a</") == "think>"
    assert model.can_write("<think>abc</think><tool_call> a <think>")
    assert not model.can_write("<think>abc</think>\n<think></think>")
    model.admit(chat("<think>"), budget=0)
    assert model.forced_after("") == "</think>"


def test_only_the_end_of_the_prompt_or_the_message_that_is_continued_says_where_the_thought_is(model):
    def continued(text):
        return Chat(
            messages=[*chat().messages, {"role": "assistant", "content": text}], continue_final_message=True
        )

    assert model.admit(chat(text="<think>")).thought.state == "undecided"
    assert model.admit("Say <think>\n").thought.state == "open"
    assert model.admit(tuple(model.ids("<think>"))).thought.state == "open"
    assert model.admit("Say", YES).thought.rule is None
    assert model.admit(continued("So")).thought.state == "closed"
    assert model.admit(continued("<think>a</think>So")).thought.state == "closed"
    assert model.admit(continued("<think>So")).thought.state == "open"


def test_a_stop_string_is_judged_by_the_json_after_the_thought(model):
    def ending(text):
        sample = Sample(model.admitted, model.tokenizer)
        sample.extend(list(map(score, model.ids(text))), None)
        return sample.finish_reason, sample.take_update().reasoning_token_count

    model.admit(chat("<think>"), StructuredOutput("json", "{}"), stop=("!",))
    assert [ending(text) for text in ("a</think>\n1!", "1!", 'ab</think>"!')] == [
        ("stop", 1),
        ("length", 2),
        ("length", 2),
    ]


def test_a_thought_that_is_cut_inside_a_character_counts_no_token_of_its_tag(model):
    sample = Sample(model.admit(chat("<think>")), model.tokenizer)
    sample.extend(list(map(score, model.ids("鑫")[:2] + model.ids("</think>a"))), None)
    assert sample.take_update().reasoning_token_count == 2


@pytest.mark.slow
def test_tags_of_several_tokens_that_merge_with_their_neighbours_are_found(smollm_tokenizer):
    from transformers import AutoTokenizer

    model = Model(AutoTokenizer.from_pretrained(smollm_tokenizer.pretrained.name_or_path))
    model.admit(chat("<think>"), StructuredOutput("json", '{"type": "string"}'))
    assert " </" in map(model.tokenizer.token_text, model.ids("So. </think>"))
    assert model.can_write('So. </think>\n\n"a"')
    assert model.forced_after("So.</think") == ">"  # and not `>"`, which the grammar would never see


def test_sentencepiece_is_given_no_space_before_a_forced_tag():
    model = Model(sentencepiece_tokenizer().pretrained)
    closing = model.admit(chat("<think>"), budget=0).thought.rule.closing
    assert "".join(map(model.tokenizer.token_text, closing)) == "</think>"


def test_a_strict_tool_does_not_give_a_sentencepiece_reply_a_leading_space():
    model = Model(sentencepiece_tokenizer().pretrained, None)
    grammar = call_grammar(ReplyFormat(), ToolUse(callable=functions_of({"f": None}, strict=True)))
    sample = Sample(model.admit(chat(), StructuredOutput("grammar", grammar)), model.tokenizer)
    sample.extend(list(map(score, model.ids("ok ok"))), None)
    assert sample.take_update().text == "ok ok"


def test_gpt_oss_answers_on_its_final_channel_and_calls_on_its_commentary():
    model = Model(with_tokens(HARMONY_TOKENS, special=True), "harmony")
    final, call = "<|channel|>final<|message|>", FAMILIES["openai"].write([("f", {})])
    model.admit(chat(), YES, budget=2)
    assert model.can_write(f"{final}yes") and not model.can_write("yes")
    assert model.forced_after(f"{ANALYSIS}ab") == NEXT + final

    tokens = dict(zip(HARMONY_TOKENS, model.ids("".join(HARMONY_TOKENS)), strict=True))
    model.admit(
        chat(),
        StructuredOutput("grammar", forcing(functions_of({"f": None}), "openai", special_tokens=tokens)),
    )
    assert model.can_write(call) and model.can_write(f"{ANALYSIS}Hm.{NEXT}{call}")
    assert not model.can_write(f"{ANALYSIS}Hm.{NEXT}{final}No.")

    model.admit(chat(), budget=0)
    assert model.can_write(f"{ANALYSIS}{NEXT}{call}")
    assert not model.can_write(f"{ANALYSIS}{NEXT}{ANALYSIS}{NEXT}{call}")


def test_a_model_whose_thoughts_are_not_split_still_gives_text_that_conforms_as_a_whole():
    model = Model(byte_tokenizer(), splits=False)
    admitted = model.admit(chat("<think>\n"), YES)
    assert admitted.prompt_text.endswith("<think>\n</think>\n\n")
    assert model.tokenizer.decode(admitted.prompt) == admitted.prompt_text
    assert model.can_write("yes")
    model.admit(chat(), YES)
    assert not model.can_write("<think></think>yes")
    assert model.admit(chat("<think>\n")).prompt_text.endswith("<think>\n")

    strict = functions_of({"f": None}, strict=True)
    model.admit(
        chat("<think>"), StructuredOutput("grammar", call_grammar(ReplyFormat(), ToolUse(callable=strict)))
    )
    assert model.can_write("<tool_call>?</think>No.") and not model.can_write("</think><tool_call>?")


def test_a_variable_that_breaks_the_template_by_its_type_is_named():
    model = Model(byte_tokenizer())
    model.tokenizer.pretrained.chat_template = TEMPLATE + "{{ 'Effort: ' + reasoning_effort }}"
    with pytest.raises(InvalidRequestError, match="or the value of reasoning_effort: can only"):
        model.admit(Chat(messages=chat().messages, chat_template_kwargs={"reasoning_effort": 3}))


def test_a_budget_does_nothing_for_a_model_with_no_known_thoughts():
    model = Model(byte_tokenizer(), None)
    assert model.admit(chat(), budget=0).thought == model.admit(chat()).thought


@pytest.mark.slow
def test_a_thought_and_its_json_survive_preemption_and_a_killed_engine(served):
    requests = [options("json", SCHEMA, seed=seed, thinking_token_budget=7 * seed) for seed in range(5)]
    expected = [served.answer(chat("<think>"), **request) for request in requests]
    for request, sample in zip(requests, expected, strict=True):
        jsonschema.validate(json.loads(sample.text.partition("</think>")[2]), SCHEMA)
        assert sample.reasoning_token_count == request["thinking_token_budget"]
    before, pid = served.engine.statistics(), served.engine_pid()

    async def disturbed():
        streams = [served.stream(chat("<think>"), **request) for request in requests]
        first = await anext(streams[1])
        os.kill(pid, signal.SIGKILL)
        ids = [update.samples[0].token_ids for update in await asyncio.gather(*(s.result() for s in streams))]
        ids[1] = first.samples[0].token_ids + ids[1]
        return ids

    assert served.run(disturbed()) == [sample.token_ids for sample in expected]
    after = served.engine.statistics()
    assert after.preemptions > before.preemptions and after.replays > before.replays


@pytest.mark.slow
def test_a_budget_changes_no_token_before_it_is_spent(served):
    sampling = {"temperature": 1.0, "seed": 3, "max_tokens": 30, "ignore_eos": True}
    free = served.answer("<think>", **sampling)
    cut = served.answer("<think>", thinking_token_budget=12, **sampling)
    assert cut.token_ids[:12] == free.token_ids[:12]
    assert re.search("</think>.", cut.text, re.DOTALL) and "</think>" not in free.text
