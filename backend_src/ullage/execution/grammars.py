"""llguidance, set up the same way for the stub, which checks grammars, and the engine, which runs them."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ullage.messages.engine import Start

# Work is bounded by the library's default fuel. Lexer states, at 1 to 2 KiB each, are what bound memory.
_MAX_LEXER_STATES = 10_000
_MAX_GRAMMAR_SYMBOLS = 50_000


class Grammars:
    def __init__(self, start: Start) -> None:
        self._limits = LLParserLimits(
            max_lexer_states=_MAX_LEXER_STATES, max_grammar_size=_MAX_GRAMMAR_SYMBOLS, verbose_errors=False
        )
        self._tokenizer: LLTokenizer | None = None
        self.unsupported_reason = "it has no end-of-sequence token"
        if start.eos_token_ids:
            try:
                self._tokenizer = LLTokenizer(start.tokenizer_json, eos_token=list(start.eos_token_ids))
            except ValueError as error:
                self.unsupported_reason = f"llguidance cannot read its tokenizer ({error})"

    @property
    def supported(self) -> bool:
        return self._tokenizer is not None

    def matcher(self, grammar: str) -> LLMatcher:
        """Never raises: a matcher that meets a fault or a limit stays in its error state."""
        assert self._tokenizer is not None
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=self._limits)
