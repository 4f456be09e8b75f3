"""The text models of Qwen3-VL: Qwen3, dense or with experts, with three rotary positions."""

from typing import Any, ClassVar

from msgspec.structs import replace

from ullage.config.layers import FUSED_EXPERTS, ExpertsSpec, FeedForwardSpec
from ullage.models.families.base import Count, ExpertCount, ExpertsPerToken
from ullage.models.families.mrope import axes_in_turn, plain_rope_values
from ullage.models.families.qwen3 import Qwen3
from ullage.models.families.qwen3_moe import Qwen3Moe
from ullage.models.families.rope_scaling import Theta

_SECTIONS = (24, 20, 20)


class Qwen3Vl(Qwen3, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3VLTextModel", "Qwen3VLForConditionalGeneration")

    max_position_embeddings: Count = 128_000
    rope_theta: Theta = 500_000.0

    def window(self, index: int) -> int:
        self.require(use_sliding_window=False)
        return 0

    def rope_values(self) -> dict[str, Any]:
        return plain_rope_values(super().rope_values())

    def rotary_axes(self) -> tuple[int, ...]:
        return axes_in_turn(super().rope_values(), _SECTIONS, self.head_size() // 2)


class Qwen3VlMoe(Qwen3Moe, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3VLMoeTextModel", "Qwen3VLMoeForConditionalGeneration")

    intermediate_size: Count = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    tie_word_embeddings: bool = True
    max_position_embeddings: Count = 128_000
    rope_theta: Theta = 500_000.0
    num_experts: ExpertCount = 60
    num_experts_per_tok: ExpertsPerToken = 4
    moe_intermediate_size: Count = 1408
    norm_topk_prob: bool = True

    def feed_forward(self, index: int) -> FeedForwardSpec:
        self.require(norm_topk_prob=True, use_sliding_window=False)
        part = super().feed_forward(index)
        if not isinstance(part, ExpertsSpec):
            return part
        return replace(part, names=(*part.names, replace(FUSED_EXPERTS, transposed=True)))  # as published

    def rope_values(self) -> dict[str, Any]:
        return plain_rope_values(super().rope_values())

    def rotary_axes(self) -> tuple[int, ...]:
        return axes_in_turn(super().rope_values(), _SECTIONS, self.head_size() // 2)
