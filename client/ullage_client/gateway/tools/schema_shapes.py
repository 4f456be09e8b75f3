"""Reads the simple shapes of JSON schema, which formats other than JSON must spell in their own way."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ullage_client.gateway.errors import FieldError
from ullage_client.gateway.tools.allowance import Allowance
from ullage_protocol.schemas import MAX_GRAMMAR_CHARACTERS, Schema, referenced_place, value_at

_MAX_DEPTH = 64  # of the references and branches that are followed for one value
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
_NAMED_TYPES = {name: name for name in (*_JSON_TYPES.values(), "null")} | {"integer": "number"}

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
    properties: dict[str, Any] = {}
    required: list[str] = []
    additional_properties: Any = True

    def __post_init__(self) -> None:
        _check_schemas(self.additional_properties, *self.properties.values())


class ArrayShape(Struct, rename="camel", forbid_unknown_fields=True):
    type: Any = None
    items: Any = True
    min_items: Count = 0
    max_items: Count | None = None

    def __post_init__(self) -> None:
        _check_schemas(self.items)


class ValueShape(Struct, frozen=True):
    types: frozenset[str] = frozenset()  # those that its schema names, with integers as numbers
    string: StringShape | None = None  # if it is a string, or perhaps null, that needs no quotes


Shape = TypeVar("Shape", StringShape, ObjectShape, ArrayShape)
T = TypeVar("T")


class BySchema(Generic[T]):
    """A mapping by identity. It keeps its keys alive, or a new object could take the `id` of one."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, T]] = {}

    def __contains__(self, schema: object) -> bool:
        return id(schema) in self._entries

    def __getitem__(self, schema: object) -> T:
        return self._entries[id(schema)][1]

    def __setitem__(self, schema: object, value: T) -> None:
        self._entries[id(schema)] = schema, value


class ToolSchema:
    """One tool's parameters. Each part's shape is worked out once, and charged to the request's allowance."""

    def __init__(self, root: Schema, allowance: Allowance) -> None:
        self.root = root
        self.allowance = allowance
        self._types: BySchema[frozenset[str]] = BySchema()
        self._values: BySchema[ValueShape] = BySchema()

    def argument(self, key: str) -> ValueShape:
        """For reading a reply, which cannot be refused: past the allowance, a new argument has no type."""
        try:
            return self.value(self._properties.get(key, self._members.get("additionalProperties")))
        except FieldError:
            return ValueShape()

    def value(self, schema: Any) -> ValueShape:
        if schema not in self._values:
            if (target := self.resolved(schema)) not in self._values:
                types = self._types_of(target)
                string = self._raw_string(target) if types - {"null"} == {"string"} else None
                self._values[target] = ValueShape(types, string)
            self._values[schema] = self._values[target]
        return self._values[schema]

    def resolved(self, schema: Any) -> Any:
        """The schema that a bare `$ref` stands for."""
        for _ in range(_MAX_DEPTH):
            self.allowance.spend()
            target = self._target(schema) if constraints_of(schema).keys() == {"$ref"} else None
            if not isinstance(target, dict):
                break
            schema = target
        return schema

    def shaped(self, schema: Any, shape: type[Shape]) -> Shape | None:
        """None if the schema says more than the shape can. The schemas in the shape are not copies."""
        keywords = constraints_of(schema)
        self.allowance.spend(scanned=sum(len(v) for v in keywords.values() if isinstance(v, list | dict)))
        try:
            return msgspec.convert(keywords, shape)
        except msgspec.ValidationError:
            return None

    @cached_property
    def alternatives(self) -> list[Any]:
        """The schemas of which the arguments must fit one."""
        root = self.root
        if "$ref" in root:
            root = self.resolved({key: value for key, value in root.items() if key != "type"})
        is_union = constraints_of(root).keys() - {"type"} == {"anyOf"} and _listed(root["anyOf"])
        return list(map(self.resolved, _listed(root["anyOf"]))) if is_union else [root]

    @cached_property
    def _members(self) -> Schema:
        return constraints_of(self.resolved(self.root))

    @cached_property
    def _properties(self) -> Schema:
        """Where alternatives share a key, it may be any of their schemas."""
        found: dict[str, list[Any]] = {}
        for each in self.alternatives:
            properties = constraints_of(each).get("properties")
            self.allowance.spend(scanned=len(properties) if isinstance(properties, dict) else 0)
            for key, schema in properties.items() if isinstance(properties, dict) else ():
                found.setdefault(key, []).append(schema)
        return {key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in found.items()}

    def _types_of(self, schema: Any, depth: int = 0) -> frozenset[str]:
        self.allowance.spend()
        if schema in self._types:
            return self._types[schema]
        if depth == _MAX_DEPTH or not (part := constraints_of(schema)):
            return frozenset()
        self._types[schema] = frozenset()  # all that a reference back to it adds
        names = _listed(part.get("type", []))
        values = [part["const"]] if "const" in part else _listed(part.get("enum", []))
        self.allowance.spend(len(names), scanned=len(values))
        named = {_NAMED_TYPES.get(name, "unknown") for name in names if isinstance(name, str)}
        found = set(map(json_type, values)) or named
        if not (types := found & named or found):
            branches = [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(part.get(key, []))]
            branches += [self._target(part)] if "$ref" in part else []
            types = {name for each in branches for name in self._types_of(each, depth + 1)}
        self._types[schema] = frozenset(types)
        return self._types[schema]

    def _raw_string(self, schema: Schema) -> StringShape | None:
        if constraints_of(schema).keys() == {"anyOf"}:
            branches = [each for each in _listed(schema["anyOf"]) if self._types_of(each) != {"null"}]
            schema = self.resolved(branches[0]) if len(branches) == 1 else schema
        choices = constraints_of(schema).get("enum")
        is_listable = not isinstance(choices, list) or len(choices) < _MAX_LISTED
        shape = self.shaped(schema, StringShape) if is_listable else None
        has_lengths = shape and (shape.min_length or shape.max_length is not None)
        return None if shape and has_lengths and shape.choices is not None else shape

    def _target(self, schema: Schema) -> Any:
        reference = schema["$ref"]
        self.allowance.spend(scanned=len(reference) if isinstance(reference, str) else 0)
        place = referenced_place(schema)
        return value_at(self.root, place) if place or reference == "#" else None


def tool_schemas(parameters: Mapping[str, Schema]) -> dict[str, ToolSchema]:
    """For reading all of one request's replies."""
    allowance = Allowance()
    return {name: ToolSchema(schema, allowance) for name, schema in parameters.items()}


def constraints_of(schema: Any) -> Schema:
    if not isinstance(schema, dict):
        return {}
    keys = schema if len(schema) < len(_CONSTRAINING) else _CONSTRAINING
    return {key: schema[key] for key in _CONSTRAINING.intersection(keys) if key in schema}


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


def _check_schemas(*values: object) -> None:
    if not all(isinstance(value, dict | bool) for value in values):
        raise ValueError("not a schema")


def _listed(value: Any) -> list[Any]:
    return value[:_MAX_LISTED] if isinstance(value, list) else [value]
