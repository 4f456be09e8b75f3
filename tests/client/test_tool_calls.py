import json
import random

import llguidance
import llguidance.hf
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ullage_client.gateway.bodies import Function
from ullage_client.gateway.tool_calls import CallParser
from ullage_client.gateway.tool_formats import HERMES, LLAMA_3, PROMPTED, call_grammar, format_of

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "properties": {"city": {"$ref": "#/$defs/name"}},
    "required": ["city"],
    "$defs": {"name": {"type": "string"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
AWKWARD = json.dumps({"city": '}"</tool_call>\\', "days": [{"n": 1}]})


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def bare(name, arguments):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


def parse(tool_format, chunks):
    parser, content, calls = CallParser(tool_format, {"weather", "time"}), "", []
    for position, chunk in enumerate(chunks, 1):
        text, pieces = parser.feed(chunk, last=position == len(chunks))
        content += text
        for piece in pieces:
            if piece.name:
                calls.append((piece.name, ""))
            calls[piece.index] = (calls[piece.index][0], calls[piece.index][1] + piece.arguments)
    return content, calls


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "calls"),
    [
        (HERMES, tagged("weather", AWKWARD), "", [("weather", AWKWARD)]),
        (
            HERMES,
            f"So <b>.\n{tagged('time', '{}')}\n{tagged('time', '{}')}\n",
            "So <b>.",
            [("time", "{}")] * 2,
        ),
        (HERMES, f"<{tagged('time', '{}')} Done.", "< Done.", [("time", "{}")]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "time"}', "", [("time", '{"a":1}')]),
        (HERMES, '<tool_call>{"name": "time"}</tool_call>', "", [("time", "{}")]),
        (HERMES, '<tool_call>{"name": "weather", "arguments": {"ci', "", [("weather", '{"ci')]),
        (LLAMA_3, " " + bare("weather", AWKWARD), "", [("weather", AWKWARD)]),
        (LLAMA_3, f"{bare('time', '{}')}; {bare('time', '{}')}", "", [("time", "{}")] * 2),
    ],
)
def test_calls_are_found_however_the_text_is_cut(tool_format, text, content, calls):
    for chunks in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(tool_format, chunks) == (content, calls)


@pytest.mark.parametrize("tool_format", [HERMES, LLAMA_3])
def test_text_without_a_call_comes_through_whole(tool_format):
    fragments = [
        "<tool_call>",
        "</tool_call>",
        "<tool",
        *'{}[]"\\ \n;<a',
        tagged("other", "{}"),
        bare("other", "{}"),
    ]
    generator = random.Random(0)
    for _ in range(1000):
        chunks = generator.choices(fragments, k=generator.randint(1, 10))
        assert parse(tool_format, chunks) == ("".join(chunks), [])
    deep = "<tool_call>" * bool(tool_format.opening) + '{"arguments":' * 5000 + "1" + "}" * 5000
    assert parse(tool_format, [deep]) == (deep, [])


def test_llama_json_after_prose_is_prose():
    text = "Like so: " + bare("time", "{}")
    assert parse(LLAMA_3, [text]) == (text, [])


@pytest.mark.parametrize(
    "template", [None, "{{ tools }} [TOOL_CALLS]", "{{ tools }} <tool_call><function=f>"]
)
def test_a_template_with_another_format_gets_tools_by_prompt(template):
    assert format_of(template) is PROMPTED


@pytest.fixture(scope="module")
def accepts():
    """Whether llguidance's masks let a model that wants to write a text do so, and then stop."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    plain = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    plain.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(plain.to_str()), eos_token="<|end|>"
    )
    tokenizer = llguidance.hf.from_tokenizer(wrapped)

    def accepts(grammar, text):
        matcher = llguidance.LLMatcher(
            tokenizer, llguidance.LLMatcher.grammar_from_lark(grammar), log_level=0
        )
        assert not matcher.is_error(), matcher.get_error()
        for token in [*plain.encode(text).ids, wrapped.eos_token_id]:
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return True

    return accepts


@pytest.mark.parametrize(("tool_format", "write"), [(HERMES, tagged), (LLAMA_3, bare)])
def test_the_grammar_admits_exactly_valid_calls(accepts, tool_format, write):
    functions = [Function("weather", parameters=CITY), Function("time")]
    grammar = call_grammar(tool_format, functions, several=False)
    assert accepts(grammar, write("weather", '{"city": "Oslo"}'))
    assert accepts(grammar, write("time", "{}"))
    twice = write("time", "{}") + "\n" + write("time", "{}")
    for text in (
        "",
        "No.",
        "{}",
        write("weather", "{}"),
        write("time", '{"a": 1}'),
        write("other", "{}"),
        twice,
    ):
        assert not accepts(grammar, text)
    assert accepts(call_grammar(tool_format, functions, several=True), twice) == (tool_format is HERMES)

    either = call_grammar(tool_format, functions, several=False, or_json=CITY | {"type": "object"})
    assert accepts(either, '{"city": "Oslo"}')
    assert accepts(either, write("time", "{}"))
    assert not accepts(either, "{}")


def test_a_grammar_drops_what_constrains_nothing_but_no_field_that_is_named_like_it(accepts):
    prose = {"description": "wordy", "title": "wordy"}
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": prose}
    fields = {"title": {"anyOf": [{"const": {"description": "kept"}} | prose]}, "description": record | prose}
    schema = {"properties": fields, "required": [*fields]} | prose
    grammar = call_grammar(HERMES, [Function("file", parameters=schema)], several=False)
    assert "wordy" not in grammar
    assert accepts(grammar, tagged("file", '{"title": {"description": "kept"}, "description": {"a": 1}}'))
    assert not accepts(grammar, tagged("file", '{"title": {}, "description": {}}'))
    assert not accepts(grammar, tagged("file", '{"title": {"description": "kept"}, "description": 1}'))


@pytest.mark.parametrize(("model", "write"), [("qwen", tagged), ("llm", tagged), ("llama", bare)])
def test_the_official_client_assembles_the_same_call_streamed_or_not(triton, api, model, write):
    triton.say(*write("weather", AWKWARD))
    request = {"model": model, "messages": HELLO, "tools": TOOLS}
    with api.chat.completions.stream(**request) as stream:
        assert sum(event.type == "tool_calls.function.arguments.delta" for event in stream) > 10
        streamed = stream.get_final_completion()
    for reply in (streamed, api.chat.completions.create(**request)):
        (call,) = reply.choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments, call.id[:5]) == ("weather", AWKWARD, "call_")
        assert (reply.choices[0].finish_reason, reply.choices[0].message.content or None) == (
            "tool_calls",
            None,
        )
    assert "structured_outputs" not in triton.requests[0]["sampling_parameters"]


def test_a_call_cut_short_says_length_and_a_second_is_dropped_on_request(triton, api):
    triton.say(tagged("time", "{}"), tagged("weather", AWKWARD)[:60], reason="length")
    for parallel, count in ((True, 2), (False, 1)):
        reply = api.chat.completions.create(
            model="qwen", messages=HELLO, tools=TOOLS, parallel_tool_calls=parallel
        )
        assert (reply.choices[0].finish_reason, len(reply.choices[0].message.tool_calls)) == ("length", count)


def test_tool_history_reaches_a_template_in_the_form_that_it_reads(triton, api):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    results = [{"role": "tool", "tool_call_id": "c", "content": text} for text in ("Cold", "Wet")]
    for model in ("qwen", "llm"):
        messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, *results]
        api.chat.completions.create(model=model, messages=messages, tools=TOOLS)
    native, prompted = (request["messages"] for request in triton.requests)
    assert native["tools"] == TOOLS
    assert native["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"city": "Oslo"}
    system, _, assistant, result = prompted["messages"]
    assert "tools" not in prompted
    assert json.dumps(TOOLS[0]["function"]) in system["content"]
    assert assistant == {"role": "assistant", "content": tagged("weather", '{"city": "Oslo"}')}
    assert (result["role"], result["content"].count("<tool_response>")) == ("user", 2)
