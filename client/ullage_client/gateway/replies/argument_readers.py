"""Turns a call's arguments into JSON as they are generated, from each syntax that models write them in."""

import json
import re
from contextlib import suppress
from typing import Literal, Protocol

import msgspec

from ullage_client.gateway.replies.lenient_json import JsonRewriter, rewritten
from ullage_client.gateway.replies.markers import ARGUMENT_NAME, markers, tags_in
from ullage_client.gateway.tools.schema_shapes import ToolSchema, json_type
from ullage_protocol.replies.call_formats import CallFormat, JsonArguments, PythonArguments, TaggedArguments

_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}
_NUMBER_PADDING = re.compile(r"\A(?:\+|(-))?0*(?=[0-9])")


class ArgumentReader(Protocol):
    """Once it is whole, its outputs have joined to a JSON object. Until then they never parse."""

    @property
    def is_whole(self) -> bool: ...

    def read(self, text: str, position: int) -> int | None:
        """Read a little, and return where to go on. None if that takes more text."""

    def take_output(self) -> str: ...


def first_character(form: CallFormat) -> str:
    """That which follows a call's head, and so shows that the name in it is complete."""
    if isinstance(form.arguments, TaggedArguments):
        return "<"
    return "(" if isinstance(form.arguments, PythonArguments) else "{"


def argument_reader(form: CallFormat, parameters: ToolSchema) -> ArgumentReader:
    match form.arguments:
        case TaggedArguments() as syntax:
            return _TaggedReader(syntax, form.tail, parameters)
        case PythonArguments():
            return _PythonReader()
        case JsonArguments(quote) if quote:
            return _RawStringReader(quote)
    return JsonReader()


class JsonReader:
    """`rewriter` is one that has just read the opening brace of arguments inside another object."""

    def __init__(self, rewriter: JsonRewriter | None = None) -> None:
        self._json = rewriter or JsonRewriter()
        self._outer_depth = self._json.depth - 1 if rewriter else 0
        self._has_begun = rewriter is not None

    @property
    def is_whole(self) -> bool:
        return self._has_begun and self._json.depth == self._outer_depth

    def read(self, text: str, position: int) -> int | None:
        if not self._has_begun:
            if not text[position].isspace():
                self._has_begun = True
                self._json.read("{", 0)
            return position + 1
        return self._read_inside(text, position)

    def take_output(self) -> str:
        return self._json.take_output()

    def _read_inside(self, text: str, position: int) -> int | None:
        return self._json.read(text, position)

    def _write(self, text: str) -> None:
        position = 0
        while position < len(text):
            position = self._json.read(text, position)


class _PythonReader(JsonReader):
    def _read_inside(self, text: str, position: int) -> int | None:
        char = text[position]
        if self._json.is_in_string or char not in "=()":
            return self._json.read(text, position)
        in_json = {"=": ":", "(": "[", ")": "}" if self._json.depth == 1 else "]"}[char]
        return position + self._json.read(in_json, 0)


class _RawStringReader(JsonReader):
    def __init__(self, quote: str) -> None:
        super().__init__()
        self._quote = quote
        self._begun_quote = re.compile("|".join(re.escape(quote[:n]) + r"\Z" for n in range(1, len(quote))))
        self._is_raw = False

    def _read_inside(self, text: str, position: int) -> int | None:
        if self._json.is_in_string and not self._is_raw:
            return self._json.read(text, position)
        if text.startswith(self._quote, position):
            self._write('"')
            self._is_raw = not self._is_raw
            return position + len(self._quote)
        if self._begun_quote.match(text, position):
            return None
        if not self._is_raw:
            return self._json.read(text, position)
        end = text.find(self._quote[0], position + 1)
        end = len(text) if end < 0 else end
        self._write(_escaped(text[position:end]))
        return end


class _TaggedReader:
    """A string is streamed. Any other value is held until it ends, and then read as its schema says."""

    def __init__(self, syntax: TaggedArguments, tail: str, parameters: ToolSchema) -> None:
        self.is_whole = False
        self._syntax = syntax
        self._parameters = parameters
        ends = tags_in(tail)
        self._keys_or_ends = markers(syntax.key, *ends, name=ARGUMENT_NAME)
        # A value may hold its own closing tag, as XML does. Models that pad values can forget the tag.
        value_ends = [syntax.closing + following for following in (syntax.key, *ends)]
        self._value_ends = markers(
            *value_ends, *([syntax.key, tail] if syntax.padding else []), name=ARGUMENT_NAME
        )
        self._output = ["{"]
        self._has_member = False
        self._place: Literal["between", "padding", "value"] = "between"
        self._types: frozenset[str] = frozenset()
        self._is_raw = self._is_streaming = False
        self._value: list[str] = []

    def read(self, text: str, position: int) -> int | None:
        if self._place == "padding":
            self._place = "value"
            return position + (text[position] == self._syntax.padding)
        wanted = self._keys_or_ends if self._place == "between" else self._value_ends
        if (start := wanted.find(text, position)) > position:
            if self._place == "value":
                self._add_to_value(text[position:start])
            return start
        if (match := next(wanted.matches(text, position), None)) is None:
            return None
        if self._place == "value" and self._is_within_line(match):
            self._add_to_value(text[position])
            return position + 1
        if self._place == "value":
            self._end_value()
        elif match.lastindex:
            self._begin_value(match[match.lastindex].strip())
            return match.end()
        else:
            self._output.append("}")
            self.is_whole = True
        return position

    def take_output(self) -> str:
        output, self._output = "".join(self._output), []
        return output

    def _is_within_line(self, end: re.Match[str]) -> bool:
        """A string that lacks its closing tag is ended only by a key at the start of a line."""
        if not self._is_raw or not end.lastindex or end[0].startswith(self._syntax.closing.strip()):
            return False
        value = "".join(self._value)
        return (self._is_streaming or bool(value)) and not value.endswith(self._syntax.padding)

    def _begin_value(self, key: str) -> None:
        self._output.append(f'{", " * self._has_member}"{_escaped(key)}": ')
        shape = self._parameters.argument(key)
        self._types, self._is_raw = shape.types, shape.string is not None
        self._place, self._has_member, self._is_streaming = "padding", True, False

    def _add_to_value(self, text: str) -> None:
        self._value.append(text)
        if not self._is_raw:
            return
        value = "".join(self._value)
        settled = value.removesuffix(self._syntax.padding)
        if self._is_streaming or len(settled) > len("null"):
            self._output += ['"' * (not self._is_streaming), _escaped(settled)]
            self._value, self._is_streaming = [value[len(settled) :]], True

    def _end_value(self) -> None:
        value = "".join(self._value).removesuffix(self._syntax.padding)
        self._value, self._place = [], "between"
        if self._is_streaming:
            self._output.append(_escaped(value) + '"')
        elif self._is_raw:
            is_null = "null" in self._types and value in ("null", "None")
            self._output.append("null" if is_null else f'"{_escaped(value)}"')
        else:
            self._output.append(_typed(value, self._types))


def _typed(value: str, types: frozenset[str]) -> str:
    """As JSON if it reads as that, unless the schema would rather have a string."""
    text = value.strip()
    text = (rewritten(text) or text) if text.startswith(("{", "[")) else _FROM_PYTHON.get(text, text)
    if "string" not in types:
        text = text.lower() if "boolean" in types and text.lower() in ("true", "false") else text
        text = _NUMBER_PADDING.sub(r"\1", text) if "number" in types else text
    with suppress(msgspec.DecodeError, RecursionError):
        if json_type(msgspec.json.decode(text)) in types or "string" not in types:
            return text
    return f'"{_escaped(value)}"'


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
