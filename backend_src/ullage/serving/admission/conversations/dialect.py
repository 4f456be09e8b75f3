"""The forms that a chat template reads, found once by rendering small conversations with it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ullage_protocol.replies.call_formats import CALL_FORMATS, CallFormat, JsonCall, find_call_format

Message = dict[str, Any]
THOUGHT = "reasoning_content"
THOUGHT_AS_PART = "content"  # as Mistral's reasoning models have it
PLAIN_CALLS = CALL_FORMATS[find_call_format("auto", "")]  # what is parsed if a template has no format

_THOUGHT_PLACES = (THOUGHT, "reasoning", "thought", "tool_plan", THOUGHT_AS_PART)
_TOOLS_VARIABLES = ("tools", "xml_tools", "available_tools")

_MARK = "qzqz"
_NAME, _ARGUMENTS, _ID = "function_name", {"parameter_name": "its value"}, "aaaaaaaaa"
_ASKED = {"role": "user", "content": "Why?"}
_ANSWERED = {"role": "assistant", "content": "So."}
_TOOL = {
    "type": "function",
    "function": {
        "name": "offered_function",
        "description": "Does it.",
        "parameters": {
            "type": "object",
            "properties": {"offered_parameter": {"type": "string", "description": "Says how."}},
            "required": ["offered_parameter"],
        },
    },
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Message] | None = None
    is_continued: bool = False  # the reply goes on from its last message
    variables: dict[str, Any] = field(default_factory=dict)  # the template's others

    @property
    def turn_count(self) -> int:
        return sum(1 + len(message.get("tool_calls", ())) for message in self.messages)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    source: str
    writes_messages: bool = True  # false if not even one message from the user is found in its output
    needs_parts: bool = False
    thought_place: str = THOUGHT  # transformers copies this key to `thinking`
    tools_variable: str | None = "tools"  # None if the template lists no tools

    writes_calls: bool = False
    takes_object_arguments: bool = True
    takes_text_arguments: bool = False
    needs_null_beside_calls: bool = False
    writes_text_beside_calls: bool = True
    writes_text_after_results: bool = False  # that which was beside their calls
    opens_turn_for_calls: bool = True  # false if those after an assistant's text are left outside any turn
    writes_several_calls: bool = True
    writes_ids: bool = False
    writes_result_images: bool = False
    names_calls_by_id: bool = False
    call_example: str | None = None  # a call as the template writes it, if it lists no tools
    parsed_calls: CallFormat = PLAIN_CALLS  # how its model's replies are read

    @property
    def spelt_calls(self) -> CallFormat:
        """For calls that are given to the template as text."""
        return self.parsed_calls if isinstance(self.parsed_calls.arguments, JsonCall) else PLAIN_CALLS

    @property
    def can_spell_out_tools(self) -> bool:
        """A model is never asked for calls that would not be read."""
        return bool(self.call_example) or self.spelt_calls is self.parsed_calls

    def names_role(self, role: str) -> bool:
        """`function` is also a key, and a type, in most templates that know tools."""
        tested = ("role == ", "role'] == ", 'role"] == ') if role == "function" else ("",)
        return any(f"{test}{quote}{role}{quote}" in self.source for test in tested for quote in "'\"")


# The prompt for a conversation, without the opening of a reply. It is empty if the template refuses.
Probe = Callable[[Dialect, Conversation], str]


def find_dialect(source: str, probe: Probe) -> Dialect:
    def first(conversation: Conversation, wanted: str, options: list[Dialect]) -> Dialect | None:
        """A template that is given parts in the place of a string may write them as a Python list."""
        prompts = ((option, probe(option, conversation)) for option in options)
        return next(
            (option for option, text in prompts if wanted in text and f"'{wanted}'" not in text), None
        )

    plain = Dialect(source=source, parsed_calls=CALL_FORMATS[find_call_format("auto", source)])
    forms = [plain, replace(plain, needs_parts=True)]
    asking = (Conversation([_ASKED], tools) for tools in (None, [_TOOL]))  # a `tool_use` template needs tools
    dialect = next(filter(None, (first(each, _ASKED["content"], forms) for each in asking)), None)
    if dialect is None:
        return replace(plain, writes_messages=False)

    variables = [replace(dialect, tools_variable=name) for name in _TOOLS_VARIABLES]
    listing = first(Conversation([_ASKED], [_TOOL]), "offered_f", variables)
    dialect = _with_calls(listing or replace(dialect, tools_variable=None), probe)
    dialect = replace(dialect, writes_result_images=_writes_result_images(dialect, probe))

    turns = _calling(dialect) if dialect.writes_calls else [_ANSWERED]
    thinking = Conversation([_ASKED, turns[0] | {THOUGHT: _MARK}, *turns[1:]], [_TOOL])
    return first(thinking, _MARK, [replace(dialect, thought_place=key) for key in _THOUGHT_PLACES]) or dialect


def _with_calls(dialect: Dialect, probe: Probe) -> Dialect:
    def written(dialect: Dialect, turns: list[Message]) -> str:
        return probe(dialect, Conversation([_ASKED, *turns], [_TOOL]))

    for needs_null in (False, True):
        tried = replace(dialect, needs_null_beside_calls=needs_null)
        as_object = written(tried, _calling(tried))
        as_text = written(tried, _calling(replace(tried, takes_object_arguments=False)))
        # Given the wrong form, some templates write a Python dict, and some a JSON string of JSON.
        takes_text = json.dumps(_ARGUMENTS) in as_text
        takes_object = "its value" in as_object and not (takes_text and repr(_ARGUMENTS) in as_object)
        if takes_object or takes_text:
            break
    else:
        return dialect
    dialect = replace(tried, takes_object_arguments=takes_object, takes_text_arguments=takes_text)

    call, result = _calling(dialect)
    one = written(dialect, [call, result])
    second = call["tool_calls"][0] | {"id": "bbbbbbbbb"}
    both = [
        call | {"tool_calls": [*call["tool_calls"], second]},
        result,
        result | {"tool_call_id": second["id"]},
    ]
    with_text = written(dialect, [call | {"content": _MARK}, result, _ANSWERED])
    return replace(
        dialect,
        writes_calls=True,
        writes_text_beside_calls=_MARK in with_text and "its value" in with_text,
        writes_several_calls=written(dialect, both).count("its value") > one.count("its value"),
        writes_text_after_results=-1 < with_text.find(result["content"]) < with_text.find(_MARK),
        opens_turn_for_calls=_opens_turn_for_calls(dialect, probe),
        writes_ids=one.count(_ID) > 1,
        names_calls_by_id=_NAME not in one and _ID in one,
        call_example=None if dialect.tools_variable else _call_example(dialect, probe),
    )


def _opens_turn_for_calls(dialect: Dialect, probe: Probe) -> bool:
    text, call = _ANSWERED | {"content": _MARK}, _calling(dialect)[0]
    saying, calling, both = (
        probe(dialect, Conversation([_ASKED, *turns])) for turns in ([text], [call], [text, call])
    )
    return both != saying + calling.removeprefix(saying.partition(_MARK)[0])


def _writes_result_images(dialect: Dialect, probe: Probe) -> bool:
    call, result = _calling(dialect)
    text = {"type": "text", "text": _MARK}
    without, with_image = (
        probe(dialect, Conversation([_ASKED, call, result | {"content": parts}], [_TOOL]))
        for parts in ([text], [text, {"type": "image"}])
    )
    is_written_as_data = any(form(text) in with_image for form in (repr, json.dumps))
    return _MARK in with_image and with_image != without and not is_written_as_data


def _calling(dialect: Dialect) -> list[Message]:
    arguments = _ARGUMENTS if dialect.takes_object_arguments else json.dumps(_ARGUMENTS)
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Done.", "tool_call_id": _ID, "name": "answering_function"},
    ]


def _call_example(dialect: Dialect, probe: Probe) -> str | None:
    """What stands in an assistant's turn, when it calls, in the place of its text."""
    before, _, after = probe(dialect, Conversation([_ASKED, _ANSWERED | {"content": _MARK}])).partition(_MARK)
    calling = probe(dialect, Conversation([_ASKED, _calling(dialect)[0]]))
    return calling.removeprefix(before).removesuffix(after) if calling.startswith(before) else None
