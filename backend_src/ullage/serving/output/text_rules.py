"""How one request's tokens become text. It is worked out at admission, and shared by the samples."""

from dataclasses import dataclass

from ullage.messages.requests import Chat, Request
from ullage.serving.output.stop_strings import StopAutomaton
from ullage.serving.tokenizer import Tokenizer
from ullage_protocol.replies.thought_formats import ThoughtFormat


@dataclass(frozen=True, kw_only=True)
class TextRules:
    starts_text: bool  # the reply is a text of its own, and does not continue the prompt's
    is_json: bool  # a constraint makes the reply one JSON value
    stops: StopAutomaton | None
    kept_ids: frozenset[int]  # special tokens that are shown even with `skip_special_tokens`
    matched_ids: frozenset[int]  # special tokens that a stop string spells, matched even when skipped


def text_rules(request: Request, tokenizer: Tokenizer, thoughts: ThoughtFormat | None = None) -> TextRules:
    sampling, structure = request.sampling, request.sampling.structured_outputs
    chat = request.prompt if isinstance(request.prompt, Chat) else None
    kept = frozenset(chat.keep_special_tokens if chat else ())
    tags = " ".join(thoughts.tags) if thoughts else ""
    specials = tokenizer.special_spellings.items() if kept or tags or sampling.stop else ()
    constrains_text = structure and not structure.allows_text
    return TextRules(
        # A grammar has counted the first token's space as a part of the reply.
        starts_text=bool(chat and not chat.continue_final_message and not constrains_text),
        is_json=structure is not None and structure.kind == "json",
        stops=StopAutomaton(sampling.stop) if sampling.stop else None,
        kept_ids=frozenset(token for token, text in specials if text in kept or text in tags),
        matched_ids=frozenset(
            token for token, text in specials if any(text in stop for stop in sampling.stop)
        ),
    )
