"""Translates a schema, regex, choice or grammar to llguidance's Lark, and checks that it compiles."""

import re
from collections.abc import Callable
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer, grammar_from, regex_to_lark
from msgspec import Raw, Struct, json

from ullage.grammars.matchers import NO_TOKEN_FITS, parser_limits
from ullage.grammars.refusals import blame_keyword, plain_reason
from ullage_protocol.schemas import Schema
from ullage_protocol.value_types import StructuredOutput

# With free whitespace, a small model can pad a JSON reply until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Forcing tokenises a grammar's fixed text ahead of the model. That is unbounded work, and where the text
# spells a special token it demands that token and then refuses it.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
_SCHEMA_RULE = re.compile(r"^(\w+: %json )(.+)$", re.MULTILINE)


class CompileResult(Struct, frozen=True):
    grammar: str = ""
    problem: str = ""  # the whole message


class _StyledSchema(Struct):
    json_schema: Raw


class _SchemaGrammar(Struct):
    grammars: list[_StyledSchema]


def field_name(structure: StructuredOutput) -> str:
    return "`tools`" if structure.is_for_tools else f"structured_outputs.{structure.kind}"


def _as_lark(structure: StructuredOutput) -> str:
    if structure.kind == "json":
        styled = LLMatcher.grammar_from_json_schema(structure.source, defaults=_JSON_STYLE)  # type: ignore[arg-type]
        schema = json.decode(styled, type=_SchemaGrammar).grammars[0].json_schema
        return f"start: %json {bytes(schema).decode()}"
    if structure.kind == "regex":
        return f"start: /{regex_to_lark(structure.source, '')}/"
    if structure.kind == "choice":
        if not (choices := json.decode(structure.source, type=list[str])):
            raise ValueError("it has no choices")
        literals = " | ".join(json.encode(choice).decode() for choice in choices)
        return "start: CHOICE\nCHOICE: " + literals.replace("\x7f", "\\u007f")  # Lark takes no raw DEL
    return grammar_from("grammar", structure.source)


def check_grammar(structure: StructuredOutput, on_refusal: Callable[[], object]) -> CompileResult:
    """This may crash or take minutes. `on_refusal` is called before the search for the keyword at fault."""
    field = field_name(structure)
    try:
        grammar = _as_lark(structure) + _NO_FORCING
    except (ValueError, RecursionError) as error:
        return CompileResult(problem=f"{field} cannot be read: {error!s:.500}")
    if error_text := _error_in(grammar):
        on_refusal()
        if not structure.allows_text or _error_in(grammar := _SCHEMA_RULE.sub(_loosened, grammar)):
            return CompileResult(problem=_explain(structure, error_text))
    # Other errors of this mask may be the stand-in tokenizer's: it has none of the model's special tokens.
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=parser_limits())
    matcher.compute_bitmask()
    if matcher.get_error().startswith(NO_TOKEN_FITS):
        return CompileResult(problem=f"{field} does not compile: no text matches it.")
    return CompileResult(grammar)


def _error_in(grammar: str) -> str:
    return LLMatcher.validate_grammar(grammar, limits=parser_limits())


def _error_in_schema(schema: Schema) -> str:
    return _error_in(f"start: %json {json.encode(schema).decode()}")


def _loosened(rule: re.Match[str]) -> str:
    """A schema that does not compile gives way to any object, or to any value."""
    if not _error_in(f"start: %json {rule[2]}"):
        return rule[0]
    is_object = False
    with suppress(ValueError):
        is_object = json.decode(rule[2], type=Schema).get("type") == "object"
    schema = {"x-guidance": _JSON_STYLE} | ({"type": "object"} if is_object else {})
    return rule[1] + json.encode(schema).decode()


def _explain(structure: StructuredOutput, error: str) -> str:
    for name, schema in _named_schemas(structure):
        if _error_in_schema(schema) and (blame := blame_keyword(schema, _error_in_schema)):
            return f"The schema{name} does not compile. {blame}."
    if structure.kind == "grammar" and not structure.is_for_tools:
        position = re.match(r"(?:at )?(\d+)\(", error)
        place = f" at line {position[1]}" if position and _as_lark(structure) == structure.source else ""
        return f"{field_name(structure)} does not compile{place}: {plain_reason(error)}."
    return f"{field_name(structure)} does not compile: {plain_reason(error)}."


def _named_schemas(structure: StructuredOutput) -> list[tuple[str, Schema]]:
    try:
        if structure.kind == "json":
            return [("", json.decode(structure.source, type=Schema))]
        sources = _SCHEMA_RULE.findall(structure.source) if structure.is_for_tools else []
        schemas = [json.decode(source, type=Schema) for _, source in sources]
    except ValueError:
        return []
    return [(f" of {schema['title']}" if "title" in schema else "", schema) for schema in schemas]
