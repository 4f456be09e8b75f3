"""gpt-oss: attention sinks, windows in every other layer, and clamped experts with biases."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec.structs import replace

from ullage.config.layers import AttentionSpec, ExpertNames, ExpertsSpec, Rope
from ullage.models.families.base import (
    Count,
    ExpertCount,
    ExpertsPerToken,
    LayerCount,
    LayerType,
    Positive,
    TokenIds,
)
from ullage.models.families.llama import Llama
from ullage.models.families.rope_scaling import Theta

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_EXPERTS = ExpertNames(
    router="mlp.router.weight",
    gate_up=("mlp.experts.gate_up_proj",),
    down="mlp.experts.down_proj",
    transposed=True,
    alternating=True,
)


class GptOss(Llama, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = ("GptOssForCausalLM",)
    aliases: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}

    vocab_size: Count = 201_088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    eos_token_id: TokenIds = None
    max_position_embeddings: Count = 131_072
    rope_theta: Theta = 150_000.0
    sliding_window: Count | None = 128
    layer_types: tuple[LayerType, ...] | None = None
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: ExpertsPerToken = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        return replace(super().attention(index, rope), sinks=True)

    def feed_forward(self, index: int) -> ExpertsSpec:
        self.require(swiglu_alpha=1.702, swiglu_limit=7.0)
        experts = self.experts(self.num_local_experts, self.num_experts_per_tok, self.intermediate_size)
        return replace(experts, activation="clamped_swiglu", bias=True, names=(_EXPERTS,))

    def window(self, index: int) -> int:
        return self.window_by_type(
            self.layer_types or self.layer_types_by_period(2), index, self.sliding_window
        )

    def rope_values(self) -> dict[str, Any]:
        return super().rope_values() or _YARN
