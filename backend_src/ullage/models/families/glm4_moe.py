"""GLM-4.5 and its successors: dense first layers, then experts in groups beside a shared one."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from msgspec.structs import replace

from ullage.config.layers import AttentionSpec, Rope
from ullage.models.families.base import Count, LayerCount, Positive, TokenIds
from ullage.models.families.grouped_experts import GroupedExperts
from ullage.models.families.rope_scaling import Fraction


class Glm4Moe(GroupedExperts, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = ("Glm4MoeForCausalLM",)
    aliases: ClassVar[Mapping[str, str]] = {
        "num_local_experts": "n_routed_experts",
        "num_nextn_predict_layers": "num_mtp_layers",
    }
    may_rotate_partly: ClassVar[bool] = True

    vocab_size: Count = 151_552
    intermediate_size: Count = 10944
    num_hidden_layers: LayerCount = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5
    eos_token_id: TokenIds = None
    max_position_embeddings: Count = 131_072
    partial_rotary_factor: Fraction | None = 0.5
    use_qk_norm: bool = False

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        qk_norm: Literal["each_head"] | None = "each_head" if self.use_qk_norm else None
        return replace(super().attention(index, rope), qk_norm=qk_norm, output_bias=False)
