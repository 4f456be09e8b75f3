"""Reads the simple shapes of JSON schema, which formats other than JSON must spell in their own way."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ullage_protocol.schemas import MAX_GRAMMAR_CHARACTERS, Schema, referenced_place, value_at

_MAX_SCHEMAS_FOLLOWED = 64  # for one value
_MAX_LISTED = MAX_GRAMMAR_CHARACTERS // len('"a",')  # a reply is read by schemas of any size
_CONSTRAINING = frozenset(
    """
    $dynamicRef $recursiveRef $ref additionalItems additionalProperties allOf anyOf const contains
    dependencies dependentRequired dependentSchemas else enum exclusiveMaximum exclusiveMinimum format if
    items maxContains maxItems maxLength maxProperties maximum minContains minItems minLength minProperties
    minimum multipleOf not oneOf pattern patternProperties prefixItems properties propertyNames required then
    type unevaluatedItems unevaluatedProperties uniqueItems
    """.split()  # noqa: SIM905
)
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}

Count = Annotated[int, Meta(ge=0, le=10**6)]


class StringShape(Struct, rename="camel", forbid_unknown_fields=True):
    type: Any = None
    min_length: Count = 0
    max_length: Count | None = None
    enum: list[str | None] | None = None
    const: str | UnsetType = UNSET

    @property
    def choices(self) -> list[str] | None:
        if self.const is not UNSET:
            return [self.const]
        return None if self.enum is None else [choice for choice in self.enum if choice is not None]


class ObjectShape(Struct, rename="camel", forbid_unknown_fields=True):
    type: Any = None
    properties: dict[str, dict[str, Any] | bool] = {}
    required: list[str] = []
    additional_properties: dict[str, Any] | bool = True


class ArrayShape(Struct, rename="camel", forbid_unknown_fields=True):
    type: Any = None
    items: dict[str, Any] | bool = True
    min_items: Count = 0
    max_items: Count | None = None


Shape = TypeVar("Shape", StringShape, ObjectShape, ArrayShape)


def constraints_of(schema: Any) -> Schema:
    return {key: schema[key] for key in _CONSTRAINING if key in schema} if isinstance(schema, dict) else {}


def shaped(schema: Schema, shape: type[Shape]) -> Shape | None:
    """None if the schema says more than the shape can."""
    try:
        return msgspec.convert(constraints_of(schema), shape)
    except msgspec.ValidationError:
        return None


def resolved(schema: Any, root: Schema) -> Any:
    """The schema that a bare `$ref` stands for."""
    for _ in range(_MAX_SCHEMAS_FOLLOWED):
        if constraints_of(schema).keys() != {"$ref"} or not isinstance(target := _target(schema, root), dict):
            break
        schema = target
    return schema


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


def json_types(schema: Any, root: Schema) -> frozenset[str]:
    """The types that the schema names, with integers as numbers. Empty if it names none."""
    types: set[str] = set()
    unread = [schema]
    for _ in range(_MAX_SCHEMAS_FOLLOWED):
        if not unread:
            break
        part = constraints_of(unread.pop())
        named = {name for name in _listed(part.get("type", [])) if isinstance(name, str)}
        named = {"number" if name == "integer" else name for name in named}
        values = [part["const"]] if "const" in part else _listed(part.get("enum", []))
        if found := set(map(json_type, values)) or named:
            types |= found & named or found
        else:
            unread += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(part.get(key, []))]
            unread += [_target(part, root)] if "$ref" in part else []
    return frozenset(types)


def raw_string(schema: Any, root: Schema) -> StringShape | None:
    """Its shape, if the value is a string, or perhaps null, that a grammar can constrain without quotes."""
    if json_types(schema, root) - {"null"} != {"string"}:
        return None
    schema = resolved(schema, root)
    if constraints_of(schema).keys() == {"anyOf"}:
        branches = [each for each in _listed(schema["anyOf"]) if json_types(each, root) != {"null"}]
        schema = resolved(branches[0], root) if len(branches) == 1 else schema
    is_listable = len(_listed(constraints_of(schema).get("enum"))) < _MAX_LISTED
    shape = shaped(schema, StringShape) if is_listable else None
    has_lengths = shape and (shape.min_length or shape.max_length is not None)
    return None if shape and has_lengths and shape.choices is not None else shape


def _target(schema: Schema, root: Schema) -> Any:
    place = referenced_place(schema)
    return value_at(root, place) if place or schema["$ref"] == "#" else None


def _listed(value: Any) -> list[Any]:
    return value[:_MAX_LISTED] if isinstance(value, list) else [value]
