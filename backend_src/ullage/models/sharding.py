"""Which heads, MLP units and vocabulary rows each tensor-parallel rank holds."""

from dataclasses import dataclass

from ullage.config.checkpoint import DecoderSpec
from ullage.messages.errors import LoadError

_VOCAB_ALIGNMENT = 8  # cuBLAS's fastest kernels need each row of logits to start on 16 bytes


@dataclass(frozen=True, kw_only=True)
class Shard:
    """Every count is the same on every rank, so one memory plan fits them all."""

    head_count: int
    first_head: int
    kv_head_count: int
    first_kv_head: int
    mlp_size: int
    first_mlp_unit: int
    vocab_rows: int  # those past the end of the vocabulary are zeros
    first_vocab_id: int
    widest_input: int  # this and the next are for the kernels' `Bounds`
    widest_mlp: int


def valid_sizes(spec: DecoderSpec) -> list[int]:
    """The numbers of ranks that divide the model. With more ranks than KV heads, those are replicated."""
    return [
        size
        for size in range(1, spec.head_count + 1)
        if spec.head_count % size == 0
        and spec.mlp_size % size == 0
        and (spec.kv_head_count % size == 0 or size % spec.kv_head_count == 0)
    ]


def shard_of(spec: DecoderSpec, rank: int, size: int) -> Shard:
    sizes = valid_sizes(spec)
    if size not in sizes:
        raise LoadError(
            f"tensor_parallel_size {size} does not divide a model with {spec.head_count} attention heads, "
            f"{spec.kv_head_count} KV heads and an MLP of {spec.mlp_size}. "
            f"Use one of: {', '.join(map(str, sizes))}."
        )
    head_count = spec.head_count // size
    mlp_size = spec.mlp_size // size
    vocab_rows = -(-spec.vocab_size // (size * _VOCAB_ALIGNMENT)) * _VOCAB_ALIGNMENT
    return Shard(
        head_count=head_count,
        first_head=rank * head_count,
        kv_head_count=max(spec.kv_head_count // size, 1),
        first_kv_head=rank * spec.kv_head_count // size,
        mlp_size=mlp_size,
        first_mlp_unit=rank * mlp_size,
        vocab_rows=vocab_rows,
        first_vocab_id=rank * vocab_rows,
        widest_input=max(spec.hidden_size, head_count * spec.head_size, mlp_size),
        widest_mlp=2 * mlp_size if spec.gated_mlp else mlp_size,
    )
