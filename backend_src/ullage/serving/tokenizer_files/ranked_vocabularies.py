"""Vocabularies that list byte strings by rank, as tiktoken's do. What their files leave out is here."""

from base64 import b64decode
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
from msgspec import Struct
from tokenizers import AddedToken, normalizers
from tokenizers.models import BPE
from transformers.convert_slow_tokenizer import TikTokenConverter

from ullage.serving.tokenizer_files.supplied_templates import CHATML, tekken_template

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS_OR_SPACE = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"

_QWEN_PATTERN = rf"{_CONTRACTION}|{_WORD_START}\p{{L}}+|\p{{N}}|{_SYMBOLS_OR_SPACE}"
_QWEN_SPECIALS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205)))

_KIMI_PATTERN = (
    rf"\p{{Han}}+|{_WORD_START}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_WORD_START}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}|{_SYMBOLS_OR_SPACE}"
)
_KIMI_SPECIAL_COUNT = 256

# Up to version 7, a tekken.json does not name its special tokens.
_EARLY_TEKKEN_SPECIALS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
    "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip


@dataclass(frozen=True)
class Vocabulary:
    backend: tokenizers.Tokenizer
    settings: Mapping[str, Any]  # for the keys that tokenizer_config.json leaves out
    chat_template: str | None = None  # for a model that has none


def _read_qwen(path: Path, settings: Mapping[str, Any]) -> Vocabulary:
    ranks = _read_ranks(path)
    specials = dict(enumerate(map(_special, _QWEN_SPECIALS), start=len(ranks)))
    backend = _Converter(ranks, _QWEN_PATTERN, specials).converted()
    backend.normalizer = normalizers.NFC()
    return Vocabulary(backend, {"eos_token": "<|endoftext|>"}, CHATML)


def _read_kimi(path: Path, settings: Mapping[str, Any]) -> Vocabulary:
    ranks = _read_ranks(path)
    reserved = range(len(ranks), len(ranks) + _KIMI_SPECIAL_COUNT)
    added = {index: _special(f"<|reserved_token_{index}|>") for index in reserved}
    for index, token in settings.get("added_tokens_decoder", {}).items():
        added[int(index)] = AddedToken(**token)
    return Vocabulary(_Converter(ranks, _KIMI_PATTERN, added).converted(), {})


class _TekkenConfig(Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _TekkenToken(Struct, gc=False):
    rank: int
    token_bytes: bytes


class _TekkenSpecial(Struct):
    rank: int
    token_str: str


class _Tekken(Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial] | None = None


def _read_tekken(path: Path, settings: Mapping[str, Any]) -> Vocabulary:
    """transformers' own reader needs mistral_common for the early files, and supplies no template."""
    file = msgspec.json.decode(path.read_bytes(), type=_Tekken)
    first, size = file.config.default_num_special_tokens, file.config.default_vocab_size
    ranks = {token.token_bytes: first + token.rank for token in file.vocab if first + token.rank < size}
    names = {token.rank: token.token_str for token in file.special_tokens or ()}
    names = names or dict(enumerate(_EARLY_TEKKEN_SPECIALS))
    specials = {index: _special(names.get(index, f"<SPECIAL_{index}>")) for index in range(first)}
    return Vocabulary(
        _Converter(ranks, file.config.pattern, specials).converted(),
        {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True},
        tekken_template(int(file.config.version.removeprefix("v")), thinks="[THINK]" in names.values()),
    )


READERS: Mapping[str, Callable[[Path, Mapping[str, Any]], Vocabulary]] = {
    "qwen.tiktoken": _read_qwen,
    "tiktoken.model": _read_kimi,
    "tekken.json": _read_tekken,
}


def _read_ranks(path: Path) -> dict[bytes, int]:
    """tiktoken's own reader keeps a copy under the file's path, and goes on using it if the file changes."""
    lines = (line.split() for line in path.read_bytes().splitlines() if line)
    return {b64decode(token, validate=True): int(rank) for token, rank in lines}


def _special(spelling: str) -> AddedToken:
    return AddedToken(spelling, special=True, normalized=False)


class _Converter(TikTokenConverter):
    """Takes ranks in place of a file, and gives each added token the id that it is told."""

    def __init__(self, ranks: dict[bytes, int], pattern: str, added: dict[int, AddedToken]) -> None:
        if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
            raise ValueError(f"the vocabulary has no token for the byte {missing[0]}")
        super().__init__(pattern=pattern)
        self._ranks, self._added = ranks, added

    def load_tiktoken_bpe(self, _: str) -> dict[bytes, int]:
        return self._ranks

    def tokenizer(self) -> tokenizers.Tokenizer:
        ids, merges = self.extract_vocab_merges_from_model("")
        ids |= {token.content: index for index, token in self._added.items()}
        backend = tokenizers.Tokenizer(BPE(ids, merges, ignore_merges=True))
        backend.add_tokens(list(self._added.values()))
        return backend
