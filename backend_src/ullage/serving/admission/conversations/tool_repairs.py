"""Rewritings of tools' schemas, for templates that take only some."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ullage.serving.admission.conversations.dialect import Conversation, Dialect, Message

_NO_PARAMETERS = {"type": "object", "properties": {}}


def complete_tools(conversation: Conversation, _: Dialect) -> Conversation:
    return _with_parameters(conversation, lambda parameters: parameters)


def defaults_as_text(conversation: Conversation, _: Dialect) -> Conversation:
    """gpt-oss adds the default of a choice to a string."""

    def changed(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(changed, schema))
        if not isinstance(schema, dict):
            return schema
        is_choice = any(isinstance(schema.get(key), list) for key in ("enum", "oneOf"))
        default = {"default": _text(schema["default"])} if is_choice and "default" in schema else {}
        return {key: changed(value) for key, value in schema.items()} | default

    return _with_parameters(conversation, changed)


def schemas_as_descriptions(conversation: Conversation, _: Dialect) -> Conversation:
    """Each parameter has one plain type, and its whole schema as its description."""

    def described(schema: Any) -> Message:
        kind = schema.get("type") if isinstance(schema, dict) else None
        return {"type": kind if isinstance(kind, str) else "any", "description": _text(schema)}

    def changed(parameters: Message) -> Message:
        properties, required = parameters["properties"], parameters.get("required")
        named = properties.items() if isinstance(properties, dict) else ()
        return parameters | {
            "type": "object",
            "properties": {name: described(schema) for name, schema in named},
            "required": required if isinstance(required, list) else [],
        }

    return _with_parameters(conversation, changed)


def function_of(tool: Message) -> Message:
    function = tool.get("function")
    return function if isinstance(function, dict) else tool


def _with_parameters(conversation: Conversation, change: Callable[[Message], Message]) -> Conversation:
    """Every tool also gets a type, a description and parameters."""

    def completed(function: Message) -> Message:
        parameters = function.get("parameters")
        return function | {
            "description": function.get("description") or "",
            "parameters": change(_NO_PARAMETERS | (parameters if isinstance(parameters, dict) else {})),
        }

    tools = [
        {"type": "function", "function": completed(function_of(tool))} for tool in conversation.tools or ()
    ]
    return replace(conversation, tools=tools or conversation.tools)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
