"""The engine's masks with no processes and no waiting, for the simulator and the rig."""

from array import array

from ullage.grammars.matchers import Matchers
from ullage.grammars.token_filter import TokenFilter


def constrain(grammars, vocab_size, request, is_late=lambda: False):
    """`partial(constrain, grammars, vocab_size)` is a `Policy.constrain`. `is_late` is asked at each mask."""
    if request.grammar or request.thought or request.bad_sequences or request.sampling.allowed_token_ids:
        return InlineConstraint(grammars, vocab_size, request, is_late)
    return None


class InlineConstraint:
    def __init__(self, grammars, vocab_size, request, is_late=lambda: False):
        self._is_late = is_late
        self.fault = "nothing_allowed"
        parts = request.grammar, request.thought
        self._matchers = Matchers(grammars, *parts) if any(parts) else None
        self._filter = TokenFilter(request, vocab_size)
        self._prompt_length = self._consumed_count = len(request.prompt)

    def mask(self, tokens):
        if self._is_late():
            return None
        bits = self._matchers.advance(0, tokens[self._consumed_count :]) if self._matchers else None
        self._consumed_count = len(tokens)
        if isinstance(bits, str):
            self.fault = bits
            return self._filter.empty_mask()
        return self._filter.mask(array("i", tokens[self._prompt_length :]), bits)

    def close(self):
        self._matchers = None
