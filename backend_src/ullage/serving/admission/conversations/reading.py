"""A request's messages, checked and brought to one form. Keys that are not named here pass through.

- `content` is a string, or a list of parts if it has an image. No other key is null.
- A thought is in `reasoning_content`.
- `tool_calls` is not empty, and each call has a `function` with a `name` and `arguments`.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any

import msgspec

from ullage.messages.errors import InvalidRequestError
from ullage.serving.admission.conversations.dialect import THOUGHT, Dialect, Message
from ullage_protocol.json_limits import MAX_JSON_DEPTH, MAX_JSON_VALUES, measure_json

_THOUGHT_KEYS = (THOUGHT, "thinking", "reasoning")  # in transformers' order of precedence
_USUAL_ROLES = {"developer": "system", "function": "tool"}
_OTHER_MEDIA = {
    "video": "video", "video_url": "video", "audio": "audio", "audio_url": "audio", "input_audio": "audio",
}  # fmt: skip


class MessageReader:
    """For one request: past a count of JSON values over all its calls, arguments stay text."""

    def __init__(self, dialect: Dialect, *, takes_images: bool) -> None:
        self._dialect, self._takes_images = dialect, takes_images
        self._value_count = 0

    def read(self, field: str, given: Message) -> Message:
        message = _without_nulls(given)
        if not isinstance(role := message.get("role"), str):
            raise InvalidRequestError(f'{field} needs a "role" that is a string, such as "user".')
        if role in _USUAL_ROLES and not self._dialect.names_role(role):
            message["role"] = _USUAL_ROLES[role]
        message["content"] = self._content(f"{field}.content", message.get("content") or "")
        thoughts = [message.pop(key) for key in _THOUGHT_KEYS if key in message]
        if (thought := next((each for each in thoughts if isinstance(each, str)), None)) is not None:
            message[THOUGHT] = thought
        calls, older_call = message.pop("tool_calls", None), message.pop("function_call", None)
        if calls := calls or (older_call if isinstance(older_call, dict) else None):
            message["tool_calls"] = list(map(self._call, calls if isinstance(calls, list) else [calls]))
        return message

    def _content(self, field: str, content: Any) -> str | list[Message]:
        given = content if isinstance(content, list) else [content if isinstance(content, str) else None]
        separator = "" if self._takes_images or self._dialect.needs_parts else "\n"
        return joined((self._part(field, part) for part in given), separator)

    def _part(self, field: str, part: Any) -> str | list[Message]:
        match part:
            case {"type": "image"} if self._takes_images:
                return [{"type": "image"}]
            case str(text) | {"text": str(text)}:
                return text
            case {"type": str(kind)} if kind in _OTHER_MEDIA:
                medium = _OTHER_MEDIA[kind]
                raise InvalidRequestError(
                    f"{field} has a part of type {kind}, and {medium} is not supported. Leave it out."
                )
        kinds = "text and image parts" if self._takes_images else "text parts: this model takes no images"
        raise InvalidRequestError(f"{field} must be a string or a list of {kinds}.")

    def _call(self, call: Any) -> Message:
        match call:
            case {"function": dict(function)}:
                wrapper = _without_nulls(call)
            case {"name": _}:
                function = {key: value for key, value in call.items() if key not in ("id", "type")}
                wrapper = _without_nulls({"id": call.get("id"), "type": "function"})
            case _:
                function, wrapper = {"arguments": call}, {"type": "function"}
        if "id" in wrapper:
            wrapper["id"] = str(wrapper["id"])
        name, arguments = str(function.get("name") or ""), self._arguments(function.get("arguments"))
        return wrapper | {"function": function | {"name": name, "arguments": arguments}}

    def _arguments(self, given: Any) -> Any:
        """They keep their form if the template takes it. Those of a call that was cut short stay text."""
        arguments = {} if given in (None, "", "null") else given
        if isinstance(arguments, str):
            return arguments if self._dialect.takes_text_arguments else self._parsed(arguments)
        return (
            arguments if self._dialect.takes_object_arguments else json.dumps(arguments, ensure_ascii=False)
        )

    def _parsed(self, arguments: str) -> Any:
        encoded = arguments.encode()
        value_count, depth = measure_json(encoded, MAX_JSON_VALUES)
        self._value_count += value_count
        if self._value_count <= MAX_JSON_VALUES and depth <= MAX_JSON_DEPTH:
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(encoded, type=dict)
        return arguments


def as_parts(content: str | list[Message]) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(contents: Iterable[str | list[Message]], separator: str) -> str | list[Message]:
    """One content, with `separator` between texts that meet."""
    parts: list[Message] = []
    every_part = (part for content in contents for part in as_parts(content))
    for kind, group in groupby(every_part, key=lambda part: part["type"]):
        run = list(group)
        parts += as_parts(separator.join(part["text"] for part in run)) if kind == "text" else run
    return parts if any(part["type"] != "text" for part in parts) else "".join(part["text"] for part in parts)


def _without_nulls(fields: Message) -> Message:
    return {key: value for key, value in fields.items() if value is not None}
