"""OpenAI's messages, in the form that chat templates read."""

import base64
import re
from contextlib import suppress

from ullage_client.gateway.bodies import ImagePart, JsonObject, Message, RefusalPart, ToolCall, decode_json
from ullage_client.gateway.errors import FieldError

_DATA_URL_HEADER = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def read_conversation(messages: list[Message]) -> tuple[list[JsonObject], list[bytes]]:
    """The messages, and the image files that their `{"type": "image"}` parts stand for, in order."""
    conversation = []
    images: list[bytes] = []
    for position, message in enumerate(messages):
        turn: JsonObject = {
            "role": "system" if message.role == "developer" else message.role,
            "content": _content(message, f"messages[{position}].content", images),
        }
        if message.name:
            turn["name"] = message.name
        if message.tool_call_id:
            turn["tool_call_id"] = message.tool_call_id
        if message.tool_calls:
            turn["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
        conversation.append(turn)
    return conversation, images


def _content(message: Message, field: str, images: list[bytes]) -> str | list[JsonObject]:
    if message.content is None and message.role != "assistant":
        raise FieldError(field, f"`{field}` is missing. Only the assistant's messages may have none.")
    if not isinstance(message.content, list):
        return message.content or ""
    parts: list[JsonObject] = []
    for part in message.content:
        if not isinstance(part, ImagePart):
            parts.append(
                {"type": "text", "text": part.refusal if isinstance(part, RefusalPart) else part.text}
            )
        elif message.role == "user":
            images.append(_image_file(part, field))
            parts.append({"type": "image"})
        else:
            raise FieldError(field, f"`{field}` holds an image. Only the user's messages may.")
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _image_file(part: ImagePart, field: str) -> bytes:
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
    header = _DATA_URL_HEADER.match(url)
    if header is None:
        remedy = "Send the file itself, as `data:image/png;base64,...`."
        raise FieldError(field, f"An image in `{field}` is not a data URL, and none is fetched. {remedy}")
    try:
        return base64.b64decode(url[header.end() :], validate=True)
    except ValueError:
        raise FieldError(field, f"An image in `{field}` is not valid base64.") from None


def _tool_call(call: ToolCall) -> JsonObject:
    """Templates expect the arguments as an object. Those of a call that was cut short stay text."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(FieldError):
            arguments = decode_json(arguments.encode() or b"{}", dict)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
