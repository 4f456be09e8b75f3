"""InternLM2 and 2.5, in the layout that their own code reads: Llama's maths under other names."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec.structs import replace

from ullage.config.checkpoint import DecoderSpec
from ullage.config.layers import AttentionSpec, LayerNorms, MlpSpec, Rope
from ullage.models.families.base import Count
from ullage.models.families.llama import Llama


class InternLm2(Llama, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = ("InternLM2ForCausalLM",)
    aliases: ClassVar[Mapping[str, str]] = {"bias": "attention_bias"}
    norms: ClassVar[LayerNorms] = LayerNorms(before_mixer="attention_norm", before_feed_forward="ffn_norm")

    vocab_size: Count = 103_168
    attention_bias: bool = True

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        spec = super().spec(max_model_len)
        return replace(spec, names=replace(spec.names, heads=("output",), embedding="tok_embeddings"))

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        attention = super().attention(index, rope)
        return replace(
            attention, qkv_names=("attention.wqkv",), fused_by_kv_head=True, output_name="attention.wo"
        )

    def feed_forward(self, index: int) -> MlpSpec:
        return replace(
            self.mlp(), input_names=("feed_forward.w1", "feed_forward.w3"), output_name="feed_forward.w2"
        )
