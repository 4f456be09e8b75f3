"""The request bodies that the gateway understands, and their decoding within limits."""

import re
from itertools import accumulate
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ullage_client.gateway.errors import FieldError

MAX_NESTING = 64
MAX_VALUES = 1_000_000
MAX_TOOLS = 128

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = bytes.maketrans(b"[]{}", b"\x01\xff\x01\xff")
_ERROR_FIELD = re.compile(r"at `\$\.(.+)`$|missing required field `(\w+)`$")

JsonObject = dict[str, Any]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: JsonObject | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Sampling(Struct, kw_only=True):
    """The fields that go to the engine under the same name, unless null. It checks their values."""

    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    bad_words: list[str] | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    return_token_ids: bool | None = None
    timeout_seconds: float | None = None


class Body(Sampling, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    prompt_logprobs: int | None = None
    best_of: int | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: JsonObject | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    # Unknown fields are ignored. These are known only to be refused, as they would change the answer.
    suffix: Any = None
    functions: Any = None
    audio: Any = None
    web_search_options: Any = None
    use_beam_search: Any = None
    truncate_prompt_tokens: Any = None
    chat_template: Any = None
    prompt_embeds: Any = None


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: int | None = None


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    refusal: str


class ImageUrl(Struct):
    url: str


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl | str


class CalledFunction(Struct):
    name: str
    arguments: str | JsonObject = "{}"


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | RefusalPart | ImagePart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,128}\Z")]
    description: str | None = None
    parameters: JsonObject | None = None


class Tool(Struct, tag="function"):
    function: Function


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None


Decoded = TypeVar("Decoded")


def decode_json(encoded: bytes | bytearray, kind: type[Decoded]) -> Decoded:
    value_count, depth = measure_json(encoded)
    if value_count > MAX_VALUES:
        raise FieldError(None, f"The body holds more than {MAX_VALUES} JSON values. Send fewer.")
    if depth > MAX_NESTING:
        raise FieldError(None, f"The body is nested more than {MAX_NESTING} levels deep. Flatten it.")
    try:
        return msgspec.json.decode(encoded, type=kind)
    except msgspec.ValidationError as error:
        field = _ERROR_FIELD.search(str(error))
        # The message may quote a value of any length; its end says where the value is.
        raise FieldError(field and (field[1] or field[2]), f"Invalid body: {str(error)[-300:]}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FieldError(None, f"The body is not valid JSON in UTF-8: {error}.") from None


def measure_json(encoded: bytes | bytearray) -> tuple[int, int]:
    """How many values, and how deep. Two bytes of JSON can become sixty of objects, so ask before parsing.

    Past `MAX_VALUES` it stops early, and both numbers are only lower bounds.
    """
    unescaped = encoded.replace(b"\\\\", b"").replace(b'\\"', b"")
    string_count = unescaped.count(b'"') // 2
    if string_count > MAX_VALUES:
        return string_count, 0
    outside_strings = b"".join(bytes(unescaped).split(b'"')[::2])
    steps = outside_strings.translate(_DEPTH_STEPS, _NOT_BRACKETS)
    value_count = max(string_count, outside_strings.count(b",") + len(steps) // 2)
    if value_count > MAX_VALUES:
        return value_count, 0
    return value_count, max(accumulate(memoryview(steps).cast("b")), default=0)
