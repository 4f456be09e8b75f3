"""Mends two slips that models make with a thought's tags. Each holds some text back, and changes its kind."""

from collections.abc import Callable, Iterator

from ullage_client.gateway.replies.call_parser import CallParser
from ullage_protocol.replies.thought_splitter import Part


class RepeatedOpening:
    """A model may open the thought that its template has opened already."""

    def __init__(self, opening: str) -> None:
        self._opening = opening
        self._held: str | None = ""  # None once the thought's start is known

    def mended(self, parts: list[Part], *, is_last: bool) -> Iterator[Part]:
        for kind, text in parts:
            if self._held is None or kind != "thought":
                yield from self._release()
                yield kind, text
                continue
            text = self._held + text
            words = text.lstrip()
            yield "thought", text[: len(text) - len(words)]
            self._held = words.removeprefix(self._opening)
            if words.startswith(self._opening):
                yield "tag", self._opening
                yield from self._release()
            elif not self._opening.startswith(words):
                yield from self._release()
        if is_last:
            yield from self._release()

    def _release(self) -> Iterator[Part]:
        held, self._held = self._held, None
        if held:
            yield "thought", held


class UnclosedThought:
    """A model may go from its thought straight to its calls. They are drafts if anything else follows."""

    def __init__(self, new_parser: Callable[[], CallParser]) -> None:
        self._new_parser = new_parser
        self._parser: CallParser | None = None  # of the current thought
        self._released_length = 0
        self._held: list[str] = []

    def mended(self, parts: list[Part], *, is_last: bool, interrupted: bool) -> Iterator[Part]:
        for kind, text in parts:
            if kind == "thought":
                yield "thought", self._before_calls(text)
            else:
                yield from (("thought", self._take_held()), (kind, text))
        if is_last and (rest := self._take_held()):
            yield "answer" if not interrupted and self._is_calls(rest) else "thought", rest

    def _before_calls(self, text: str) -> str:
        self._parser = self._parser or self._new_parser()
        self._parser.feed(text)
        self._held.append(text)
        if not (prose := self._parser.take()[0]):
            return ""
        held, length = "".join(self._held), prose[-1].offset + len(prose[-1].text) - self._released_length
        self._held, self._released_length = [held[length:]], self._released_length + length
        return held[:length]

    def _take_held(self) -> str:
        held = "".join(self._held)
        self._parser, self._released_length, self._held = None, 0, []
        return held

    def _is_calls(self, text: str) -> bool:
        parser = self._new_parser()
        parser.feed(text)
        parser.end(interrupted=False)
        return parser.whole_count > 0 and not parser.cut_short and not parser.take()[0]
