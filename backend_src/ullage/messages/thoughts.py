"""What the engine needs to know about a sequence's thought, to mask the tokens in and around it."""

from msgspec import Struct

from ullage_protocol.replies.thought_formats import ThoughtFormat, ThoughtState

Ids = tuple[int, ...]


class ThoughtRule(Struct, frozen=True, kw_only=True):
    form: ThoughtFormat
    state: ThoughtState
    budget: int | None  # of tokens
    openings: tuple[Ids, ...]  # the ways to open a thought where a grammar would otherwise begin
    closing: Ids  # the next id of the closing tag, by the number of its characters that are written
    reopening: Ids  # the opening, up to the token that tells it from the start of an answer
    # The grammar begins after one of these runs of tokens: in a reply with no thought, and after a thought.
    first_bridges: tuple[Ids, ...]
    later_bridges: tuple[Ids, ...]
