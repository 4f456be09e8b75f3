"""llguidance, set up the same way for the stub, which checks grammars, and the processes that run them."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Protocol

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from msgspec import Struct, json

from ullage.grammars.thought_gate import ThoughtGate
from ullage.messages.engine import Fault
from ullage.messages.thoughts import ThoughtRule

NO_TOKEN_FITS = "NoExtensionBias"  # llguidance's error for an empty mask

_MAX_LEXER_STATES = 1 << 30  # a state has no fixed size, so the process's memory limit bounds them instead
_MAX_GRAMMAR_SYMBOLS = 50_000
_TOKENS_BETWEEN_MASKS = 64  # when catching up: consuming a token burns fuel, and only a mask refills it


def parser_limits() -> LLParserLimits:
    """The fuel and the items of one mask keep the library's default limits."""
    return LLParserLimits(
        max_lexer_states=_MAX_LEXER_STATES, max_grammar_size=_MAX_GRAMMAR_SYMBOLS, verbose_errors=False
    )


class Vocabulary(Protocol):
    @property
    def tokenizer_json(self) -> str: ...

    @property
    def eos_token_ids(self) -> tuple[int, ...]: ...


class Grammars:
    """The model's tokenizer, as llguidance reads it. It never changes, so any request may use it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokenizer: LLTokenizer | None = None
        self.eos_ids = vocabulary.eos_token_ids
        self.unsupported_reason = "it has no end-of-sequence token"
        if vocabulary.eos_token_ids:
            try:
                self.tokenizer = _read_tokenizer(vocabulary.tokenizer_json, list(vocabulary.eos_token_ids))
            except ValueError as error:
                self.unsupported_reason = f"llguidance cannot read its tokenizer ({error})"


class Matchers:
    """The matchers of one request's samples.

    Copies of a matcher share its lexer, which grows as they run and fails for all of them at once. So each
    request compiles its own.
    """

    def __init__(self, grammars: Grammars, grammar: str | None, thought: ThoughtRule | None = None) -> None:
        assert grammars.tokenizer is not None
        self._at_start = (
            LLMatcher(grammars.tokenizer, grammar, log_level=0, limits=parser_limits()) if grammar else None
        )
        self._new_gate = thought and partial(
            ThoughtGate, thought, grammars.tokenizer, grammars.eos_ids, self._at_start
        )
        self._matchers: dict[int, LLMatcher] = {}
        self._gates: dict[int, ThoughtGate] = {}  # of the samples that their matchers do not have yet

    def advance(self, key: int, tokens: Sequence[int]) -> bytes | Fault:
        """Give a sample its new tokens. Return a bit for each id that may follow, or why none may."""
        unread = iter(tokens)
        if key not in self._matchers and self._new_gate:
            gate = self._gates[key] = self._gates.get(key) or self._new_gate()
            while gate.matcher is None:
                if (token := next(unread, None)) is None:
                    return gate.mask()
                gate.push(token)
            self._matchers[key] = gate.matcher
            del self._gates[key]
        elif key not in self._matchers:
            assert self._at_start is not None
            self._matchers[key] = self._at_start.deep_copy()
        matcher = self._matchers[key]
        for index, token in enumerate(unread, 1):
            matcher.consume_token(token)
            if index % _TOKENS_BETWEEN_MASKS == 0:
                matcher.compute_bitmask()
        bits = matcher.compute_bitmask()
        if not matcher.is_error():
            return bits
        # A matcher in error offers the end of the sequence, which would pass off a cut reply as whole.
        return "nothing_allowed" if matcher.get_error().startswith(NO_TOKEN_FITS) else "grammar_too_costly"

    def drop(self, key: int) -> None:
        self._matchers.pop(key, None)
        self._gates.pop(key, None)


class _AddedToken(Struct):
    id: int
    content: str
    special: bool = False


class _AddedTokens(Struct):
    added_tokens: list[_AddedToken] = []


def _read_tokenizer(tokenizer_json: str, eos_ids: list[int]) -> LLTokenizer:
    """llguidance takes any added token in angle brackets as special, but `<tool_call>` and its like are text.

    Left so, no grammar would let a model write them in the way that it was trained to.
    """
    tokenizer = LLTokenizer(tokenizer_json, eos_token=eos_ids)
    mistaken = {
        token.id
        for token in json.decode(tokenizer_json, type=_AddedTokens).added_tokens
        if not token.special and token.id not in eos_ids and tokenizer.is_special_token(token.id)
    }
    if not mistaken:
        return tokenizer
    ids = range(tokenizer.vocab_size)
    spellings = SimpleNamespace(
        tokens=[tokenizer.decode_bytes([token]) for token in ids],
        special_token_ids=[t for t in ids if tokenizer.is_special_token(t) and t not in mistaken],
        eos_token_id=eos_ids[0],
        bos_token_id=None,
    )
    # The wrapper cannot encode text, which only forcing would ask of it, and our grammars turn that off.
    return LLTokenizer(TokenizerWrapper(spellings), eos_token=eos_ids)
