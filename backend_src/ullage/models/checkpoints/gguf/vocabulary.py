"""What a GGUF file says of its tokenizer. A ValueError says what is wrong with it."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from gguf import TokenType
from msgspec import Struct

from ullage.models.checkpoints.gguf.header import Strings

# The rules that cut a text into words, by llama.cpp's names for them.
LLAMA3_SPLITS = ("llama3", "llama-v3", "llama-bpe")
QWEN_SPLITS = ("qwen2", "deepseek-r1-qwen")
SPLITS = (*LLAMA3_SPLITS, *QWEN_SPLITS, "tekken", "smaug-bpe", "smollm", "gpt-2")

_REMEDY = "Set tokenizer to the hub name or the folder of the original model"
# A file has room for few ids, so llama.cpp knows the others that end a reply by their spellings.
_END_SPELLINGS = frozenset(
    "<|im_end|> <|endoftext|> <|eot_id|> <|eom_id|> <|end_of_text|> <|end|> </s> <end_of_turn> <EOT> "  # noqa: SIM905
    "<｜end▁of▁sentence｜>".split()
)


class Vocabulary(Struct, frozen=True, kw_only=True):
    """The keys under `tokenizer.ggml`."""

    model: str
    pre: str = "default"
    tokens: list[str]
    token_type: list[int]
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    values = {
        name: _plain(metadata[key])
        for name in Vocabulary.__struct_fields__
        if (key := f"tokenizer.ggml.{name}") in metadata
    }
    if str(metadata.get("general.architecture")).startswith("qwen"):
        values.setdefault("pre", "qwen2")  # Qwen1.5's files are older than the key
    try:
        found = msgspec.convert(values, Vocabulary)
    except msgspec.ValidationError as error:
        raise ValueError(f"it has no usable tokenizer ({error}). {_REMEDY}") from None
    if found.model not in ("gpt2", "llama"):
        raise ValueError(f"its tokenizer is of the kind {found.model[:40]!r}, which is not read. {_REMEDY}")
    if found.model == "gpt2" and found.pre not in SPLITS:
        raise ValueError(f"its pre-tokenizer is {found.pre[:40]!r}, whose rules are not known. {_REMEDY}")
    word_count = found.token_type.count(TokenType.NORMAL)
    has_scores = found.model == "llama" and len(found.scores) == len(found.tokens)
    is_ranked = bool(found.merges) or has_scores or (found.model == "gpt2" and word_count == 256)
    if len(found.token_type) != len(found.tokens) or not is_ranked:
        raise ValueError(f"its tokenizer lacks merges, scores or the types of tokens. {_REMEDY}")
    return found


def end_token_ids(metadata: Mapping[str, Any]) -> list[int]:
    named = (metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom"))
    ids = [token for token in named if type(token) is int]
    tokens, kinds = metadata.get("tokenizer.ggml.tokens"), metadata.get("tokenizer.ggml.token_type")
    if isinstance(tokens, Strings) and isinstance(kinds, np.ndarray):
        # In Qwen's vocabulary `</s>` is an ordinary word.
        ids += [
            token
            for token, (text, kind) in enumerate(zip(tokens, kinds, strict=False))
            if text in _END_SPELLINGS and kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    return list(dict.fromkeys(ids))


def ordinary_tokens(metadata: Mapping[str, Any]) -> dict[int, str]:
    """By id. It asks less of the file than `read_vocabulary` does, and is empty if the file lists none."""
    tokens, kinds = metadata.get("tokenizer.ggml.tokens"), metadata.get("tokenizer.ggml.token_type")
    others = set(np.flatnonzero(kinds != TokenType.NORMAL).tolist() if isinstance(kinds, np.ndarray) else ())
    listed = enumerate(tokens if isinstance(tokens, Strings) else ())
    return {token: text for token, text in listed if token not in others}


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, Strings) else value
