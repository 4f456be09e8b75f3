"""DeepSeek-V3 and R1, and Kimi K2: latent attention, and experts in groups beside a shared one."""

import math
from collections.abc import Mapping
from typing import ClassVar

from ullage.config.layers import LatentAttentionSpec, Rope
from ullage.models.families.base import (
    Count,
    ExpertCount,
    HeadCount,
    LayerCount,
    Natural,
    Positive,
    TokenIds,
    checked_size,
)
from ullage.models.families.grouped_experts import GroupedExperts


class DeepseekV3(GroupedExperts, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = ("DeepseekV3ForCausalLM",)
    aliases: ClassVar[Mapping[str, str]] = {
        "num_local_experts": "n_routed_experts",
        "num_nextn_predict_layers": "num_mtp_layers",
    }

    vocab_size: Count = 129_280
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: LayerCount = 61
    num_attention_heads: HeadCount = 128
    num_key_value_heads: Count | None = 128  # no maths reads it: every head has its own key
    eos_token_id: TokenIds = 1
    max_position_embeddings: Count = 4096
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    first_k_dense_replace: Natural = 3
    n_routed_experts: ExpertCount = 256
    moe_intermediate_size: Count = 2048
    n_group: ExpertCount = 8
    topk_group: ExpertCount = 4
    routed_scaling_factor: Positive = 2.5
    scoring_func: str = "sigmoid"  # these three are read only by the publishers' own code
    topk_method: str = "noaux_tc"
    moe_layer_freq: Count = 1

    def mixer(self, index: int, rope: Rope) -> LatentAttentionSpec:
        self.require(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
        return LatentAttentionSpec(
            head_count=self.num_attention_heads,
            query_latent_size=self.q_lora_rank,
            latent_size=checked_size("kv_lora_rank", self.kv_lora_rank, 512),
            key_size=checked_size("qk_nope_head_dim", self.qk_nope_head_dim, 256),
            rotary_size=self.head_size(),
            value_size=checked_size("v_head_dim", self.v_head_dim, 256),
            scale=(self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * self._yarn_gain() ** 2,
            rope=rope,
            adjacent_pairs=self.rope_interleave,
            bias=self.attention_bias,
        )

    def head_size(self) -> int:
        return checked_size("qk_rope_head_dim", self.qk_rope_head_dim, 64)

    def _yarn_gain(self) -> float:
        """It applies to whole scores, and not only to their rotated part. The rope has checked these keys."""
        values = self.rope_values()
        if (values.get("rope_type") or values.get("type") or "default") == "default":
            return 1.0
        weight: float = values.get("mscale_all_dim") or 0
        return 1 + 0.1 * weight * math.log(max(values.get("factor") or 1, 1))
