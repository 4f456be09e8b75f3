"""Tells a reply's thoughts from its answer, in linear time. How the text is chunked cannot matter."""

import re
from collections import deque
from collections.abc import Container
from typing import Literal

from ullage_protocol.replies.thought_formats import ThoughtFormat, ThoughtState

Kind = Literal["thought", "answer", "tag", "space"]  # "space" lies between two of the others
Part = tuple[Kind, str]

_Place = Literal["between", "thought", "answer", "tagged answer"]
_FIRST_PLACES: dict[ThoughtState, _Place] = {"open": "thought", "undecided": "between", "closed": "answer"}
_SPACE = re.compile(r"[ \t\r\n]+")
# A header of gpt-oss's has a channel, and perhaps a recipient and a type of content, in any order.
_HEADER_CLOSING = "<|message|>"
_MAX_HEADER_CHARACTERS = 256
_CALLED_FUNCTION = re.compile(r"to=functions\.([\w.-]++).", re.DOTALL)
_NOT_FOR_THE_USER = re.compile(r"<\|channel\|>\s*analysis|\bto=")


class ThoughtSplitter:
    """The parts that it returns join to the text that it was fed. A tag within the answer is only text.

    A message to one of `tools`, or to any function if that is None, is an answer along with its header.
    """

    def __init__(self, form: ThoughtFormat, state: ThoughtState, tools: Container[str] | None = None) -> None:
        self._tools = tools
        self.place = _FIRST_PLACES[state]
        self.partial_tag = ""  # the end of the text, held back until it is known to be a tag or not
        self._form = form
        self._space: list[str] = []
        self._follows_tag = False

    def feed(self, text: str) -> list[Part]:
        text, self.partial_tag = self.partial_tag + text, ""
        parts: list[Part] = []
        position = 0
        while position < len(text):
            read = self._read_between if self.place == "between" else self._read_inside
            position = read(text, position, parts)
        return [part for part in parts if part[1]]

    def end(self, *, interrupted: bool) -> list[Part]:
        """`interrupted` says that something other than the model may have ended the reply."""
        rest, self.partial_tag = self.partial_tag, ""
        parts: list[Part] = []
        is_markup = not rest[:1].isalpha() or rest.startswith(self._form.header_openings)
        if interrupted and len(rest) > 1 and is_markup:
            parts += [("space", self._take_space()), ("tag", rest)]
        else:
            if self.place == "between":
                self._begin_answer(parts)
            parts.append(("thought" if self.place == "thought" else "answer", rest))
        return [part for part in parts if part[1]]

    def _read_between(self, text: str, position: int, parts: list[Part]) -> int:
        if space := _SPACE.match(text, position):
            self._space.append(space[0])
            return space.end()
        form = self._form
        if text.startswith(form.header_openings, position):
            return self._read_header(text, position, parts)
        tags = [tag for tag in (form.opening, form.message_opening, *form.answer_openings) if tag]
        if tag := next((tag for tag in tags if text.startswith(tag, position)), None):
            parts += [("space", self._take_space()), ("tag", tag)]
            self._follows_tag = True
            if tag != form.message_opening:
                self.place = "thought" if tag == form.opening else "tagged answer"
            return position + len(tag)
        if any(
            tag.startswith(text[position : position + len(tag)]) for tag in (*tags, *form.header_openings)
        ):
            self.partial_tag = text[position:]
            return len(text)
        self._begin_answer(parts)
        return position

    def _read_header(self, text: str, position: int, parts: list[Part]) -> int:
        start, closing, _ = text[position : position + _MAX_HEADER_CHARACTERS].partition(_HEADER_CLOSING)
        called = _CALLED_FUNCTION.search(header := start + closing)
        is_call = called and (self._tools is None or called[1] in self._tools)
        if is_call or (not closing and len(header) == _MAX_HEADER_CHARACTERS):
            self._begin_answer(parts)
            return position
        if not closing:
            self.partial_tag = header
        else:
            parts += [("space", self._take_space()), ("tag", header)]
            self._follows_tag = True
            self.place = "thought" if _NOT_FOR_THE_USER.search(header) else "tagged answer"
        return position + len(header)

    def _read_inside(self, text: str, position: int, parts: list[Part]) -> int:
        if self.place == "answer":
            parts.append(("answer", text[position:]))
            return len(text)
        kind: Kind = "thought" if self.place == "thought" else "answer"
        closing = self._form.closing if kind == "thought" else self._form.answer_closing
        if (end := text.find(closing, position)) >= 0:
            parts += [(kind, text[position:end]), ("tag", closing)]
            self.place, self._follows_tag = "between", True
            return end + len(closing)
        end = text.find(closing[0], max(position, len(text) - len(closing)))
        while end >= 0 and not closing.startswith(text[end:]):
            end = text.find(closing[0], end + 1)
        end = len(text) if end < 0 else end
        parts.append((kind, text[position:end]))
        self.partial_tag = text[end:]
        return len(text)

    def _begin_answer(self, parts: list[Part]) -> None:
        space = self._take_space()
        kept = space.lstrip(self._form.spacing) if self._follows_tag else space
        parts += [("space", space[: len(space) - len(kept)]), ("answer", kept)]
        self.place = "answer"

    def _take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space


class ThoughtCounter:
    """Counts the tokens between a thought's tags, which may themselves take several tokens each."""

    def __init__(self, form: ThoughtFormat, state: ThoughtState) -> None:
        self.splitter = ThoughtSplitter(form, state)
        self.count = 0
        self._doubtful: deque[int] = deque()  # the lengths of the last tokens, which may be the closing tag

    @property
    def is_thinking(self) -> bool:
        return self.splitter.place == "thought"

    @property
    def highest_count(self) -> int:
        """What `count` becomes if the thought turns out not to be closing."""
        return self.count + len(self._doubtful)

    def push(self, token_text: str) -> list[Part]:
        was_thinking = self.is_thinking
        parts = self.splitter.feed(token_text)
        if was_thinking and not self.is_thinking:
            self.count += parts[0][0] == "thought"
            self._doubtful.clear()
        elif was_thinking and not token_text:
            self.count += 1
        elif was_thinking:
            self._doubtful.append(len(token_text))
            while sum(self._doubtful) > len(self.splitter.partial_tag):
                self._doubtful.popleft()
                self.count += 1
        return parts
