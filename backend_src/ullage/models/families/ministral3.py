"""Ministral 3 and Devstral 2: Mistral with queries that grow past the length it was trained on."""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ullage.config.layers import AttentionSpec, QueryScale, Rope
from ullage.models.families.base import Count, LayerCount, Positive
from ullage.models.families.mistral import Mistral
from ullage.models.families.rope_scaling import without

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class _QueryScaling(Struct):
    llama_4_scaling_beta: Annotated[float, Meta(ge=0, le=100)] = 0.0
    original_max_position_embeddings: Count | None = None


class Ministral3(Mistral, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = ("Ministral3ForCausalLM",)

    vocab_size: Count = 131_072
    num_hidden_layers: LayerCount = 34
    head_dim: Count | None = 128
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Count = 262_144
    sliding_window: Count | None = None

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        scaling = msgspec.convert(super().rope_values() or _YARN, _QueryScaling)
        pretrained = self.original_max_position_embeddings or scaling.original_max_position_embeddings
        length = pretrained or self.max_position_embeddings
        scale = QueryScale(kind="steps", length=length, gain=scaling.llama_4_scaling_beta)
        return replace(super().attention(index, rope), query_scale=scale if scale.gain else None)

    def window(self, index: int) -> int:
        return self.uniform_window(self.layer_types, index, self.sliding_window)

    def rope_values(self) -> dict[str, Any]:
        return without(super().rope_values() or _YARN, "llama_4_scaling_beta", "max_position_embeddings")
