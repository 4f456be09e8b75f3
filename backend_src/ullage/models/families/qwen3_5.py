"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the rest."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from ullage.config.checkpoint import DecoderSpec
from ullage.config.layers import DeltaNetSpec, ExpertsSpec, FeedForwardSpec, MixerSpec, Rope
from ullage.models.families.base import (
    Count,
    ExpertCount,
    ExpertsPerToken,
    HeadCount,
    LayerCount,
    TapCount,
    TokenIds,
    check_divides,
    checked_size,
)
from ullage.models.families.llama import Llama
from ullage.models.families.mrope import axes_in_turn, plain_rope_values
from ullage.models.families.rope_scaling import Fraction


class Qwen35(Llama, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = (
        "Qwen3_5ForCausalLM",
        "Qwen3_5TextModel",
        "Qwen3_5ForConditionalGeneration",
    )
    may_rotate_partly: ClassVar[bool] = True
    fuses_by_key_head: ClassVar[bool] = False

    vocab_size: Count = 248_320
    intermediate_size: Count = 12288
    num_attention_heads: HeadCount = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_act: Literal["silu", "swish"] = "silu"
    eos_token_id: TokenIds = None
    max_position_embeddings: Count = 32768
    partial_rotary_factor: Fraction | None = 0.25
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: TapCount = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: HeadCount = 16
    linear_num_value_heads: Count = 32
    attn_output_gate: bool = True  # these two are in the published files, and transformers assumes them
    output_gate_type: Literal["silu", "swish"] = "silu"

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        self.require(attn_output_gate=True)
        spec = super().spec(max_model_len)
        # The mtp layers predict further tokens, and change no answer.
        names = replace(spec.names, unused=(*spec.names.unused, "mtp.*", "*.mtp.*"))
        return replace(spec, norm="rms_plus_one", names=names)

    def mixer(self, index: int, rope: Rope) -> MixerSpec:
        if self.layer_types is None:
            attends = (index + 1) % self.full_attention_interval == 0
        else:
            self.check_layer_types(self.layer_types)
            attends = self.layer_types[index] == "full_attention"
        if attends:
            return replace(self.attention(index, rope), qk_norm="each_head", output_gate=True)
        check_divides(
            "linear_num_key_heads",
            self.linear_num_key_heads,
            "linear_num_value_heads",
            self.linear_num_value_heads,
        )
        return DeltaNetSpec(
            head_count=self.linear_num_value_heads,
            key_head_count=self.linear_num_key_heads,
            key_size=checked_size("linear_key_head_dim", self.linear_key_head_dim, 256),
            value_size=checked_size("linear_value_head_dim", self.linear_value_head_dim, 256),
            tap_count=self.linear_conv_kernel_dim,
            fused_by_key_head=self.fuses_by_key_head,
        )

    def rope_values(self) -> dict[str, Any]:
        return plain_rope_values(super().rope_values())

    def rotary_axes(self) -> tuple[int, ...]:
        rope, _ = self.rope(self.rope_values(), self.rope_theta, None)
        return axes_in_turn(super().rope_values(), (11, 11, 10), rope.size(self.head_size()) // 2)


class Qwen35Moe(Qwen35, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = (
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeTextModel",
        "Qwen3_5MoeForConditionalGeneration",
    )
    aliases: ClassVar[Mapping[str, str]] = {"num_local_experts": "num_experts"}

    hidden_size: Count = 2048
    num_hidden_layers: LayerCount = 40
    num_key_value_heads: Count | None = 2
    num_experts: ExpertCount = 256
    num_experts_per_tok: ExpertsPerToken = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] | None = None

    def feed_forward(self, index: int) -> FeedForwardSpec:
        # transformers reads these keys only for Qwen3-Next, and other engines for both.
        self.require(norm_topk_prob=True, decoder_sparse_step=1)
        if self.mlp_only_layers:
            self.require(mlp_only_layers=())
        return self.experts_and_shared()

    def experts_and_shared(self) -> ExpertsSpec:
        return replace(
            self.experts(self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size),
            renormalize=self.norm_topk_prob,
            shared=self.mlp("mlp.shared_expert", self.shared_expert_intermediate_size),
            shared_gate_name="mlp.shared_expert_gate",
        )


class Qwen3Next(Qwen35Moe, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3NextForCausalLM",)
    fuses_by_key_head: ClassVar[bool] = True

    vocab_size: Count = 151_936
    intermediate_size: Count = 5632
    num_hidden_layers: LayerCount = 48
    num_experts: ExpertCount = 512
    num_experts_per_tok: ExpertsPerToken = 10

    def feed_forward(self, index: int) -> FeedForwardSpec:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return self.mlp()
        return self.experts_and_shared()
