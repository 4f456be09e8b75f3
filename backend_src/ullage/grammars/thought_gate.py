"""Holds a sample's grammar back until its thought is over, and ends the thought at its budget."""

from collections.abc import Iterable, Sequence

from llguidance import LLMatcher, LLTokenizer

from ullage.messages.engine import UNCONSTRAINED
from ullage.messages.thoughts import Ids, ThoughtRule
from ullage_protocol.replies.thought_splitter import ThoughtCounter


class ThoughtGate:
    """Its state follows from the tokens alone. `at_start` is never advanced, and is None with no grammar."""

    def __init__(
        self, rule: ThoughtRule, tokenizer: LLTokenizer, eos_ids: Sequence[int], at_start: LLMatcher | None
    ) -> None:
        self.matcher: LLMatcher | None = None  # once this is set, the rest of the reply is the grammar's
        self._rule = rule
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._at_start = at_start
        self._counter = ThoughtCounter(rule.form, rule.state)
        self._has_thought = rule.state == "open"
        self._lead: Ids = ()  # the latest tokens, back to the start of the reply or the end of a thought
        self._is_stuck = False

    def push(self, token: int) -> None:
        was_thinking = self._counter.is_thinking
        parts = self._counter.push(self._text(token))
        if self._counter.is_thinking:
            self._has_thought, self._lead = True, ()
        elif self._at_start is None:
            self._lead = (*self._lead, token)[-len(self._rule.reopening) :]
        elif was_thinking:
            # The grammar would never see the rest of a token that runs on past the closing tag.
            self._is_stuck = parts[-1][0] == "answer"
        else:
            self._lead += (token,)
            if not self._scripted_ids():
                self.matcher = self._matcher_after_bridge()

    def mask(self) -> bytes:
        if self._counter.is_thinking:
            return self._mask_in_thought()
        if self._at_start is None:
            is_over = (
                self._counter.splitter.place == "answer"
            )  # only a tagged one can have a thought after it
            return UNCONSTRAINED if is_over else self._all_but(self._reopening_ids())
        if self._is_stuck:
            return self._only(())
        matcher = self._matcher_after_bridge()
        bits = matcher.compute_bitmask() if matcher else None
        if matcher and matcher.is_error():  # its mask would offer the end of the sequence
            return self._only(())
        return self._only(self._scripted_ids(), bits)

    def _mask_in_thought(self) -> bytes:
        closing, written_count = self._rule.closing, len(self._counter.splitter.partial_tag)
        has_grammar = self._at_start is not None
        # Many tokens begin with a tag's last character, so that one is written alone.
        if self._is_spent() or (has_grammar and written_count == len(closing) - 1):
            return self._only([closing[written_count]])
        return self._all_but(self._eos_ids if has_grammar else ())

    def _is_spent(self) -> bool:
        return self._rule.budget is not None and self._counter.highest_count >= self._rule.budget

    def _reopening_ids(self) -> Ids:
        """A model that was cut off could otherwise open one empty thought after another."""
        *lead, last = self._rule.reopening
        may_open = self._counter.splitter.place == "between"
        follows_lead = self._lead[len(self._lead) - len(lead) :] == tuple(lead)
        return (last,) if self._has_thought and self._is_spent() and may_open and follows_lead else ()

    def _bridges(self) -> tuple[Ids, ...]:
        return self._rule.later_bridges if self._has_thought else self._rule.first_bridges

    def _scripted_ids(self) -> list[int]:
        """The tokens that go on with a bridge, or with the opening of a first thought."""
        scripts, count = self._bridges() + (() if self._has_thought else self._rule.openings), len(self._lead)
        return [ids[count] for ids in scripts if len(ids) > count and ids[:count] == self._lead]

    def _matcher_after_bridge(self) -> LLMatcher | None:
        """None unless the latest tokens are a bridge and then a start that the grammar allows."""
        assert self._at_start is not None
        crossed = [ids for ids in self._bridges() if self._lead[: len(ids)] == ids]
        for bridge in sorted(crossed, key=len, reverse=True):
            matcher, tokens = self._at_start.deep_copy(), list(self._lead[len(bridge) :])
            if not tokens or matcher.try_consume_tokens(tokens) == len(tokens):
                return matcher
        return None

    def _text(self, token: int) -> str:
        """A special token that is no part of a tag is not shown, so it changes nothing."""
        text = self._tokenizer.decode_bytes([token]).removeprefix(b"\xff").decode(errors="replace")
        is_hidden = self._tokenizer.is_special_token(token) and not any(
            text in t for t in self._rule.form.tags
        )
        return "" if is_hidden else text

    def _only(self, ids: Iterable[int], besides: bytes | None = None) -> bytes:
        bits = bytearray(besides or self._byte_count())
        for token in ids:
            bits[token // 8] |= 1 << token % 8
        return bytes(bits)

    def _all_but(self, ids: Iterable[int]) -> bytes:
        bits = bytearray(b"\xff" * self._byte_count())
        for token in ids:
            bits[token // 8] &= ~(1 << token % 8)
        return bytes(bits)

    def _byte_count(self) -> int:
        return -(-self._tokenizer.vocab_size // 32) * 4
