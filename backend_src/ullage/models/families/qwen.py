"""First-generation Qwen, in the layout that its own code reads: Qwen2's maths under GPT-2's names."""

import logging
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta
from msgspec.structs import replace

from ullage.config.checkpoint import DecoderSpec, TensorNames
from ullage.config.layers import AttentionSpec, LayerNorms, MlpSpec, QueryScale, Rope
from ullage.models.families.base import Count, TokenIds
from ullage.models.families.llama import Llama

logger = logging.getLogger("ullage")

_NAMES = TensorNames(
    roots=("transformer.", ""),
    unused=("*rotary_emb.inv_freq", "*.attn.bias", "*.attn.masked_bias", "*.attn.logn_tensor"),
    embedding="wte",
    final_norm="ln_f",
    layers="h",
)


class Qwen(Llama, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = ("QWenLMHeadModel", "QwenLMHeadModel")
    aliases: ClassVar[Mapping[str, str]] = {
        "kv_channels": "head_dim",
        "layer_norm_epsilon": "rms_norm_eps",
        "rotary_emb_base": "rope_theta",
        "rotary_pct": "partial_rotary_factor",
        "n_embd": "hidden_size",  # this and the rest are from the first release
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
        "ffn_hidden_size": "intermediate_size",
    }
    norms: ClassVar[LayerNorms] = LayerNorms(before_mixer="ln_1", before_feed_forward="ln_2")
    may_rotate_partly: ClassVar[bool] = True

    vocab_size: Count = 151_936
    intermediate_size: Annotated[int, Meta(ge=2, lt=2**31)] = 22016  # the gate and the units together
    head_dim: Count | None = 128
    eos_token_id: TokenIds = 151_643
    max_position_embeddings: Count = 8192
    seq_length: Annotated[int, Meta(ge=2, lt=2**31)] = 2048  # what it was trained on
    use_dynamic_ntk: bool = True
    use_logn_attn: bool = True
    no_bias: bool = True
    scale_attn_weights: bool = True
    visual: Any = None
    audio: Any = None

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        if self.visual or self.audio:
            raise ValueError(
                "visual or audio is set, but the encoders of Qwen-VL and Qwen-Audio are not supported"
            )
        self.require(no_bias=True, scale_attn_weights=True)
        return replace(super().spec(max_model_len), names=_NAMES)

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        return replace(
            super().attention(index, rope),
            query_scale=QueryScale(kind="log", length=self.seq_length) if self.use_logn_attn else None,
            qkv_bias=True,
            qkv_names=("attn.c_attn",),
            output_name="attn.c_proj",
        )

    def feed_forward(self, index: int) -> MlpSpec:
        return MlpSpec(
            size=self.intermediate_size // 2, input_names=("mlp.w2", "mlp.w1"), output_name="mlp.c_proj"
        )

    def rope(self, values: dict[str, Any], theta: float, max_model_len: int | None) -> tuple[Rope, int]:
        """Qwen's code raises theta with each prompt's length, so no two requests could share a cached key.

        Here one theta serves all requests, and `max_model_len` chooses it.
        """
        rope, configured = super().rope(values, theta, max_model_len)
        longest = max(configured, self.seq_length)
        if not self.use_dynamic_ntk or longest == self.seq_length:
            return rope, longest
        if max_model_len is None:
            logger.info(
                "Using the rope that the model was trained with, which reaches %d tokens. Set max_model_len "
                "above that, up to %d, to stretch it for every request.",
                self.seq_length,
                longest,
            )
            return rope, self.seq_length
        alpha = max(2 ** math.ceil(math.log2(max_model_len / self.seq_length) + 1) - 1, 1)
        size = rope.size(self.head_size())
        return replace(rope, theta=rope.theta * alpha ** (size / max(size - 2, 1))), longest
