"""The request bodies that the gateway understands, and their decoding within limits."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ullage_client.gateway.errors import FieldError
from ullage_protocol.errors import InvalidFieldError, InvalidRequestError
from ullage_protocol.json_limits import check_json_limits
from ullage_protocol.sampling_keys import KNOWN_KEYS, read_sampling_key
from ullage_protocol.vllm_keys import IGNORED_KEYS, Unsupported, off_or

MAX_VALUES = 1_000_000
MAX_TOOLS = 128

_ERROR_FIELD = re.compile(r"at `\$\.(.+)`$|missing required field `(\w+)`$")

# The other sampling keys mean here what they mean on Triton's routes.
_KEYS_SET_BY_THE_ROUTE = {"logprobs", "prompt_logprobs", "structured_outputs", "guided_decoding"}
FORWARDED_KEYS = tuple(sorted(KNOWN_KEYS - IGNORED_KEYS - _KEYS_SET_BY_THE_ROUTE))

# OpenAI's and vLLM's fields that would change the result. A field that is declared nowhere is ignored.
UNSUPPORTED_FIELDS: Mapping[str, Unsupported] = {
    "audio": Unsupported("replies are text"),
    "chat_template": Unsupported("the model's own template is used"),
    "function_call": Unsupported("send tool_choice", off_or("none", "auto")),
    "functions": Unsupported("send tools"),
    "guided_whitespace_pattern": Unsupported("constrain whitespace with a regex or a grammar"),
    "mm_processor_kwargs": Unsupported("the server's setting of that name applies to every request"),
    "modalities": Unsupported("replies are text", off_or(["text"])),
    "moderation": Unsupported("there is no moderation model"),
    "prompt_embeds": Unsupported("send text or token ids"),
    "return_prompt_text": Unsupported("Triton's return_prompt gives the prompt"),
    "return_tokens_as_token_ids": Unsupported("return_token_ids gives the ids"),
    "structural_tag": Unsupported("send tools, or a grammar"),
    "suffix": Unsupported("write the model's fill-in-the-middle tokens into the prompt"),
    "web_search_options": Unsupported("offer the search as a tool"),
}

JsonObject = dict[str, Any]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: JsonObject | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Body(Struct, kw_only=True):
    """The fields that the gateway itself reads. `decode_body` adds those that it forwards or refuses."""

    model: str | None = None
    request_id: Any = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    prompt_logprobs: Any = None
    return_token_ids: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: JsonObject | str | None = None
    guided_decoding: JsonObject | str | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def __post_init__(self) -> None:
        self.prompt_logprobs = read_sampling_key("prompt_logprobs", self.prompt_logprobs)


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.logprobs = read_sampling_key("logprobs", self.logprobs)


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    refusal: str


class ImageUrl(Struct):
    url: str


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl | str


class VideoPart(Struct, tag="video_url"):
    pass


class AudioPart(Struct, tag="input_audio"):
    pass


class AudioUrlPart(AudioPart, tag="audio_url"):
    pass


class CalledFunction(Struct):
    name: str | None = None  # LangChain sends back a call that it could not parse with nulls
    arguments: str | JsonObject | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: (
        str | list[str | TextPart | RefusalPart | ImagePart | VideoPart | AudioPart | AudioUrlPart] | None
    ) = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    # These are ignored if they have another type: clients send back whatever other servers put here.
    function_call: Any = None  # a `CalledFunction`, the older form of one tool call
    refusal: Any = None
    reasoning: Any = None
    reasoning_content: Any = None  # the older name

    def __post_init__(self) -> None:
        for name in ("refusal", "reasoning", "reasoning_content"):
            if not isinstance(getattr(self, name), str):
                setattr(self, name, None)
        try:
            self.function_call = self.function_call and msgspec.convert(self.function_call, CalledFunction)
        except msgspec.ValidationError:
            self.function_call = None


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,128}\Z")]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Struct, tag="function"):
    function: Function


class AllowedTools(Struct):
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]
    mode: Literal["auto", "required"] = "auto"


class AllowedToolsChoice(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | Tool | AllowedToolsChoice


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    documents: Any = None
    reasoning_effort: Any = None
    include_reasoning: bool | None = None

    def __post_init__(self) -> None:
        """As in vLLM, two fields are variables of the chat template, and a template may ignore them."""
        super().__post_init__()
        variables = {"documents": self.documents} if self.documents else {}
        if effort := self.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        self.chat_template_kwargs = variables | (self.chat_template_kwargs or {})


RouteBody = TypeVar("RouteBody", bound=Body)


def decode_body(encoded: bytes | bytearray, kind: type[RouteBody]) -> RouteBody:
    try:
        check_json_limits("The body", encoded, MAX_VALUES)
        # Clients send 3.0 or "3" for 3, and 0 or "false" for false.
        return msgspec.json.decode(encoded, type=_with_listed_fields(kind), strict=False)
    except InvalidFieldError as error:
        raise FieldError(error.field, str(error)) from None
    except InvalidRequestError as error:
        raise FieldError(None, str(error)) from None
    except msgspec.ValidationError as error:
        field = _ERROR_FIELD.search(str(error))
        # The message may quote a value of any length; its end says where the value is.
        raise FieldError(field and (field[1] or field[2]), f"Invalid body: {str(error)[-300:]}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FieldError(None, f"The body is not valid JSON in UTF-8: {error}.") from None


class BodyLabels(Struct, frozen=True):
    """The fields by which a request is logged and counted."""

    model: Any = None
    request_id: Any = None


def decode_labels(encoded: bytes | bytearray) -> BodyLabels | None:
    """For a body that `decode_body` refused. None unless it is a JSON object within the limits."""
    try:
        check_json_limits("The body", encoded, MAX_VALUES)
        return msgspec.json.decode(encoded, type=BodyLabels)
    except (InvalidRequestError, msgspec.DecodeError, UnicodeDecodeError):
        return None


@cache
def _with_listed_fields(kind: type[Body]) -> Any:
    fields: list[tuple[str, Any, None]] = [
        (name, Any, None) for name in (*FORWARDED_KEYS, *UNSUPPORTED_FIELDS)
    ]
    return msgspec.defstruct(kind.__name__, fields, bases=(kind,), kw_only=True)
