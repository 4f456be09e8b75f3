"""The parts of a JSON schema, and the removal of those that do not constrain a reply."""

from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

import msgspec

Schema = dict[str, Any]
Place = tuple[str, ...]  # the keys and indices that lead from the root to a value

MAX_GRAMMAR_CHARACTERS = 65_536
_MOST_SUBSCHEMAS = MAX_GRAMMAR_CHARACTERS // len("{},")  # a schema with more is too long in any case

# The first line of a grammar that the gateway wrote. Its errors are about the schemas in it, by their titles.
TOOL_GRAMMAR_HEADER = "// tools\n"
OR_TEXT_GRAMMAR_HEADER = TOOL_GRAMMAR_HEADER + "// or text\n"  # see `StructuredOutput.allows_text`

DEFINITIONS = frozenset({"$defs", "definitions"})
HOLD_NAMED_SCHEMAS = DEFINITIONS | {"properties", "patternProperties"}
HOLD_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf"}
)
_ANNOTATIONS = frozenset(
    {
        "$comment",
        "default",
        "deprecated",
        "description",
        "example",
        "examples",
        "markdownDescription",
        "title",
    }
)


def constraining_part(schema: Any) -> Any:
    """Descriptions are most of a schema, and would count toward the limit on a grammar's size."""
    schema = msgspec.to_builtins(schema)  # a copy
    for _, part in islice(subschemas(schema), _MOST_SUBSCHEMAS):
        for keyword in [keyword for keyword, value in part.items() if _allows_all(keyword, value)]:
            del part[keyword]
    return schema


def subschemas(root: Any, *, follow_references: bool = True) -> Iterator[tuple[Place, Schema]]:
    """Each schema in `root` that is an object, once, and a definition after the first reference to it.

    The caller may remove keywords from the schema that it is given.
    """
    stack: list[Iterator[tuple[Place, Any]]] = [iter([((), root)])]
    seen: set[int] = set()
    while stack:
        if (found := next(stack[-1], None)) is None:
            stack.pop()
        elif isinstance(found[1], dict) and id(found[1]) not in seen:
            seen.add(id(found[1]))
            yield found
            stack.append(_children(root if follow_references else None, *found))


def referenced_place(schema: Schema) -> Place:
    """Where its `$ref` points within the same document, or else the root."""
    reference = schema.get("$ref")
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return ()
    return tuple(name.replace("~1", "/").replace("~0", "~") for name in unquote(reference[2:]).split("/"))


def _allows_all(keyword: str, value: Any) -> bool:
    """llguidance refuses these two keywords whatever their values, and Zod writes one for every record."""
    if keyword == "propertyNames" and isinstance(value, dict):
        return all(item == ("type", "string") or item[0] in _ANNOTATIONS for item in value.items())
    return keyword in _ANNOTATIONS or (keyword, value) in (("propertyNames", True), ("uniqueItems", False))


def _children(root: Schema | None, place: Place, schema: Schema) -> Iterator[tuple[Place, Any]]:
    if target := referenced_place(schema):  # it can be under any key, such as OpenAPI's `components`
        yield target, value_at(root, target)
    for keyword, value in sorted(schema.items(), key=lambda item: item[0] in DEFINITIONS):
        if keyword in HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            yield from (((*place, keyword, name), part) for name, part in value.items())
        elif keyword in HOLD_SCHEMAS and isinstance(value, list):
            yield from (((*place, keyword, str(index)), part) for index, part in enumerate(value))
        elif keyword in HOLD_SCHEMAS:
            yield (*place, keyword), value


def value_at(root: Any, place: Place) -> Any:
    for name in place:
        root = root.get(name) if isinstance(root, dict) else None
    return root
