"""Refuses a `tokenizer` that is not the model's, with which every reply would be nonsense."""

from pathlib import Path

import tokenizers

from ullage.config.checkpoint import Checkpoint
from ullage.config.file_names import to_os_path
from ullage.messages.errors import LoadError
from ullage.models.checkpoints.weight_file import is_gguf

_MOST_DIFFERING_SHARE = 0.01  # converters respell a few tokens
_REMEDY = "Set tokenizer to the hub name or the folder of the model that these weights come from."


def check_tokenizer_fit(name: str, tokenizer: tokenizers.Tokenizer, checkpoint: Checkpoint) -> None:
    """Added tokens may lie past the embedding, as some models' own do."""
    ordinary = set(tokenizer.get_vocab().values()) - tokenizer.get_added_tokens_decoder().keys()
    size, model_size = max(ordinary, default=0) + 1, checkpoint.decoder.vocab_size
    if size > model_size:
        raise LoadError(
            f"tokenizer {name!r} has {size:,} ordinary tokens, but the model has only {model_size:,}. "
            f"{_REMEDY}"
        )
    for file_name in checkpoint.weight_files[:1]:
        if is_gguf(path := Path(to_os_path(checkpoint.folder), to_os_path(file_name))):
            _check_spellings(name, tokenizer, path)


def _check_spellings(name: str, tokenizer: tokenizers.Tokenizer, path: Path) -> None:
    # These import the gguf library.
    from ullage.models.checkpoints.gguf.header import read_header
    from ullage.models.checkpoints.gguf.vocabulary import ordinary_tokens

    own = ordinary_tokens(read_header(path).metadata)
    differing = [token for token, text in own.items() if tokenizer.id_to_token(token) != text]
    if len(differing) > _MOST_DIFFERING_SHARE * len(own):
        raise LoadError(
            f"tokenizer {name!r} is not that of the GGUF file: {len(differing):,} of the file's {len(own):,} "
            f"ordinary tokens have other ids in it, such as {own[differing[0]][:40]!r}. {_REMEDY}"
        )
