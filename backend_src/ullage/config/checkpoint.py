"""A model as its config files describe it. The stub reads it once and every engine start is given it."""

from typing import Literal

from msgspec import Struct


class DecoderSpec(Struct, frozen=True, kw_only=True):
    layer_count: int
    hidden_size: int
    head_count: int
    kv_head_count: int
    head_size: int
    mlp_size: int
    vocab_size: int  # rows of the embedding, which may be more than the tokenizer has ids
    max_positions: int


class Checkpoint(Struct, frozen=True, kw_only=True):
    folder: str  # local and at one fixed revision, so that a restart needs no network
    weight_files: tuple[str, ...]  # names within the folder; empty for random weights
    stored_dtype: Literal["float32", "float16", "bfloat16"]
    decoder: DecoderSpec
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float | int]  # from the generation config, under `SamplingParams` names
