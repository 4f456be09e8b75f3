"""A conversation's sketch has the same shape, and a mark in the place of each thing that was said.

Rendering it shows what a template would leave out, however the template trims or quotes text.
"""

import re
from dataclasses import replace
from typing import Any

from ullage.serving.admission.conversations.dialect import THOUGHT, Conversation, Message

_MARK = re.compile(r"qz(\d{1,9})zq")


class Sketch:
    def __init__(self, conversation: Conversation) -> None:
        self._fields: list[str] = []  # by the number of each mark
        messages = [self._message(f"messages[{i}]", each) for i, each in enumerate(conversation.messages)]
        tools = conversation.tools and [
            self._tool(f"tools[{i}]", t) for i, t in enumerate(conversation.tools)
        ]
        self.conversation = replace(conversation, messages=messages, tools=tools)

    def left_out(self, prompt: str) -> str | None:
        """The first field of the request that `prompt` lacks."""
        found = set(map(int, _MARK.findall(prompt)))
        return next((field for number, field in enumerate(self._fields) if number not in found), None)

    def _mark(self, field: str) -> str:
        self._fields.append(field)
        return f"qz{len(self._fields) - 1}zq"

    def _message(self, field: str, message: Message) -> Message:
        sketched = message | {"content": self._content(f"{field}.content", message["content"])}
        if message.get(THOUGHT):
            sketched[THOUGHT] = "A thought."  # which of them a model is shown again is the template's choice
        if "tool_calls" in message:
            sketched["tool_calls"] = [
                self._call(f"{field}.tool_calls", call) for call in message["tool_calls"]
            ]
        return sketched

    def _content(self, field: str, content: Any) -> Any:
        if isinstance(content, str):
            return self._mark(field) if content.strip() else content
        return [
            part | {"text": self._content(field, part["text"])} if "text" in part else part
            for part in content
        ]

    def _call(self, field: str, call: Message) -> Message:
        mark = self._mark(field)
        arguments = {"key": mark} if isinstance(call["function"]["arguments"], dict) else mark
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _tool(self, field: str, tool: Message) -> Message:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(field, tool["function"])}
        return tool | {"name": self._mark(field)} if "name" in tool else tool
