"""Rewrites the almost-JSON that models write into JSON, as it is generated."""

import json
import re
from typing import Literal

_SPACE = " \t\r\n"
_PLAIN_RUN = re.compile(r"""[^"'\\]+|.""")
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_UNFINISHED_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{0,3}")
_SCALAR = re.compile(r"true|false|null|True|False|None|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


def rewritten(text: str) -> str | None:
    """`text` begins with a bracket. None unless it ends with the one that closes it."""
    rewriter = JsonRewriter()
    position = rewriter.read(text, 0)
    while rewriter.depth and position < len(text):
        position = rewriter.read(text, position)
    return rewriter.take_output() if position == len(text) and not rewriter.depth else None


class JsonRewriter:
    """Reads one object or array, from its bracket. Once `depth` is 0 again, the output is valid JSON.

    JSON passes through unchanged. Any other text has a meaning too, because output that has been streamed
    cannot be taken back: control characters, stray backslashes and inner quotes are escaped, Python's
    quotes and constants are translated, bare words become strings, `//` comments and spare punctuation are
    dropped, and missing punctuation is supplied.
    """

    def __init__(self) -> None:
        self._output: list[str] = []
        self._closers: list[str] = []
        self._expected: Literal["key", "colon", "value", "comma"] = "value"
        self._comma: list[str] = []  # with the space after it, until an item shows that it is not trailing
        self._quote = ""  # the one that opened the current string
        self._escape = ""
        self._closing_quote: list[str] = []  # with the space after it, until what follows shows its role
        self._word: list[str] = []
        self._word_has_space = False

    @property
    def depth(self) -> int:
        return len(self._closers)

    @property
    def is_in_string(self) -> bool:
        return bool(self._quote and not self._closing_quote)

    def take_output(self) -> str:
        output, self._output = "".join(self._output), []
        return output

    def read(self, text: str, position: int) -> int:
        """Read a little from `position`, which changes `depth` by at most one. Return where to go on."""
        char = text[position]
        if self._escape:
            return position + self._read_escape(char)
        if self._closing_quote:
            return position + self._read_after_quote(char)
        if self._quote:
            return self._read_string(text, position)
        if self._word:
            return position + self._read_word(char)
        return position + self._read_structure(char)

    # A method that takes one character returns whether it used it up.

    def _read_structure(self, char: str) -> bool:
        if char in _SPACE:
            (self._comma or self._output).append(char)
        elif char in "{[":
            if self._expects_key():
                self._write_item('""')
            self._write_item(char)
            self._closers.append("}" if char == "{" else "]")
            self._expected = "key" if char == "{" else "value"
        elif char == "}" or char == self._closers[-1]:
            self._supply_missing_value()
            closer = self._closers.pop()
            self._output.append(closer)
            self._comma, self._expected = [], "comma"
            return char == closer
        elif char == ",":
            self._supply_missing_value()
            self._read_comma()
        elif char == ":" and self._expected == "colon":
            self._output.append(":")
            self._expected = "value"
        elif char in "\"'":
            self._write_item('"')
            self._quote = char
        elif char not in ":]":
            self._word, self._word_has_space = [char], False
        return True

    def _read_comma(self) -> None:
        if self._expected == "comma":
            self._comma = [","]
            self._expected = "key" if self._closers[-1] == "}" else "value"

    def _expects_key(self) -> bool:
        return self._expected in ("key", "comma") and self._closers[-1] == "}"

    def _write_item(self, text: str) -> None:
        """Write a key or a value, or its start, behind the punctuation that it needs."""
        self._read_comma()
        self._output += [":" if self._expected == "colon" else "", *self._comma, text]
        self._comma, self._expected = [], "colon" if self._expected == "key" else "comma"

    def _supply_missing_value(self) -> None:
        if self._closers[-1] == "}" and self._expected in ("colon", "value"):
            self._write_item("null")

    def _read_string(self, text: str, position: int) -> int:
        char = text[position]
        if char == "\\":
            self._escape = char
        elif char != self._quote:
            run = _PLAIN_RUN.match(text, position)
            assert run is not None
            self._write_characters(run[0])
            return run.end()
        elif self._expected == "colon":
            self._output.append('"')
            self._quote = ""
        else:
            self._closing_quote = [char]
        return position + 1

    def _read_after_quote(self, char: str) -> bool:
        if char in _SPACE:
            self._closing_quote.append(char)
            return True
        quote, *space = self._closing_quote
        self._closing_quote = []
        if char in ",}]" or (space and char in (quote, "/")):
            self._output += ['"', *space]
            self._quote = ""
        else:
            self._write_characters("".join([quote, *space]))
        return False

    def _read_escape(self, char: str) -> bool:
        escape, self._escape = self._escape + char, ""
        if _UNFINISHED_ESCAPE.fullmatch(escape):
            self._escape = escape
        elif _ESCAPE.fullmatch(escape):
            self._output.append(escape)
        elif escape == "\\'":
            self._output.append("'")
        else:
            self._write_characters(escape[:-1])
            return False
        return True

    def _write_characters(self, text: str) -> None:
        self._output.append(json.dumps(text, ensure_ascii=False)[1:-1])

    def _read_word(self, char: str) -> bool:
        if self._word == ["/", "/"]:
            if char == "\n":
                self._word = []
            return True
        is_key = self._expects_key()
        ends = char in ',}]"\n' or (is_key and char == ":")
        if char in _SPACE and not self._word_has_space:
            self._word_has_space = True
            ends = ends or bool(_SCALAR.fullmatch("".join(self._word)))
        if not ends:
            self._word.append(char)
            return True
        word, self._word = "".join(self._word).rstrip(_SPACE), []
        is_scalar = not is_key and _SCALAR.fullmatch(word)
        self._write_item(_FROM_PYTHON.get(word, word) if is_scalar else json.dumps(word, ensure_ascii=False))
        return False
