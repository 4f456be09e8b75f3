"""Keeps a request's text from becoming special tokens, whatever a template does to it.

A token that is spelt whole gets a mark inside it. But a template may also make one, by cutting a text, by
joining two, or by putting a key in brackets. So the request is rendered again with a mark in every piece
that could be a part of one. If that takes a token away, it is this rendering that the model gets.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from random import choices
from typing import Any

from ullage.messages.errors import InvalidRequestError
from ullage.serving.admission.conversations.dialect import THOUGHT, Conversation
from ullage.serving.tokenizer import ESCAPE, Tokenizer

MAX_MARKED_BRACKETS = 262_144  # each one makes the prompt longer by a mark

# Digits pass through `repr`, `tojson` and `upper` unchanged. With only one 9, two marks cannot overlap.
_USUAL_MARK = "90417263"
_FEW_LETTERS = re.compile(r"(?:[\W_]*+[^\W_]){1,64}+[\W_]*+")
_PUNCTUATION = re.compile(r"[^\w\s]")
_CHOOSING_KEYS = frozenset({"role", "type"})  # a template may mean to make a token of these keys' values
_KNOWN_KEYS = frozenset(
    {
        *_CHOOSING_KEYS, THOUGHT, "arguments", "content", "description", "function", "id", "name",
        "parameters", "text", "tool_call_id", "tool_calls",
    }
)  # fmt: skip


@dataclass(frozen=True)
class Marked:
    conversation: Conversation  # with the mark inside each special token that it spells
    mark: str


class Escaper:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        spellings = tokenizer.control_spellings
        punctuation = list(filter(None, map(_PUNCTUATION.findall, spellings)))
        self._openings = {found[0] for found in punctuation}
        self._closings = {found[-1] for found in punctuation}
        self._names = set(map(_letters, spellings))
        self._known_words = _KNOWN_KEYS | set(re.findall(r"\w+", tokenizer.control_pattern.sub("", template)))

    def marked(self, given: Conversation) -> Marked:
        mark, everything = _USUAL_MARK, repr(given)
        while mark in everything:
            mark = "9" + "".join(choices("012345678", k=len(mark)))
        return Marked(
            _with_texts(given, lambda text, _: self._tokenizer.escape_special_tokens(text, mark)), mark
        )

    def prompt(self, marked: Marked, render: Callable[[Conversation], str]) -> str:
        """What `render` makes of the conversation, with no special token that came from its text."""
        prompt = render(marked.conversation)
        if self._has_forged_token(prompt, marked, render):
            everything = repr(marked.conversation)
            if sum(map(everything.count, self._openings | self._closings)) > MAX_MARKED_BRACKETS:
                raise InvalidRequestError(
                    "The model's chat template would make a special token of text in this conversation, "
                    f"which has more than {MAX_MARKED_BRACKETS} brackets to escape. Send fewer."
                )
            prompt = render(self._in_pieces(marked.conversation, marked.mark))
        return prompt.replace(marked.mark, ESCAPE)

    def _has_forged_token(self, prompt: str, marked: Marked, render: Callable[[Conversation], str]) -> bool:
        harmless = self._in_pieces(marked.conversation, "0")
        if harmless == marked.conversation:
            return False
        find = self._tokenizer.control_pattern.findall
        try:
            return bool(Counter(find(prompt)) - Counter(find(render(harmless))))
        except InvalidRequestError:
            return True  # nothing shows that the tokens are the template's own

    def _in_pieces(self, conversation: Conversation, mark: str) -> Conversation:
        choosing_keys: Collection[str | None] = _CHOOSING_KEYS | conversation.variables.keys()

        def broken(text: str, key: str | None) -> str:
            is_word = key in choosing_keys or text in self._known_words
            if not is_word and _FEW_LETTERS.fullmatch(text) and _letters(text) in self._names:
                text += mark
            for opening in self._openings:
                text = text.replace(opening, opening + mark)
            for closing in self._closings:
                text = text.replace(closing, mark + closing)
            return text

        return _with_texts(conversation, broken)


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text).casefold()


def _with_texts(conversation: Conversation, change: Callable[[str, str | None], str]) -> Conversation:
    """`change` takes each string, and the key whose value it is."""

    def changed(value: Any, key: str | None = None) -> Any:
        if isinstance(value, str):
            return change(value, key)
        if isinstance(value, list | tuple):
            return [changed(item) for item in value]
        if isinstance(value, dict):
            return {changed(name): changed(item, name) for name, item in value.items()}
        return value

    return replace(
        conversation,
        messages=changed(conversation.messages),
        tools=changed(conversation.tools),
        variables={name: changed(value, name) for name, value in conversation.variables.items()},
    )
