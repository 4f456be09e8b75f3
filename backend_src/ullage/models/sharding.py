"""How a model is split among tensor-parallel ranks. Every rank's share is as large, so one plan fits all."""

from ullage.config.checkpoint import DecoderSpec
from ullage.config.layers import FeedForwardSpec, MixerSpec
from ullage.messages.errors import LoadError

_MOST_RANKS = 64
_VOCAB_ALIGNMENT = 8  # cuBLAS's fastest kernels need each row of logits to start on 16 bytes


def valid_sizes(spec: DecoderSpec) -> list[int]:
    """The numbers of ranks that divide every layer."""
    parts = _distinct_parts(spec)
    return [size for size in range(1, _MOST_RANKS + 1) if all(part.splits_among(size) for part in parts)]


def check_rank_count(spec: DecoderSpec, size: int) -> None:
    if size not in (sizes := valid_sizes(spec)):
        shapes = " and ".join(dict.fromkeys(map(str, _distinct_parts(spec))))
        raise LoadError(
            f"tensor_parallel_size {size} does not divide a model with {shapes}. "
            f"Use one of: {', '.join(map(str, sizes))}."
        )


def vocab_rows_per_rank(spec: DecoderSpec, size: int) -> int:
    """Rows past the end of the vocabulary are zeros."""
    return -(-spec.vocab_size // (size * _VOCAB_ALIGNMENT)) * _VOCAB_ALIGNMENT


def _distinct_parts(spec: DecoderSpec) -> list[MixerSpec | FeedForwardSpec]:
    parts = (part for layer in spec.layers for part in (layer.mixer, layer.feed_forward))
    return [part for part in dict.fromkeys(parts) if part]
