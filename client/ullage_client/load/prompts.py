"""The requests of a run: made up to fixed lengths, or read from a file."""

import random
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

# After a space, each is one token in the usual vocabularies. So lengths are right without a tokenizer, and
# servers that take only text can be measured too.
_WORDS = """
    time year people way day man thing woman life child world school state family student group country
    problem hand part place case week company system program question work government number night point
    home water room mother area money story fact month lot right study book eye job word business issue
    side kind head house service friend father power hour game line end member law car city community
    name president team minute idea body information back parent face others level office door health
    person art war history party result change morning reason research girl moment air teacher force
    education foot boy age policy process music market sense nation plan college interest death
    experience effect use class control care field development role effort rate heart drug show leader
    light voice wife police mind price report decision son view town road arm difference value building
"""


class LoadRequest(Struct, frozen=True):
    prompt: str
    max_tokens: int


class _Line(Struct):
    prompt: str
    max_tokens: Annotated[int, Meta(ge=1)] | None = None


def made_up_requests(
    count: int, input_tokens: int, output_tokens: int, *, shared_prefix_tokens: int = 0, seed: int
) -> list[LoadRequest]:
    """Random words. Only the shared prefix, which counts toward `input_tokens`, can hit a prefix cache."""
    if shared_prefix_tokens > input_tokens:
        raise ValueError(
            f"A shared prefix of {shared_prefix_tokens} tokens exceeds prompts of {input_tokens}."
        )
    generator = random.Random(seed)
    words = [" " + word for word in _WORDS.split()]
    prefix = generator.choices(words, k=shared_prefix_tokens)
    own_tokens = input_tokens - shared_prefix_tokens
    return [
        LoadRequest("".join(prefix + generator.choices(words, k=own_tokens)), output_tokens)
        for _ in range(count)
    ]


def read_requests(path: Path, output_tokens: int) -> list[LoadRequest]:
    """Each line is `{"prompt": ...}`, with its own `max_tokens` if it likes."""
    requests = []
    for number, text in enumerate(path.read_bytes().splitlines(), 1):
        if not text.strip():
            continue
        try:
            line = msgspec.json.decode(text, type=_Line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f'Line {number} of {path} is not like {{"prompt": "..."}}: {error}.') from None
        requests.append(LoadRequest(line.prompt, line.max_tokens or output_tokens))
    if not requests:
        raise ValueError(f"{path} holds no prompt.")
    return requests
