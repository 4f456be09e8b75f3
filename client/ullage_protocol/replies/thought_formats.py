"""The ways in which models mark a thought."""

from collections.abc import Collection, Mapping
from typing import Literal

from msgspec import Struct

from ullage_protocol.parser_names import ReasoningParser

# Where a prompt leaves the model: inside a thought, free to begin one, or past that point.
ThoughtState = Literal["open", "undecided", "closed"]


class ThoughtFormat(Struct, frozen=True):
    opening: str
    closing: str
    spacing: str = "\n"  # the characters that are dropped between a thought and the answer
    answer_openings: tuple[str, ...] = ()
    answer_closing: str = ""
    # Where each part is a message of its own, this begins the next one, and an answer needs its opening.
    message_opening: str = ""
    header_openings: tuple[
        str, ...
    ] = ()  # a message's header, of which the openings above are the usual ones

    @property
    def tags(self) -> tuple[str, ...]:
        others = (*self.answer_openings, self.answer_closing, self.message_opening)
        return (self.opening, self.closing, *filter(None, others))


THOUGHT_FORMATS: Mapping[str, ThoughtFormat] = {
    "think": ThoughtFormat("<think>", "</think>"),
    "mistral": ThoughtFormat("[THINK]", "[/THINK]"),
    "gemma4": ThoughtFormat("<|channel>thought", "<channel|>"),
    "granite3.2": ThoughtFormat("Here is my thought process:", "Here is my response:", spacing=" \n"),
    "granite3.3": ThoughtFormat(
        "<think>", "</think>", answer_openings=("<response>",), answer_closing="</response>"
    ),
    "harmony": ThoughtFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        answer_openings=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        answer_closing="<|end|>",
        message_opening="<|start|>assistant",
        header_openings=("<|channel|>", "to="),
    ),
}

# The first row whose texts are all in the chat template, or all tokens of the tokenizer, gives the format.
_SIGNS = (
    ("harmony", ("<|channel|>", "<|message|>")),
    ("gemma4", ("<|channel>",)),
    ("granite3.2", ("Here is my thought process:",)),
    ("granite3.3", ("<think>", "<response>", "<|start_of_role|>")),
    ("think", ("</think>",)),
    ("think", ("<think>",)),
    ("mistral", ("[THINK]",)),
)
_BY_PARSER = {"gemma4": "gemma4", "mistral": "mistral", "openai_gptoss": "harmony"}


def find_thought_format(parser: ReasoningParser, template: str, added_tokens: Collection[str]) -> str | None:
    """A key of `THOUGHT_FORMATS`, or None for a model that shows no sign of thinking."""
    if parser == "granite":
        return "granite3.3" if "<think>" in template else "granite3.2"
    if parser != "auto":
        return _BY_PARSER.get(parser, "think")
    for source in (template, added_tokens):
        for name, signs in _SIGNS:
            if all(sign in source for sign in signs):
                return name
    return None
