"""Gemma 4's text model. Its layers of full attention have wider heads than those with a window.

The small models add per-layer inputs and share keys and values among their last layers, and one has experts.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from ullage.config.checkpoint import DecoderSpec
from ullage.config.layers import (
    AttentionSpec,
    ExpertNames,
    FeedForwardSpec,
    LayerNorms,
    LayerSpec,
    MlpAndExpertsSpec,
    PerLayerInputSpec,
    Rope,
)
from ullage.models.families.base import (
    ActivationName,
    Count,
    ExpertCount,
    ExpertsPerToken,
    LayerCount,
    LayerType,
    Natural,
    Positive,
    TokenIds,
    activation_of,
)
from ullage.models.families.gemma2 import Gemma2
from ullage.models.families.llama import Llama
from ullage.models.families.rope_scaling import without

_ROPES: Mapping[LayerType, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 10_000.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
_FUSED_EXPERTS = ExpertNames(
    router="router.proj.weight", gate_up=("experts.gate_up_proj",), down="experts.down_proj"
)
_EXPERTS = replace(
    _FUSED_EXPERTS,
    gate_up=("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"),
    down="experts.{}.down_proj.weight",
)


class _Heads(Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4(Llama, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = (
        "Gemma4ForCausalLM",
        "Gemma4TextModel",
        "Gemma4ForConditionalGeneration",
    )
    norms: ClassVar[LayerNorms] = Gemma2.norms

    vocab_size: Count = 262_144
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    global_head_dim: Count | None = 512  # transformers saves this and the next as per_layer_config
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[Annotated[str, Meta(pattern=r"^\d{1,4}$")], _Heads] | None = None
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    eos_token_id: TokenIds = 1
    max_position_embeddings: Count = 131_072
    sliding_window: Count = 512
    layer_types: tuple[LayerType, ...] | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None  # only among the tokens of an image
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Natural = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Count = 262_144
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0, le=4096, multiple_of=16)] | None = 256
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: ExpertsPerToken | None = None
    moe_intermediate_size: Count | None = None

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        self.require(partial_rotary_factor=None)  # it belongs among one type of layer's rope_parameters
        spec, layer_count = super().spec(max_model_len), self.num_hidden_layers
        per_layer_input = None
        if size := self.hidden_size_per_layer_input:
            self.require(vocab_size_per_layer_input=self.vocab_size)
            per_layer_input = PerLayerInputSpec(size=size, activation=activation_of(self.hidden_activation))
        # The published files keep these for the layers that read another's keys and values.
        unused = (f"*layers.{index}.self_attn.[kv]_*" for index in range(self._first_sharing(), layer_count))
        return replace(
            spec,
            embedding_scale=self.hidden_size**0.5,
            logit_soft_cap=self.final_logit_softcapping or 0.0,
            per_layer_input=per_layer_input,
            names=replace(spec.names, unused=(*spec.names.unused, *unused)),
        )

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        norms = replace(self.norms, before_feed_forward=None) if self.enable_moe_block else self.norms
        return replace(super().layer(index, rope), norms=norms, scale_name="layer_scalar")

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        own = self._of_layer(index)
        attention = replace(
            Llama.attention(own, index, own._layer_rope(self._types()[index])),
            scale=1.0,
            qk_norm="each_head",
            value_norm=True,
            values_are_keys=self.attention_k_eq_v and not self.window(index),
        )
        if index < self._first_sharing():
            return attention
        sources = [
            other for other in range(self._first_sharing()) if self._types()[other] == self._types()[index]
        ]
        if not sources or self.attention(sources[-1], rope) != attention:
            raise ValueError(
                f"num_kv_shared_layers is {self.num_kv_shared_layers}, which leaves layer {index} no earlier "
                "layer of its type and shape to read keys and values from"
            )
        return replace(attention, kv_layer=sources[-1])

    def feed_forward(self, index: int) -> FeedForwardSpec:
        activation = activation_of(self.hidden_activation)
        is_wide = self.use_double_wide_mlp and index >= self._first_sharing()
        mlp = replace(self.mlp(size=self.intermediate_size * (2 if is_wide else 1)), activation=activation)
        if not self.enable_moe_block:
            return mlp
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        experts = replace(
            self.experts(self.num_experts, self.top_k_experts, self.moe_intermediate_size),
            activation=activation,
            names=(_FUSED_EXPERTS, _EXPERTS),
            expert_scales_name="router.per_expert_scale",
        )
        return MlpAndExpertsSpec(mlp=mlp, experts=experts)

    def window(self, index: int) -> int:
        return self.window_by_type(self._types(), index, self.sliding_window)

    def rope_values(self) -> dict[str, Any]:
        return {}  # each layer works out its own

    def _types(self) -> tuple[LayerType, ...]:
        """transformers gives the last layer full attention, whatever the file says."""
        return (*(self.layer_types or self.layer_types_by_period(6))[:-1], "full_attention")

    def _first_sharing(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _of_layer(self, index: int) -> "Gemma4":
        """This config, with one layer's heads."""
        if self.per_layer_config is not None:
            heads = {int(key): value for key, value in self.per_layer_config.items()}.get(index, _Heads())
        elif self.window(index):
            heads = _Heads()
        else:
            heads = _Heads(
                self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None
            )
        return replace(
            self,
            head_dim=heads.head_dim or self.head_dim,
            num_key_value_heads=heads.num_key_value_heads or self.num_key_value_heads,
        )

    def _layer_rope(self, layer_type: LayerType) -> Rope:
        values = self.rope_values_of(layer_type) or _ROPES[layer_type]
        if values.get("rope_type") != "proportional":
            return self.rope(values, self.rope_theta, None)[0]
        # The frequencies are those of a whole head, but only the first pairs turn.
        fraction, pair_count = values.get("partial_rotary_factor", 1), self.head_size() // 2
        if not isinstance(fraction, int | float) or not 0 < fraction <= 1:
            raise ValueError("the rope's partial_rotary_factor must be above 0, and at most 1")
        linear = {"factor": 1} | without(values, "partial_rotary_factor") | {"rope_type": "linear"}
        rope, turning_count = self.rope(linear, self.rope_theta, None)[0], int(fraction * pair_count)
        return replace(
            rope, divisors=rope.divisors * turning_count + (math.inf,) * (pair_count - turning_count)
        )


class Gemma4Unified(Gemma4, frozen=True, kw_only=True):
    """Gemma 4 12B, which has neither per-layer inputs nor experts."""

    architectures: ClassVar[tuple[str, ...]] = (
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedTextModel",
        "Gemma4UnifiedForConditionalGeneration",
    )

    max_position_embeddings: Count = 262_144
    sliding_window: Count = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    hidden_size_per_layer_input: Literal[0] | None = 0
