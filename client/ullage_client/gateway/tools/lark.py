"""Writes the rules of a grammar for llguidance, within the limit on its size."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from ullage_client.gateway.errors import FieldError
from ullage_client.gateway.tools.schema_shapes import ToolSchema
from ullage_protocol.schemas import (
    MAX_GRAMMAR_CHARACTERS,
    OR_TEXT_GRAMMAR_HEADER,
    TOOL_GRAMMAR_HEADER,
    Place,
    Schema,
    referenced_place,
    subschemas,
    value_at,
)

# Free whitespace lets a weak model pad for ever.
_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# After a tag, llguidance sees at once that the negation of this is empty. With `.*` it tries every length.
_ANY_BYTES = r"~/[^\s\S]/"


class Lark:
    """Its methods return expressions. Where markup is a special token, that token is what they allow."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special_tokens = special_tokens
        self._special = re.compile(f"({'|'.join(map(re.escape, special_tokens)) or '(?!)'})")
        self._names: dict[str, str] = {}  # by the rule's body
        self._lines: list[str] = []
        self._length = len(OR_TEXT_GRAMMAR_HEADER)
        self._name_count = 0
        self._is_lenient = False

    def grammar(self, start: str, header: str = TOOL_GRAMMAR_HEADER) -> str:
        self.define("start", start)
        return header + "\n".join(self._lines)

    def attempt(self, write: Callable[[], str], room: int) -> tuple[str, int] | None:
        """An expression that is wanted but not needed, and how much of `room` its rules took.

        Its schemas' unsupported keywords are ignored. If it cannot be written, it leaves nothing behind.
        """
        line_count, name_count, length = len(self._lines), len(self._names), self._length
        self._is_lenient = True
        with suppress(FieldError):
            expression = write()
            if (used := self._length - length + len(expression)) <= room:
                self._is_lenient = False
                return expression, used
        self._is_lenient, self._length = False, length
        del self._lines[line_count:]
        while len(self._names) > name_count:
            self._names.popitem()
        return None

    def new_name(self, prefix: str = "r") -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._length += len(self._lines[-1]) + 1
        if self._length > MAX_GRAMMAR_CHARACTERS:
            raise too_large(self._length)

    def rule(self, body: str, prefix: str = "r") -> str:
        if body not in self._names:
            self._names[body] = self.new_name(prefix)
            self.define(self._names[body], body)
        return self._names[body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def markup(self, text: str) -> str:
        parts = filter(None, self._special.split(text))
        ids = self._special_tokens
        return " ".join(f"<[{ids[part]}]>" if part in ids else quoted(part) for part in parts)

    def text_before(self, text: str, markup: str) -> str:
        """A terminal and then markup, as one lexeme, or the text would swallow the markup's start."""
        plain, *_ = self._special.split(markup)
        lexeme = self.terminal(f"({text}) {quoted(plain)}" if plain else text)
        return f"{lexeme} {self.markup(markup.removeprefix(plain))}"

    def text_without(self, tags: Iterable[str], count: str = "*") -> str:
        holds_tag = f"/(?s:.*)/ ({' | '.join(map(quoted, tags))}) {self.terminal(_ANY_BYTES)}"
        return self.terminal(f"/(?s:.{count})/ & ~({holds_tag})")

    def json(self, schema: Schema, title: str) -> str:
        """If the schema is refused, the error calls it by `title`."""
        options = _FIXED_SPACING | ({"lenient": True} if self._is_lenient else {})
        titled = schema | {"x-guidance": options, "title": title}
        return self.rule(f"%json {json.dumps(titled, separators=(',', ':'))}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark takes no raw DEL


def standalone(part: Any, tool: ToolSchema) -> Schema:
    """A copy of a part of a tool's schema, with all that it refers to as its own definitions."""
    result: Schema = msgspec.to_builtins(part) if isinstance(part, dict) else {"allOf": [part]}
    definitions: dict[str, Any] = {}
    names: dict[Place, str] = {}
    unread, length = [result], 0
    while unread:
        # It is read in Python, and may be nothing but small schemas.
        tool.allowance.spend(len(msgspec.json.encode(unread[-1])) // len('{"a":{}}'))
        for _, schema in list(subschemas(unread.pop(), follow_references=False)):
            place = referenced_place(schema)
            if not (place or schema.get("$ref") == "#") or (target := value_at(tool.root, place)) is None:
                continue
            if place not in names:
                names[place] = f"{len(names)}{re.sub('[^A-Za-z]', '', place[-1] if place else '')}"
                encoded = msgspec.json.encode(target)
                if (length := length + len(encoded)) > MAX_GRAMMAR_CHARACTERS:
                    raise too_large(length)
                definitions[names[place]] = msgspec.json.decode(encoded)
                unread.append(definitions[names[place]])
            schema["$ref"] = f"#/$defs/{names[place]}"
    return result | {"$defs": definitions} if definitions else result


def too_large(length: int) -> FieldError:
    return FieldError(
        "tools",
        f"Without their descriptions, the schemas in `tools` come to {length} characters or more, but calls "
        f"can be forced for at most {MAX_GRAMMAR_CHARACTERS}. Send fewer tools, or name one in "
        "`tool_choice`.",
    )
