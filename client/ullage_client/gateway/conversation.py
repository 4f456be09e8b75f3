"""OpenAI's messages, in the form that chat templates read."""

import base64
import re
from contextlib import suppress

import msgspec

from ullage_client.gateway.bodies import (
    MAX_VALUES,
    AudioPart,
    ImagePart,
    JsonObject,
    Message,
    RefusalPart,
    TextPart,
    ToolCall,
    VideoPart,
)
from ullage_client.gateway.errors import FieldError
from ullage_protocol.json_limits import MAX_JSON_DEPTH, measure_json

_DATA_URL_HEADER = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_TEMPLATE_ROLES = {"developer": "system", "function": "tool"}


def read_conversation(messages: list[Message]) -> tuple[list[JsonObject], list[bytes]]:
    """The messages, and the image files that their `{"type": "image"}` parts stand for, in order."""
    conversation = []
    images: list[bytes] = []
    calls = _CallReader()
    for position, message in enumerate(messages):
        turn: JsonObject = {
            "role": _TEMPLATE_ROLES.get(message.role, message.role),
            "content": _content(message, f"messages[{position}].content", images),
        }
        if message.name:
            turn["name"] = message.name
        if thought := message.reasoning_content or message.reasoning:
            turn["reasoning_content"] = thought
        if message.tool_call_id:
            turn["tool_call_id"] = message.tool_call_id
        if message.tool_calls:
            turn["tool_calls"] = [calls.read(call) for call in message.tool_calls]
        elif message.function_call and message.function_call.name:
            turn["tool_calls"] = [calls.read(ToolCall(message.function_call))]
        conversation.append(turn)
    return conversation, images


def _content(message: Message, field: str, images: list[bytes]) -> str | list[JsonObject]:
    if message.content is None and message.role not in ("assistant", "tool", "function"):
        raise FieldError(field, f"`{field}` is missing. Only the assistant or a tool may send none.")
    if not isinstance(message.content, list):
        return message.content or message.refusal or ""
    parts: list[JsonObject] = []
    for part in message.content:
        if isinstance(part, VideoPart | AudioPart):
            kind = "video" if isinstance(part, VideoPart) else "audio"
            raise FieldError(field, f"`{field}` holds {kind}, which is not supported. Send text or images.")
        if not isinstance(part, ImagePart):
            parts.append({"type": "text", "text": _text(part)})
        elif message.role in ("user", "tool", "function"):
            images.append(_image_file(part, field))
            parts.append({"type": "image"})
        else:
            raise FieldError(field, f"`{field}` holds an image. Only a user's or a tool's message may.")
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _text(part: str | TextPart | RefusalPart) -> str:
    if isinstance(part, str):
        return part
    return part.text if isinstance(part, TextPart) else part.refusal


def _image_file(part: ImagePart, field: str) -> bytes:
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
    header = _DATA_URL_HEADER.match(url)
    if header is None:
        remedy = "Send the file itself, as `data:image/png;base64,...`."
        raise FieldError(field, f"An image in `{field}` is not a data URL, and none is fetched. {remedy}")
    try:
        return base64.b64decode(url[header.end() :].encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        raise FieldError(field, f"An image in `{field}` is not valid base64.") from None


class _CallReader:
    """Arguments are JSON inside strings, which the body's own count of values did not see."""

    def __init__(self) -> None:
        self._value_count = 0

    def read(self, call: ToolCall) -> JsonObject:
        function = {"name": call.function.name or "", "arguments": self._parsed(call.function.arguments)}
        return {"id": call.id, "type": "function", "function": function}

    def _parsed(self, arguments: str | JsonObject | None) -> str | JsonObject:
        """Templates expect an object. The arguments of a call that was cut short stay text."""
        if arguments is None or arguments in ("", "null"):
            return {}
        if not isinstance(arguments, str):
            return arguments
        encoded = arguments.encode()
        value_count, depth = measure_json(encoded, MAX_VALUES)
        self._value_count += value_count
        if self._value_count > MAX_VALUES:
            message = (
                f"The tool calls' `arguments` hold more than {MAX_VALUES} JSON values in all. Send fewer."
            )
            raise FieldError("messages", message)
        if depth <= MAX_JSON_DEPTH:
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(encoded, type=dict)
        return arguments
