"""Thoughts, content and calls in every format, however the text is cut."""

import json
from random import Random
from types import SimpleNamespace

import pytest

from tests.support.native_replies import FAMILIES, QUOTE
from tests.support.streams import chunkings, lines_run
from ullage_client.gateway.replies.reply_parser import Expectations, ReplyParser
from ullage_client.gateway.tools.schema_shapes import tool_schemas
from ullage_protocol.parser_names import ToolCallParser
from ullage_protocol.replies.call_formats import CALL_FORMATS, find_call_format
from ullage_protocol.replies.reply_format import ReplyFormat
from ullage_protocol.replies.thought_formats import THOUGHT_FORMATS, find_thought_format
from ullage_protocol.replies.thought_splitter import ThoughtCounter

STRING = {"type": "string"}
TOOLS = {
    "note": {
        "properties": {
            "text": STRING,
            "code": {"$ref": "#/$defs/code"},
            "count": {"type": "integer"},
            "more": {"type": "object"},
            "maybe": {"anyOf": [STRING, {"type": "null"}]},
            "sure": {"type": "boolean"},
        },
        "$defs": {"code": STRING},
    },
    "note.all": {},
}
ARGUMENTS = {
    "code": "007",
    "count": 7,
    "maybe": None,
    "more": {"a": [True, "x=(y)", {"b": -1.5}]},
    "text": '\n say "é" <b>\\n},\n',
}
CALLS = [("note", ARGUMENTS), ("note.all", {})]
HERMES_CALL = FAMILIES["hermes"].write([("note", {"count": 1})])


def read(chunks, reason="stop", state="undecided", tools=TOOLS, **form):
    parser = ReplyParser(
        ReplyFormat(**{"splits_thoughts": True} | form), state, Expectations(tools=tool_schemas(tools))
    )
    whole, found = "".join(chunks), SimpleNamespace(thought="", content="", calls=[])
    for count, chunk in enumerate(chunks, 1):
        settled_length = parser.settled_length
        new = parser.read(chunk, reason if count == len(chunks) else None)
        assert all(settled_length <= p.offset and whole.startswith(p.text, p.offset) for p in new.content)
        found.thought += new.thought
        found.content += "".join(piece.text for piece in new.content)
        for piece in new.calls:
            found.calls += [[piece.name, ""]] * bool(piece.name)
            found.calls[piece.index][1] += piece.arguments
    assert parser.settled_length == len(whole)
    for _, arguments in found.calls[parser.whole_call_count :]:
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)
    calls = [(name, json.loads(arguments)) for name, arguments in found.calls[: parser.whole_call_count]]
    return found.thought, found.content, calls, new.ending


def parse(text, **options):
    first, *others = (read(chunks, **options) for chunks in chunkings(text, Random(0)))
    assert others == [first] * len(others), text
    return first


def test_every_format_is_tested_and_found_from_its_template_or_by_its_name():
    assert FAMILIES.keys() == CALL_FORMATS.keys()
    assert {name: find_call_format("auto", family.sign) for name, family in FAMILIES.items()} == {
        name: name for name in FAMILIES
    }
    assert all(find_call_format(name, "") in CALL_FORMATS for name in ToolCallParser.__args__)
    assert find_call_format("auto", "{{ messages }}") == "hermes"
    assert find_call_format("qwen3_coder", FAMILIES["hermes"].sign) == "qwen3_xml"
    assert find_call_format("mistral", FAMILIES["mistral_list"].sign) == "mistral_list"


@pytest.mark.parametrize(
    ("parser", "template", "tokens", "found"),
    [
        ("auto", "{{ '<think>' }}", [], "think"),
        ("auto", "", ["</think>"], "think"),
        ("auto", "", ["[THINK]"], "mistral"),
        ("auto", "<|channel>thought", ["</think>"], "gemma4"),
        ("auto", "<|channel|>final<|message|>", [], "harmony"),
        ("auto", "<think></think> <response><|start_of_role|>", [], "granite3.3"),
        ("auto", "<think> <response>", [], "think"),
        ("auto", "Do not think.", ["<s>"], None),
        ("deepseek_r1", "", [], "think"),
        ("granite", "", [], "granite3.2"),
    ],
)
def test_the_format_of_thoughts_is_found(parser, template, tokens, found):
    assert find_thought_format(parser, template, tokens) == found


@pytest.mark.parametrize("name", FAMILIES)
def test_native_calls_are_read_with_their_types_and_a_drafted_one_is_none(name):
    family = FAMILIES[name]
    calls, prose = (
        CALLS[: 1 + (family.between is not None)],
        "" if name == "llama3_json" else "So, a < b [1].",
    )
    draft = family.write([("note", {"count": 1})])
    text = f"<think>\n{draft}\n</think>\n\n{prose}\n{family.write(calls)}\n"
    assert parse(text, calls=name, thoughts="think") == (draft, prose, calls, "tool_calls")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_cut_anywhere_leaks_no_markup_and_gives_only_whole_calls(name):
    family = FAMILIES[name]
    calls = [("note", {"count": 7, "text": "a<b"}), CALLS[1]][: 1 + (family.between is not None)]
    text, counts = family.write(calls), []
    for length in range(1, len(text) + 1):
        _, content, found, ending = read(
            [text[: length // 2], text[length // 2 : length]], "length", calls=name
        )
        assert (content, found, ending) == ("", calls[: len(found)], "length"), text[:length]
        counts.append(len(found))
    assert counts == sorted(counts) and counts[-1] == len(calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_to_an_unknown_tool_is_content(name):
    text = FAMILIES[name].write([("other", {"a": 1})])
    assert parse(text, calls=name) == ("", text, [], "stop")


@pytest.mark.parametrize("name", FAMILIES)
def test_any_text_is_read_the_same_however_it_is_cut(name):
    text, random = FAMILIES[name].write(CALLS), Random(0)
    for _ in range(12):
        starts = [random.choice([0, random.randrange(len(text))]) for _ in range(3)]
        pieces = [text[start : start + random.randint(1, 150)] for start in starts]
        parse(
            "".join(pieces) + text[-random.randint(1, 60) :],
            calls=name,
            reason=random.choice(["stop", "length"]),
        )


def xml(body):
    return f"<tool_call>\n<function=note>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen3_xml", xml("<parameter=text>\na\n<parameter=sure>\nTrue\n"), {"text": "a", "sure": True}),
        ("qwen3_xml", xml("<parameter=more>\n{'a': None}\n</parameter>\n"), {"more": {"a": None}}),
        ("qwen3_xml", xml("<parameter=count>\nmany\n</parameter>\n"), {"count": "many"}),
        (
            "qwen3_xml",
            xml("<parameter=text>null</parameter><parameter=x>1</parameter>"),
            {"text": "null", "x": 1},
        ),
        (
            "qwen3_xml",
            xml("<parameter=text>\n<a></parameter>!\n</parameter>\n"),
            {"text": "<a></parameter>!"},
        ),
        ("qwen3_xml", "<function=note>\n</function>", {}),
        (
            "qwen3_xml",
            xml("<parameter=text>\na <parameter=n> b <parameter=m>\n</parameter>\n"),
            {"text": "a <parameter=n> b <parameter=m>"},
        ),
        ("qwen3_xml", xml("<parameter=count>\n-007\n<parameter=sure>\nTRUE\n"), {"count": -7, "sure": True}),
        ("mistral", '[TOOL_CALLS]note[CALL_ID]a1B2c3D4e[ARGS]{"a": 1}', {"a": 1}),
        ("mistral", '[TOOL_CALLS]note{"a": 1}', {"a": 1}),
        ("mistral", '[TOOL_CALLS] [{"name": "note", "arguments": {"a": 1}, "id": "a1B2c3D4e"}]', {"a": 1}),
        ("granite", '<tool_call>[{"arguments": {"a": 1}, "name": "note"}]', {"a": 1}),
        ("granite", HERMES_CALL, {"count": 1}),
        ("openai", ' to=functions.note<|channel|>commentary json<|message|>{"a": 1}', {"a": 1}),
        ("openai", '<|channel|>analysis to=functions.note code<|message|>{"a": 1}', {"a": 1}),
        ("gemma4", f'<|tool_call>call:note{{{QUOTE}a b{QUOTE}:{QUOTE}{QUOTE},c:"d"}}', {"a b": "", "c": "d"}),
        ("olmo3", "<function_calls>note(a='x', b=(1, None))</function_calls>", {"a": "x", "b": [1, None]}),
    ],
)
def test_other_spellings_that_models_use_are_read(name, text, arguments):
    assert parse(text, calls=name) == ("", "", [("note", arguments)], "tool_calls")


ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("thoughts", "state", "text", "thought", "content"),
    [
        ("think", "undecided", "\n<think>\n a </b \n</think>\n\n  b <think>\n", "a </b", "  b <think>\n"),
        ("think", "undecided", "\n<thin ice", "", "\n<thin ice"),
        ("think", "undecided", "<", "", "<"),
        ("think", "undecided", "a</think>b", "", "a</think>b"),
        ("think", "open", "a<</think>b</think>", "a<", "b</think>"),
        ("think", "open", "never closed </", "never closed </", ""),
        ("think", "open", "\n<think>\na <think></think>b", "a <think>", "b"),
        ("think", "open", "<thin", "<thin", ""),
        ("think", "closed", "<think>a</think>", "", "<think>a</think>"),
        ("mistral", "undecided", "[THINK]a[/THINK]b", "a", "b"),
        ("gemma4", "undecided", "<|channel>thought\na\n<channel|>b", "a", "b"),
        ("granite3.2", "undecided", "Here is my thought process: a\nHere is my response: b", "a", "b"),
        ("granite3.2", "undecided", "Here is my", "", "Here is my"),
        ("granite3.3", "undecided", "<think>a</think><response>b</response>", "a", "b"),
        (
            "harmony",
            "undecided",
            f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}<|channel|>final<|message|>c",
            "a\n\nb",
            "c",
        ),
        ("harmony", "undecided", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("harmony", "undecided", f"{ANALYSIS}a{NEXT}<|channel|>final json<|message|>{{}}", "a", "{}"),
        ("harmony", "undecided", "<|channel|>final <|constrain|>response<|message|>b", "", "b"),
        ("harmony", "undecided", "<|channel|>analysis to=python code<|message|>a", "a", ""),
        ("harmony", "undecided", "<|channel|>commentary to=functions.notes json<|message|>a", "a", ""),
        ("harmony", "undecided", " to=browser.open<|channel|>commentary<|message|>a", "a", ""),
        ("harmony", "undecided", "to=be" + " or not" * 40, "", "to=be" + " or not" * 40),
    ],
)
def test_a_thought_is_told_from_the_answer(thoughts, state, text, thought, content):
    for tools in ({}, TOOLS):
        assert parse(text, thoughts=thoughts, state=state, tools=tools) == (thought, content, [], "stop")


def test_gpt_oss_thinks_announces_and_calls_and_no_cut_shows_a_channel():
    call = FAMILIES["openai"].write([("note", {"count": 1})])
    text = f"{ANALYSIS}Hm.{NEXT}<|channel|>commentary<|message|>Noting.{NEXT}{call}"
    form = {"thoughts": "harmony", "calls": "openai"}
    assert parse(text, **form) == ("Hm.", "Noting.", [("note", {"count": 1})], "tool_calls")
    for end in (place + 2 for place in range(len(text)) if text[place] in "|cs"):
        thought, content, _, _ = read([text[:end]], "length", **form)
        assert "|" not in thought + content and "Noting.".startswith(content), text[:end]


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "kimi_k2"])
def test_calls_that_end_an_unclosed_thought_count_if_the_model_stopped_there(name):
    call = FAMILIES[name].write([("note", {"count": 1})])
    form, thought = {"calls": name, "thoughts": "think", "state": "open"}, f"Like {call} but now."
    assert parse(f"{thought}\n{call}\n", **form) == (thought, "", [("note", {"count": 1})], "tool_calls")
    assert parse(thought, **form) == (thought, "", [], "stop")
    assert parse(call, reason="length", **form) == (call, "", [], "length")


@pytest.mark.parametrize("name", ["kimi_k2", "deepseek_v3", "minimax_m2", "granite"])
def test_a_call_to_an_unknown_tool_hides_none_of_the_others_in_its_list(name):
    known, unknown = ("note", {"count": 1}), ("other", {"a": 1})
    for calls in ([unknown, known], [known, unknown, known]):
        _, content, found, ending = parse(FAMILIES[name].write(calls), calls=name)
        assert (found, ending) == ([known] * calls.count(known), "tool_calls")
        assert "other" in content and "note" not in content


def test_a_forced_call_that_is_cut_before_it_begins_has_no_content():
    form = ReplyFormat(calls="gemma4", thoughts="gemma4", splits_thoughts=True)
    parser = ReplyParser(form, "undecided", Expectations(tools=tool_schemas(TOOLS), must_call=True))
    assert parser.read("\n", "length").content == []


def test_a_thought_that_is_not_split_stays_in_the_content_and_holds_no_call():
    thought = f"<think>\n{HERMES_CALL}\n</think>"
    form = {"thoughts": "think", "splits_thoughts": False}
    assert parse(f"{thought}\n\n{HERMES_CALL}", **form) == (
        "",
        thought,
        [("note", {"count": 1})],
        "tool_calls",
    )
    for tools in ({}, TOOLS):
        assert parse(f"\n{thought}\n\nNo.", tools=tools, **form) == ("", f"\n{thought}\n\nNo.", [], "stop")


@pytest.mark.parametrize(
    ("tokens", "count"),
    [
        (["<think>", "a", "", "b", "</think>", "c"], 3),
        (["<", "think", ">\n", "a", "<", ".</", "think", ">", "c"], 3),
        (["<think>", "<", "</think>"], 1),
        (["a", "<think>", "b"], 0),
    ],
)
def test_only_the_tokens_between_the_tags_are_counted(tokens, count):
    counter = ThoughtCounter(THOUGHT_FORMATS["think"], "undecided")
    for token in tokens:
        counter.push(token)
    assert counter.count == count


@pytest.mark.parametrize("name", ["qwen3_xml", "gemma4", "openai", "olmo3", "kimi_k2"])
def test_the_work_is_linear_in_every_place(name):
    text = "<think>a</think>" + FAMILIES[name].write([("note", {"count": 1, "text": "words"})])
    for end in (0, 8, 16, text.index("note"), text.index("1", text.index("count")), text.index("words")):
        for repeated in (" ", "<", "a\n"):
            short, long = (
                lines_run(lambda c=[text[:end], *[repeated] * n]: read(c, calls=name, thoughts="think"))
                for n in (140, 420)
            )
            assert long <= 3.5 * short, (end, repeated)
