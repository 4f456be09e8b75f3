"""Turns a request's structured-output option into a grammar that is known to compile."""

from llguidance import LLMatcher, grammar_from
from msgspec import json

from ullage.execution.grammars import Grammars
from ullage.messages.errors import InvalidRequestError
from ullage.messages.requests import StructuredOutput
from ullage.serving.validation import check_range, check_unicode

MAX_GRAMMAR_CHARACTERS = 65_536

# With free whitespace, a small model can pad a JSON reply until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def compile_grammar(structure: StructuredOutput, grammars: Grammars) -> str:
    field = f"structured_outputs.{structure.kind}"
    if not grammars.supported:
        raise InvalidRequestError(f"This model takes no {field}: {grammars.unsupported_reason}.")
    check_range(f"the length of {field}", len(structure.source), 1, MAX_GRAMMAR_CHARACTERS)
    check_unicode(field, [structure.source])
    try:
        if structure.kind == "json":
            grammar = LLMatcher.grammar_from_json_schema(structure.source, defaults=_JSON_STYLE)  # type: ignore[arg-type]
        elif structure.kind == "choice":
            choices = json.decode(structure.source, type=list[str])
            check_range(f"the number of choices in {field}", len(choices), 1, MAX_GRAMMAR_CHARACTERS)
            grammar = "start: " + " | ".join(json.encode(choice).decode() for choice in choices)
        else:
            grammar = grammar_from(structure.kind, structure.source)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} cannot be read: {error!s:.500}") from error
    matcher = grammars.matcher(grammar)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise InvalidRequestError(f"{field} does not compile: {matcher.get_error():.500}")
    return grammar
