"""Finds a format's markup in text that may end in the middle of it."""

import re
from collections.abc import Iterator
from functools import cache

FUNCTION_NAME = r"[A-Za-z0-9_.-]{1,128}+"
ARGUMENT_NAME = r'[^<>"\n]{1,256}+'

_GAP = r"[ \t\r\n]{0,64}+"
_ATOM = re.compile(r"NAME|ID|ANY|\s+|.")
_PLACEHOLDERS = {"ID": r"\w{1,64}+", "ANY": r"[^{\n]{0,64}?"}
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]|```|\S")


class Markers:
    """Any of some texts, with or without space around their tags. Each match has a bounded length.

    `followed_by` must come next, but is no part of a match. A match's `lastindex` is the group of its NAME.
    """

    def __init__(self, *texts: str, followed_by: str = "", name: str = FUNCTION_NAME) -> None:
        whole, begun = [], []
        for text in texts:
            atoms = list(_atoms(text.strip(), name))
            ending = [_GAP, re.escape(followed_by)] if followed_by else []
            first, *others = atoms + ending if atoms else ending[1:]
            whole.append(re.compile("".join(atoms) + f"(?={''.join(ending)})"))
            begun.append(first + "".join(rf"(?:{atom}|\Z)" for atom in others))
        self._whole = whole
        self._begun = re.compile("|".join(begun) or "(?!)")
        self._unfinished = re.compile("|".join(rf"{pattern}\Z" for pattern in begun) or "(?!)")

    def find(self, text: str, position: int) -> int:
        """Where the next one starts, whole or cut by the end of the text. That end, if none does."""
        match = self._begun.search(text, position)
        return match.start() if match else len(text)

    def matches(self, text: str, position: int) -> Iterator[re.Match[str]]:
        return filter(None, (pattern.match(text, position) for pattern in self._whole))

    def is_unfinished(self, text: str, position: int) -> bool:
        """Where `matches` has none, whether more text may make one."""
        return self._unfinished.match(text, position) is not None


@cache
def markers(*texts: str, followed_by: str = "", name: str = FUNCTION_NAME) -> Markers:
    """For the texts of formats, which are few."""
    return Markers(*texts, followed_by=followed_by, name=name)


def tags_in(markup: str) -> list[str]:
    """Its tags, and each character between them that is not a space."""
    return _TAG.findall(markup)


def _atoms(text: str, name: str) -> Iterator[str]:
    previous = ""
    for atom in _ATOM.findall(text):
        if previous and (previous.isspace() or previous in ">[]" or atom == "<") and not atom.isspace():
            yield _GAP
        if not atom.isspace():
            yield f"({name})" if atom == "NAME" else _PLACEHOLDERS.get(atom) or re.escape(atom)
        previous = atom
