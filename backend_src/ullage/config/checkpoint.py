"""A model as its config files describe it. The stub reads it once and every engine start is given it."""

from typing import Literal

from msgspec import Struct

from ullage.config.vision import Activation, VisionSpec


class Rope(Struct, frozen=True, kw_only=True):
    """Rotary positions. Any scaling is a divisor for each frequency, and a magnitude for all."""

    theta: float = 10_000.0
    fraction: float = 1.0  # of each head that is rotated
    divisors: tuple[float, ...] = (1.0,)  # one for each frequency, or one for all
    magnitude: float = 1.0

    def size(self, head_size: int) -> int:
        return int(head_size * self.fraction)


class AttentionSpec(Struct, frozen=True, kw_only=True):
    scale: float | None = None  # None for 1 / sqrt(head_size)
    window: int = 0  # a query sees this many positions, its own included; 0 for all
    rope: Rope | None = Rope()


class TensorNames(Struct, frozen=True, kw_only=True):
    """Where a checkpoint keeps each module, less the final `.weight` or `.bias`."""

    roots: tuple[str, ...] = ("model.", "")  # the decoder is under one of these
    heads: tuple[str, ...] = ("lm_head",)  # and the output matrix is one of these, under no root
    unused: tuple[str, ...] = ("*rotary_emb.inv_freq",)  # globs of tensors that may be left unread
    transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]

    embedding: str = "embed_tokens"
    positions: str = "embed_positions"
    final_norm: str = "norm"
    layers: str = "layers"

    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    attention_output: str = "self_attn.o_proj"
    attention_update_norm: str = "post_attention_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    mlp_input: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one, fused or ungated
    mlp_output: str = "mlp.down_proj"
    mlp_update_norm: str = "post_feedforward_layernorm"


class DecoderSpec(Struct, frozen=True, kw_only=True):
    """The one decoder, of which every family is a variation. The defaults are Llama's."""

    layer_count: int
    hidden_size: int
    head_count: int
    kv_head_count: int
    head_size: int
    mlp_size: int
    vocab_size: int  # rows of the embedding, which may be more than the tokenizer has ids
    max_positions: int

    attention: tuple[AttentionSpec, ...] = (AttentionSpec(),)  # repeated over the layers
    activation: Activation = "silu"
    gated_mlp: bool = True
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"  # "rms_plus_one" stores its weights less one
    norm_epsilon: float = 1e-6
    head_norms: bool = False  # on each query and key
    update_norms: bool = False  # on what attention and the MLP add to the residual
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    first_position_row: int | None = None  # of the learned position table, if there is one
    tied_head: bool = False
    names: TensorNames = TensorNames()


class Checkpoint(Struct, frozen=True, kw_only=True):
    folder: str  # local and at one fixed revision, so that a restart needs no network
    weight_files: tuple[str, ...]  # names within the folder; empty for random weights
    stored_dtype: Literal["float32", "float16", "bfloat16"]
    decoder: DecoderSpec
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float | int]  # from the generation config, under `SamplingParams` names
    vision: VisionSpec | None = None
