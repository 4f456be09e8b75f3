"""The ways in which models write tool calls. The gateway's parser and its grammars both come from these.

In their texts, NAME stands for the function's name, ID for a number or word that the model chooses, and
ANY for a little text that does not matter.
"""

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ullage_protocol.parser_names import ToolCallParser


class JsonCall(Struct, frozen=True):
    """One JSON object holds the name, and the arguments under `key`."""

    key: Literal["arguments", "parameters"] = "arguments"


class JsonArguments(Struct, frozen=True):
    """A JSON object. With `quote`, its keys are bare and sorted, and its strings lie raw between two."""

    quote: str = ""


class PythonArguments(Struct, frozen=True):
    """Keyword arguments in brackets."""


class TaggedArguments(Struct, frozen=True):
    """Each is `key`, a value and `closing`. A string is raw, so types come from the tool's schema."""

    key: str  # NAME is the argument's
    closing: str
    padding: str = ""  # on each side of a value


class CallFormat(Struct, frozen=True, kw_only=True):
    """A reply's calls are `opening`, then `head`, arguments and `tail` for each one, and `closing`."""

    opening: str = ""
    head: str = ""
    arguments: JsonCall | JsonArguments | PythonArguments | TaggedArguments = JsonCall()
    tail: str = ""
    separator: str = ""
    closing: str = ""
    is_single: bool = False  # the model is trained on one call in a turn
    answer_opening: str = ""  # what a reply that is no call must begin with
    variants: tuple[
        "CallFormat", ...
    ] = ()  # other spellings, which the model may choose but is never forced to

    @property
    def texts(self) -> Iterator[str]:
        """All the markup, in which any special token must stay in a reply's text."""
        yield from (self.opening, self.head, self.tail, self.separator, self.closing, self.answer_opening)
        if isinstance(self.arguments, TaggedArguments):
            yield from (self.arguments.key, self.arguments.closing)
        elif isinstance(self.arguments, JsonArguments):
            yield self.arguments.quote
        # A call with no tag is found just as well if a special token before it is skipped.
        for variant in self.variants if self.opening or self.head else ():
            yield from variant.texts


def _also_with_heads(form: CallFormat, *heads: str) -> CallFormat:
    return replace(form, variants=tuple(replace(form, head=head) for head in heads))


_HERMES = CallFormat(head="<tool_call>\n", tail="\n</tool_call>", separator="\n")
_LLAMA = CallFormat(arguments=JsonCall("parameters"), separator=";", is_single=True)
_MISTRAL_LIST = CallFormat(opening="[TOOL_CALLS][", separator=", ", closing="]")
_MISTRAL = _also_with_heads(
    CallFormat(head="[TOOL_CALLS]NAME[ARGS]", arguments=JsonArguments()),
    "[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]",
    "[TOOL_CALLS]NAME",
)
_GRANITE = CallFormat(opening="<|tool_call|>[", separator=", ", closing="]")
_DEEPSEEK = CallFormat(
    opening="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
    arguments=JsonArguments(),
    tail="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)

CALL_FORMATS: Mapping[str, CallFormat] = {
    "hermes": _HERMES,
    "llama3_json": _also_with_heads(_LLAMA, "<|python_tag|>"),
    "mistral": replace(_MISTRAL, variants=(*_MISTRAL.variants, _MISTRAL_LIST)),
    "mistral_list": replace(_MISTRAL_LIST, variants=(_MISTRAL, *_MISTRAL.variants)),
    "granite": replace(_GRANITE, variants=(replace(_GRANITE, opening="<tool_call>["), _HERMES)),
    "nemotron_json": CallFormat(opening="<TOOLCALL>[", separator=", ", closing="]</TOOLCALL>"),
    "internlm": CallFormat(
        head="<|action_start|><|plugin|>\n",
        arguments=JsonCall("parameters"),
        tail="<|action_end|>",
        is_single=True,
    ),
    "deepseek_v3": replace(
        _DEEPSEEK,
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    "deepseek_v31": _DEEPSEEK,
    "kimi_k2": _also_with_heads(
        CallFormat(
            opening="<|tool_calls_section_begin|>",
            head="<|tool_call_begin|>functions.NAME:ID<|tool_call_argument_begin|>",
            arguments=JsonArguments(),
            tail="<|tool_call_end|>",
            closing="<|tool_calls_section_end|>",
        ),
        "<|tool_call_begin|>NAME:ID<|tool_call_argument_begin|>",
    ),
    "openai": _also_with_heads(
        CallFormat(
            head="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
            arguments=JsonArguments(),
            is_single=True,
            answer_opening="<|channel|>final<|message|>",
        ),
        "<|channel|>ID to=functions.NAMEANY<|message|>",
        "to=functions.NAMEANY<|message|>",
    ),
    "gemma4": CallFormat(head="<|tool_call>call:NAME", arguments=JsonArguments('<|"|>'), tail="<tool_call|>"),
    "olmo3": CallFormat(
        opening="<function_calls>",
        head="NAME",
        arguments=PythonArguments(),
        separator="\n",
        closing="</function_calls>",
    ),
    "qwen3_xml": _also_with_heads(
        CallFormat(
            head="<tool_call>\n<function=NAME>\n",
            arguments=TaggedArguments("<parameter=NAME>", "</parameter>\n", padding="\n"),
            tail="</function>\n</tool_call>",
            separator="\n",
        ),
        "<function=NAME>\n",
    ),
    "glm45": CallFormat(
        head="<tool_call>NAME\n",
        arguments=TaggedArguments("<arg_key>NAME</arg_key>\n<arg_value>", "</arg_value>\n"),
        tail="</tool_call>",
        separator="\n",
    ),
    "glm47": CallFormat(
        head="<tool_call>NAME",
        arguments=TaggedArguments("<arg_key>NAME</arg_key><arg_value>", "</arg_value>"),
        tail="</tool_call>",
    ),
    "minimax_m2": CallFormat(
        opening="<minimax:tool_call>\n",
        head='<invoke name="NAME">\n',
        arguments=TaggedArguments('<parameter name="NAME">', "</parameter>\n"),
        tail="</invoke>\n",
        closing="</minimax:tool_call>",
    ),
}

# The first row whose texts are all in the chat template gives the format.
_SIGNS = (
    ("openai", ("<|channel|>", "functions.")),
    ("gemma4", ("<|tool_call>",)),
    ("kimi_k2", ("<|tool_calls_section_begin|>",)),
    ("minimax_m2", ("<minimax:tool_call>",)),
    ("deepseek_v3", ("<｜tool▁sep｜>", "```json")),
    ("deepseek_v31", ("<｜tool▁sep｜>",)),
    ("glm45", ("</arg_key>\n<arg_value>",)),
    ("glm47", ("<arg_key>",)),
    ("qwen3_xml", ("<function=", "<parameter=")),
    ("mistral", ("[TOOL_CALLS]", "[ARGS]")),
    ("mistral_list", ("[TOOL_CALLS]",)),
    ("nemotron_json", ("<TOOLCALL>",)),
    ("internlm", ("<|action_start|>",)),
    ("granite", ("<|tool_call|>", "<|start_of_role|>")),
    ("olmo3", ("<function_calls>", "<functions>", "tool_calls")),
    ("hermes", ("<tool_call>",)),
    ("llama3_json", ("<|start_header_id|>", '"parameters"')),
)
_SAME_FORMAT = {"granite4": "hermes", "qwen3_coder": "qwen3_xml"}
_OTHER_VERSION = {"mistral": "mistral_list", "glm45": "glm47"}  # one name of vLLM's covers both


def native_call_format(template: str) -> str | None:
    """The key in `CALL_FORMATS` of the format that a chat template writes or asks for, if any."""
    return next((name for name, signs in _SIGNS if all(sign in template for sign in signs)), None)


def find_call_format(parser: ToolCallParser, template: str) -> str:
    """A model whose template has no format of its own is asked for Hermes calls."""
    native = native_call_format(template)
    if parser == "auto" or native == _OTHER_VERSION.get(parser, parser):
        return native or "hermes"
    return _SAME_FORMAT.get(parser, parser)
