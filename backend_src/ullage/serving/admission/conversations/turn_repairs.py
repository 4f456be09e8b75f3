"""Rewritings of who speaks when, for templates that take only some roles, or only in some order."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import groupby, pairwise

from ullage.serving.admission.conversations.dialect import THOUGHT, Conversation, Dialect, Message
from ullage.serving.admission.conversations.reading import joined

_ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}  # some templates refuse an empty turn
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


def unknown_roles_as_user(conversation: Conversation, dialect: Dialect) -> Conversation:
    """Those of which the template says nothing."""
    return _as_user(conversation, cache(lambda role: role not in _ROLES and not dialect.names_role(role)))


def unusual_roles_as_user(conversation: Conversation, _: Dialect) -> Conversation:
    return _as_user(conversation, lambda role: role not in _ROLES)


def one_system_message(conversation: Conversation, _: Dialect) -> Conversation:
    instructions = [message for message in conversation.messages if _instructs(message)]
    others = [message for message in conversation.messages if not _instructs(message)]
    first = [_merged(instructions) | {"role": "system"}] if instructions else []
    return replace(conversation, messages=first + others)


def system_as_user(conversation: Conversation, dialect: Dialect) -> Conversation:
    first, *rest = one_system_message(conversation, dialect).messages
    if not _instructs(first):
        return conversation
    opening = [first, rest.pop(0)] if rest and rest[0]["role"] == "user" else [first]
    return replace(conversation, messages=[_merged(opening) | {"role": "user"}, *rest])


def user_first(conversation: Conversation, _: Dialect) -> Conversation:
    messages = conversation.messages
    place = next((index for index, message in enumerate(messages) if not _instructs(message)), len(messages))
    if place < len(messages) and messages[place]["role"] == "user":
        return conversation
    return replace(
        conversation, messages=[*messages[:place], {"role": "user", "content": ""}, *messages[place:]]
    )


def merge_neighbours(conversation: Conversation, _: Dialect) -> Conversation:
    """An assistant's empty turns are left out, and turns of one role that meet become one."""
    *earlier, last = conversation.messages
    kept = [message for message in earlier if not _is_silent(message)]
    if conversation.is_continued or not _is_silent(last) or not kept:
        kept.append(last)
    messages: list[Message] = []
    for role, group in groupby(kept, key=lambda message: message["role"]):
        run = list(group)
        messages += [_merged(run)] if role in ("user", "assistant") else run
    return replace(conversation, messages=messages)


def one_answer_between_users(conversation: Conversation, _: Dialect) -> Conversation:
    """For a template that counts only turns without calls: their texts move to the last of them."""
    messages: list[Message] = []
    for _is_user, group in groupby(conversation.messages, key=lambda message: message["role"] == "user"):
        run = list(group)
        places = [place for place, message in enumerate(run) if _is_answer(message)]
        if places:
            before = [message for message in run[: places[-1]] if not _is_answer(message)]
            run = [*before, _merged([run[place] for place in places]), *run[places[-1] + 1 :]]
        messages += run
    return replace(conversation, messages=messages)


def answer_before_user(conversation: Conversation, _: Dialect) -> Conversation:
    """The assistant gets a turn between a call or a result, and the user's next message."""
    messages = conversation.messages[:1]
    for earlier, message in pairwise(conversation.messages):
        if message["role"] == "user" and (earlier["role"] == "tool" or "tool_calls" in earlier):
            messages.append(_ACKNOWLEDGEMENT)
        messages.append(message)
    return replace(conversation, messages=messages)


def _as_user(conversation: Conversation, is_changed: Callable[[str], bool]) -> Conversation:
    def quoted(message: Message) -> Message:
        return message | {"role": "user", "content": joined([f"{message['role']}:", message["content"]], " ")}

    messages = [quoted(each) if is_changed(each["role"]) else each for each in conversation.messages]
    return replace(conversation, messages=messages)


def _merged(messages: list[Message]) -> Message:
    merged = {key: value for message in messages for key, value in message.items()}
    merged["content"] = joined(filter(None, (message["content"] for message in messages)), "\n\n")
    if THOUGHT in merged:
        merged[THOUGHT] = "\n\n".join(filter(None, (message.get(THOUGHT) for message in messages)))
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for message in messages for call in message.get("tool_calls", ())]
    return merged


def _instructs(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _is_silent(message: Message) -> bool:
    return _is_answer(message) and not message["content"] and not message.get(THOUGHT)
