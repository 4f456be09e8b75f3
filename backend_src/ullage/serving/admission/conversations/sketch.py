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
        self._mark_count = 0
        messages = list(map(self._message, conversation.messages))
        tools = conversation.tools and list(map(self._tool, conversation.tools))
        self.conversation = replace(conversation, messages=messages, tools=tools)

    def is_whole_in(self, prompt: str) -> bool:
        return set(map(int, _MARK.findall(prompt))).issuperset(range(self._mark_count))

    def _mark(self) -> str:
        self._mark_count += 1
        return f"qz{self._mark_count - 1}zq"

    def _message(self, message: Message) -> Message:
        sketched = message | {"content": self._content(message["content"])}
        if message.get(THOUGHT):
            sketched[THOUGHT] = "A thought."  # which of them a model is shown again is the template's choice
        if "tool_calls" in message:
            sketched["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return sketched

    def _content(self, content: Any) -> Any:
        if isinstance(content, str):
            return self._mark() if content.strip() else content
        return [part | {"text": self._content(part["text"])} if "text" in part else part for part in content]

    def _call(self, call: Message) -> Message:
        mark = self._mark()
        arguments = {"key": mark} if isinstance(call["function"]["arguments"], dict) else mark
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _tool(self, tool: Message) -> Message:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(tool["function"])}
        return tool | {"name": self._mark()} if "name" in tool else tool
