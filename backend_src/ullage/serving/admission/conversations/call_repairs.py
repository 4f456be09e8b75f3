"""Rewritings of calls and results, for templates that do not take them as they were sent."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from hashlib import sha256
from itertools import count, groupby
from typing import Any

from ullage.serving.admission.conversations.dialect import THOUGHT, Conversation, Dialect, Message
from ullage.serving.admission.conversations.reading import as_parts, joined
from ullage.serving.admission.conversations.tool_repairs import function_of
from ullage_protocol.replies.call_formats import CallFormat, JsonCall


def spell_out_tools(conversation: Conversation, dialect: Dialect) -> Conversation:
    if not conversation.tools:
        return conversation
    listing = "\n".join(_dumps(function_of(tool)) for tool in conversation.tools)
    example = dialect.call_example or _as_text(dialect.spelt_calls, [("<its name>", "<a JSON object>")])
    instructions = (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\nTo call one, write:\n{example}"
    )
    first, *rest = conversation.messages
    if first["role"] in ("system", "developer"):
        opening = [first | {"content": joined([first["content"], instructions], "\n\n")}]
    else:
        opening = [{"role": "system", "content": instructions}, first]
    return replace(conversation, messages=opening + rest, tools=None)


def spell_out_calls(conversation: Conversation, dialect: Dialect) -> Conversation:
    def spelt(message: Message) -> Message:
        functions = (call["function"] for call in message["tool_calls"])
        calls = [(_dumps(function["name"]), _dumps(function["arguments"])) for function in functions]
        content = joined(filter(None, [message["content"], _as_text(dialect.spelt_calls, calls)]), "\n")
        return _without(message, "tool_calls") | {"content": content}

    return _with_calling_turns(conversation, lambda message: [spelt(message)])


def spell_out_results(conversation: Conversation, _: Dialect) -> Conversation:
    messages: list[Message] = []
    for are_results, run in groupby(conversation.messages, key=_is_result):
        if are_results:
            texts = (
                text for each in run for text in ("<tool_response>", each["content"], "</tool_response>")
            )
            messages.append({"role": "user", "content": joined(texts, "\n")})
        else:
            messages += run
    return replace(conversation, messages=messages)


def wrap_text_arguments(conversation: Conversation, dialect: Dialect) -> Conversation:
    """Arguments that are no JSON object, for a template that goes through their keys."""

    def wrapped(call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict) or dialect.takes_text_arguments:
            return call
        return call | {"function": call["function"] | {"arguments": {"arguments": arguments}}}

    return _with_calling_turns(
        conversation, lambda message: [message | {"tool_calls": list(map(wrapped, message["tool_calls"]))}]
    )


def link_results(conversation: Conversation, _: Dialect) -> Conversation:
    """Every call gets a type and an id, and every result its call's id."""
    messages, numbers = [], count()
    unanswered: deque[str] = deque()
    for message in conversation.messages:
        if "tool_calls" in message:
            calls = [
                {"type": "function"} | call | {"id": call.get("id") or f"call_{number}"}
                for call, number in zip(message["tool_calls"], numbers, strict=False)
            ]
            message, unanswered = message | {"tool_calls": calls}, deque(call["id"] for call in calls)
        elif _is_result(message):
            next_id = unanswered.popleft() if unanswered else "call"
            message = message | {"tool_call_id": str(message.get("tool_call_id") or next_id)}
        messages.append(message)
    return replace(conversation, messages=messages)


def name_results(conversation: Conversation, dialect: Dialect) -> Conversation:
    messages = []
    names: dict[str, str] = {}
    for message in link_results(conversation, dialect).messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        named = {"name": names.get(message["tool_call_id"], "")} if _is_result(message) else {}
        messages.append(named | message)
    return replace(conversation, messages=messages)


def shorten_ids(conversation: Conversation, dialect: Dialect) -> Conversation:
    """Mistral's are nine letters or digits. A digest is the same in each turn, so the prefix cache holds."""

    def shortened(call_id: str, *_: object) -> str:
        return (
            call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else sha256(call_id.encode()).hexdigest()[:9]
        )

    return _with_ids(link_results(conversation, dialect), shortened)


def name_ids(conversation: Conversation, dialect: Dialect) -> Conversation:
    """Kimi's id is all that says which function was called."""

    def named(call_id: str, name: str, number: int) -> str:
        return call_id if call_id.startswith(f"functions.{name}:") else f"functions.{name}:{number}"

    return _with_ids(link_results(conversation, dialect), named)


def order_results(conversation: Conversation, _: Dialect) -> Conversation:
    """A model that is shown no ids pairs results with calls by their order."""
    messages: list[Message] = []
    for turn, results in _rounds(conversation.messages):
        messages += [turn, *_in_order(turn, results)]
    return replace(conversation, messages=messages)


def result_images_to_user(conversation: Conversation, dialect: Dialect) -> Conversation:
    """They follow the results, which name them. Images must keep their order, even where results do not."""
    messages: list[Message] = []
    numbers = count(1)
    for turn, results in _rounds(conversation.messages):
        messages.append(turn)
        if dialect.writes_result_images and _in_order(turn, results) == results:
            messages += results
            continue
        shown: list[Message] = []
        for result in results:
            texts = []
            for part in as_parts(result["content"]):
                texts.append(part["text"] if "text" in part else f"[image {next(numbers)}]")
                shown += [] if "text" in part else [*as_parts(texts[-1]), part]
            messages.append(result | {"content": "\n".join(texts)})
        messages += [{"role": "user", "content": shown}] if shown else []
    return replace(conversation, messages=messages)


def one_call_in_a_turn(conversation: Conversation, _: Dialect) -> Conversation:
    """Each call is followed by its own result."""
    messages: list[Message] = []
    for turn, results in _rounds(conversation.messages):
        if len(calls := turn.get("tool_calls", ())) < 2:
            messages += [turn, *results]
            continue
        turns = [[{"role": turn["role"], "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [turn | {"tool_calls": calls[:1]}]
        places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
        places = places if len(places) == len(calls) else {}
        for place, result in enumerate(results):
            turns[places.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))].append(result)
        messages += (message for each in turns for message in each)
    return replace(conversation, messages=messages)


def text_into_thought(conversation: Conversation, _: Dialect) -> Conversation:
    """gpt-oss has one place for whatever comes before a call."""

    def moved(message: Message) -> Message:
        if not (message.get(THOUGHT) and message["content"] and isinstance(message["content"], str)):
            return message
        return message | {THOUGHT: f"{message[THOUGHT]}\n\n{message['content']}", "content": ""}

    return _with_calling_turns(conversation, lambda message: [moved(message)])


def latest_text_into_thought(conversation: Conversation, _: Dialect) -> Conversation:
    """Only since the user last spoke, because earlier thoughts are not shown."""
    messages = list(conversation.messages)
    for place in reversed(range(len(messages) - conversation.is_continued)):
        if (message := messages[place])["role"] == "user":
            break
        if "tool_calls" in message and isinstance(message["content"], str):
            thought = "\n\n".join(filter(None, [message.get(THOUGHT), message["content"]]))
            messages[place] = message | {THOUGHT: thought, "content": ""}
    return replace(conversation, messages=messages)


def text_before_calls(conversation: Conversation, _: Dialect) -> Conversation:
    def parted(message: Message) -> list[Message]:
        if not message["content"] or (conversation.is_continued and message is conversation.messages[-1]):
            return [message]
        return [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]

    return _with_calling_turns(conversation, parted)


def _as_text(form: CallFormat, calls: list[tuple[str, str]]) -> str:
    """Each call is its name and its arguments, as JSON."""
    assert isinstance(form.arguments, JsonCall)
    key = form.arguments.key
    texts = (f'{form.head}{{"name": {name}, "{key}": {arguments}}}{form.tail}' for name, arguments in calls)
    return form.opening + form.separator.join(texts) + form.closing


def _with_calling_turns(
    conversation: Conversation, change: Callable[[Message], list[Message]]
) -> Conversation:
    turns = (change(message) if "tool_calls" in message else [message] for message in conversation.messages)
    return replace(conversation, messages=[message for each in turns for message in each])


def _with_ids(conversation: Conversation, new_id: Callable[[str, str, int], str]) -> Conversation:
    """`new_id` takes a call's id, its function's name, and its number in the conversation."""
    messages, numbers, renamed = [], count(), {}
    for message in conversation.messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                renamed[call["id"]] = new_id(call["id"], call["function"]["name"], next(numbers))
                calls.append(call | {"id": renamed[call["id"]]})
            message = message | {"tool_calls": calls}
        elif _is_result(message):
            old = message["tool_call_id"]
            message = message | {"tool_call_id": renamed.get(old) or new_id(old, message.get("name", ""), 0)}
        messages.append(message)
    return replace(conversation, messages=messages)


def _rounds(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it."""
    starts = [index for index, message in enumerate(messages) if index == 0 or not _is_result(message)]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield messages[start], messages[start + 1 : end]


def _in_order(turn: Message, results: list[Message]) -> list[Message]:
    """In the order of the turn's calls, if their ids tell it."""
    calls = turn.get("tool_calls", ())
    places = {call.get("id"): place for place, call in enumerate(calls)}
    if len(places) < len(calls) or any(str(result.get("tool_call_id")) not in places for result in results):
        return results
    return sorted(results, key=lambda result: places[str(result["tool_call_id"])])


def _is_result(message: Message) -> bool:
    return message["role"] in ("tool", "function") and "tool_calls" not in message


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
