"""The grammar of a call's arguments, in each syntax. What a syntax cannot spell is written as JSON."""

import re
from collections.abc import Iterator
from typing import Any

from ullage_client.gateway.errors import FieldError
from ullage_client.gateway.replies.markers import ARGUMENT_NAME, tags_in
from ullage_client.gateway.tools.lark import Lark, quoted, standalone
from ullage_client.gateway.tools.schema_shapes import (
    ArrayShape,
    BySchema,
    ObjectShape,
    StringShape,
    ToolSchema,
    constraints_of,
)
from ullage_protocol.replies.call_formats import CallFormat, JsonArguments, PythonArguments, TaggedArguments

_BARE_KEY = r"[A-Za-z_][A-Za-z0-9_-]{0,63}"
_ANY_KEY = r"""[^\x00-\x20"'<>\\][^\x00-\x1f"'<>\\]{0,63}"""
_ANY_VALUE = {
    "anyOf": [{"type": name} for name in ("string", "number", "boolean", "null", "array", "object")]
}


def argument_grammar(lark: Lark, form: CallFormat, tool: ToolSchema, title: str) -> str:
    match form.arguments:
        case TaggedArguments() as syntax:
            return _Tagged(lark, tool, title, syntax, form.tail).arguments()
        case PythonArguments():
            return f'"(" {_Python(lark, tool, title).arguments()} ")"'
        case JsonArguments(quote) if quote:
            return lark.rule(" | ".join(map(_RawStrings(lark, tool, title, quote).value, tool.alternatives)))
    return lark.json(tool.root, title)


class _Syntax:
    separator = ""

    def __init__(self, lark: Lark, tool: ToolSchema, title: str) -> None:
        self._lark = lark
        self._tool = tool
        self._title = title

    def member(self, key: str | None, schema: Any) -> str:
        """A key of None is any key."""
        raise NotImplementedError

    def arguments(self) -> str:
        written = list(map(self._object, self._tool.alternatives))
        if len(written) == 1 or not any(written):
            return written[0]
        return self._lark.rule(" | ".join(filter(None, written))) + ("" if all(written) else "?")

    def _object(self, schema: Any) -> str:
        if (shape := self._tool.shaped(schema, ObjectShape)) is None:
            raise FieldError(
                "tools",
                f"This model writes each argument by itself, so the schema of {self._title} can be enforced "
                "only if its top level has just `properties`, `required` and `additionalProperties`, or is "
                "an `anyOf` of such. Move the rest into a property.",
            )
        return self._members(shape)

    def _members(self, shape: ObjectShape, *, sort: bool = False) -> str:
        separator, required = self._lark.markup(self.separator), set(shape.required)
        schemas = shape.properties | {
            key: shape.additional_properties for key in shape.required if key not in shape.properties
        }
        if not schemas and shape.additional_properties is not False:
            member = self._lark.rule(self.member(None, shape.additional_properties))
            return f"({member} ({separator} {member})*)?"
        self._tool.allowance.spend(len(schemas))
        written, may_be_empty = "", True  # `written` has at least one member
        for key in sorted(schemas, key=str.lower) if sort else schemas:
            if schemas[key] is False and key not in required:
                continue
            member = self._lark.rule(self.member(key, schemas[key]))
            following = f"{written} ({separator} {member}){'' if key in required else '?'}"
            if may_be_empty:
                following = self._lark.rule(f"{following} | {member}") if written else member
            written, may_be_empty = following, may_be_empty and key not in required
        return f"{written}?" if written and may_be_empty else written

    def _json(self, schema: Any, key: str | None) -> str:
        title = f"`{key}` in {self._title}" if key else self._title
        return self._lark.json(standalone(schema, self._tool), title)

    def _raw_text(self, shape: StringShape, excluded: list[str]) -> str:
        if shape.choices is None:
            most = "" if shape.max_length is None else shape.max_length
            is_free = not shape.min_length and shape.max_length is None
            return self._lark.text_without(excluded, "*" if is_free else f"{{{shape.min_length},{most}}}")
        self._tool.allowance.spend(len(shape.choices), scanned=sum(map(len, shape.choices)))
        if not (choices := [each for each in shape.choices if not any(tag in each for tag in excluded)]):
            raise FieldError(
                "tools", f"The schema of {self._title} has a string that this model cannot write."
            )
        return " | ".join(map(quoted, choices))


class _Tagged(_Syntax):
    def __init__(self, lark: Lark, tool: ToolSchema, title: str, syntax: TaggedArguments, tail: str) -> None:
        super().__init__(lark, tool, title)
        self._syntax = syntax
        self._value_ends = [syntax.closing.strip()]
        if syntax.padding:
            self._value_ends += [syntax.key.partition("NAME")[0], tags_in(tail)[0]]

    def member(self, key: str | None, schema: Any) -> str:
        lark, syntax = self._lark, self._syntax
        if key is not None and not (re.fullmatch(ARGUMENT_NAME, key) and key == key.strip()):
            raise FieldError(
                "tools", f"This model cannot write the argument {key[:100]!r} of {self._title}. Rename it."
            )
        before, _, after = syntax.key.partition("NAME")
        name = f"/{_ANY_KEY}/" if key is None else quoted(key)
        head, closing = (
            f"{lark.markup(before)} {name} {lark.markup(after + syntax.padding)}",
            syntax.padding + syntax.closing,
        )
        value = self._tool.value(schema)
        shape = value.string if schema is False or constraints_of(schema) else StringShape()
        if shape is None:
            return f"{head} {self._json(schema, key)} {lark.markup(closing)}"
        text = self._raw_text(shape, self._value_ends) + ' | "null"' * ("null" in value.types)
        return f"{head} {lark.text_before(text, closing)}"


class _Python(_Syntax):
    separator = ", "

    def member(self, key: str | None, schema: Any) -> str:
        return f'{_key(key)} "=" {self._json(schema, key)}'


class _RawStrings(_Syntax):
    separator = ","

    def __init__(self, lark: Lark, tool: ToolSchema, title: str, quote: str) -> None:
        super().__init__(lark, tool, title)
        self._quote = quote
        self._rules: BySchema[str] = BySchema()  # a schema may hold itself

    def member(self, key: str | None, schema: Any) -> str:
        return f'{_key(key)} ":" {self.value(schema, key)}'

    def value(self, schema: Any, key: str | None = None) -> str:
        schema = self._tool.resolved(schema)
        if schema is True or (isinstance(schema, dict) and not constraints_of(schema)):
            schema = _ANY_VALUE
        if schema not in self._rules:
            name = self._rules[schema] = self._lark.new_name()
            self._lark.define(name, " | ".join(self._alternatives(schema, key)))
        return self._rules[schema]

    def _alternatives(self, schema: Any, key: str | None) -> Iterator[str]:
        lark, keywords, value = self._lark, constraints_of(schema), self._tool.value(schema)
        types = value.types
        kind = next(iter(types - {"null"})) if len(types - {"null"}) == 1 else None
        if keywords.keys() == {"anyOf"} and isinstance(branches := keywords["anyOf"], list) and branches:
            yield from (self.value(branch, key) for branch in branches)
            return
        if string := value.string:
            text = lark.text_before(self._raw_text(string, [self._quote]), self._quote)
            yield f"{lark.markup(self._quote)} {text}"
        elif kind == "object" and (members := self._tool.shaped(schema, ObjectShape)):
            yield f'"{{" {self._members(members, sort=True)} "}}"'
        elif kind == "array" and (array := self._tool.shaped(schema, ArrayShape)) and _has_room(array):
            item, most = self.value(array.items, key), "" if array.max_items is None else array.max_items - 1
            others = f'("," {item}){{{max(array.min_items - 1, 0)},{most}}}' if most != 0 else ""
            yield f'"[" ({item} {others}){"" if array.min_items else "?"} "]"'
        else:
            yield self._json(schema, key)
            return
        if "null" in types:
            yield '"null"'


def _has_room(array: ArrayShape) -> bool:
    return array.items is not False and (
        array.max_items is None or array.max_items >= max(array.min_items, 1)
    )


def _key(key: str | None) -> str:
    if key is None:
        return f'/{_BARE_KEY}|"{_ANY_KEY}"/'
    return quoted(key if re.fullmatch(_BARE_KEY, key) else quoted(key))
