"""From a GGUF file to the tokenizer that its model was trained with.

transformers' own conversion imports torch, and differs from the originals: it does not cut SmolLM's digits
apart, drops Qwen's normaliser and Llama 3's whole-word matches, respells DeepSeek's control tokens, and lets
the padding of the embedding be generated.
"""

import re
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import TokenizersBackend
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from ullage.models.checkpoints.gguf.header import read_header
from ullage.models.checkpoints.gguf.vocabulary import LLAMA3_SPLITS, QWEN_SPLITS, Vocabulary, read_vocabulary

_PADDING = re.compile(r"\[PAD[0-9]+\]")  # what llama.cpp calls a row of the embedding that has no token
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_OPEN_WITH_BOS = (*LLAMA3_SPLITS, "tekken")  # if the file does not say
_MATCH_WHOLE_WORDS = (*LLAMA3_SPLITS, "tekken", "smaug-bpe")
_SPLIT_AS_GPT2 = ("gpt-2", "smollm")
_TEMPLATE_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}


def read_gguf_tokenizer(path: Path) -> Any:
    metadata = read_header(path).metadata
    vocabulary = read_vocabulary(metadata)
    kinds = vocabulary.token_type
    ids = {
        text: token
        for token, text in enumerate(vocabulary.tokens)
        if kinds[token] == TokenType.NORMAL or not _PADDING.fullmatch(text)
    }
    is_byte_level = vocabulary.model == "gpt2"
    backend = _byte_level(vocabulary, ids) if is_byte_level else _sentencepiece(vocabulary, ids)
    backend.add_tokens(
        [
            AddedToken(text, special=kinds[token] in _SPECIAL, normalized=False)
            for text, token in ids.items()
            if kinds[token] in (*_SPECIAL, TokenType.USER_DEFINED)
        ]
    )
    adds_bos = vocabulary.add_bos_token
    if adds_bos is None:
        adds_bos = not is_byte_level or vocabulary.pre in _OPEN_WITH_BOS
    templates = {
        name: text for name, key in _TEMPLATE_KEYS.items() if isinstance(text := metadata.get(key), str)
    }
    pretrained = TokenizersBackend(
        tokenizer_object=backend,
        bos_token=_special_spelling(vocabulary, vocabulary.bos_token_id),
        eos_token=_special_spelling(vocabulary, vocabulary.eos_token_id),
        unk_token=_special_spelling(vocabulary, vocabulary.unknown_token_id),
        pad_token=_special_spelling(vocabulary, vocabulary.padding_token_id),
        add_bos_token=adds_bos,
        add_eos_token=vocabulary.add_eos_token,
    )
    pretrained.chat_template = templates if "tool_use" in templates else templates.get("default")
    return pretrained


def _special_spelling(vocabulary: Vocabulary, token: int | None) -> str | None:
    """Some files fill a role that the model lacks with an ordinary word, which must not become special."""
    if token is None or not 0 <= token < len(vocabulary.tokens):
        return None
    text = vocabulary.tokens[token]
    is_word = vocabulary.token_type[token] == TokenType.NORMAL and not re.fullmatch("<.+>", text)
    return None if is_word or _PADDING.fullmatch(text) else text


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    name = vocabulary.pre
    backend = Tokenizer(BPE(ids, _merges(vocabulary), ignore_merges=name in _MATCH_WHOLE_WORDS))
    if name in QWEN_SPLITS:
        backend.normalizer = normalizers.NFC()
    pattern = None if name in _SPLIT_AS_GPT2 else GGUF_PRE_TOKENIZER_SPLITS[name]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *([pre_tokenizers.Digits(individual_digits=True)] if name == "smollm" else []),
            *([pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    words = {text: token for text, token in ids.items() if vocabulary.token_type[token] == TokenType.NORMAL}
    merges = _merges(vocabulary) or generate_merges(
        words, {text: vocabulary.scores[token] for text, token in words.items()}
    )
    unknown = _special_spelling(vocabulary, vocabulary.unknown_token_id)
    backend = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    adds_space = vocabulary.add_space_prefix
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first" if adds_space else "never", split=False)
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*stages, decoders.Strip(" ", left=1)] if adds_space else stages)
    return backend


def _merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in vocabulary.merges]
