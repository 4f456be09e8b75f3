"""Llama, and the families that differ from it in a few details."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from ullage.config.checkpoint import AttentionSpec, DecoderSpec, Rope, TensorNames
from ullage.models.families.base import (
    ActivationName,
    Count,
    Family,
    LayerCount,
    Positive,
    activation_of,
    checked_head_size,
)
from ullage.models.families.rope_scaling import Fraction, Lengths, RopeParameters, Theta, scale_rope

LayerType = Literal["full_attention", "sliding_attention"]


class Llama(Family, frozen=True, kw_only=True):
    may_rotate_partly: ClassVar[bool] = False

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: ActivationName = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    eos_token_id: int | tuple[int, ...] | None = 2
    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Annotated[int, Meta(ge=2)] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # this and the next two were the layout before transformers 5
    rope_theta: Theta = 10_000.0
    partial_rotary_factor: Fraction | None = None

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        head_count = self.num_attention_heads
        kv_head_count = self.num_key_value_heads or head_count
        if head_count % kv_head_count:
            raise ValueError(f"num_key_value_heads ({kv_head_count}) does not divide the {head_count} heads")
        rope, max_positions = self.rope(self.rope_values(), self.rope_theta, max_model_len)
        return DecoderSpec(
            layer_count=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            head_count=head_count,
            kv_head_count=kv_head_count,
            head_size=self.head_size(),
            mlp_size=self.intermediate_size,
            vocab_size=self.vocab_size,
            max_positions=max_positions,
            attention=tuple(AttentionSpec(window=window, rope=rope) for window in self.windows()),
            activation=activation_of(self.hidden_act),
            norm_epsilon=self.rms_norm_eps,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            mlp_bias=self.mlp_bias,
            tied_head=self.tie_word_embeddings,
        )

    def head_size(self) -> int:
        return checked_head_size(self.head_dim or self.hidden_size // self.num_attention_heads)

    def windows(self) -> list[int]:
        """Each layer's sliding window, or 0. A shorter list is repeated."""
        return [0]

    def rope_values(self) -> dict[str, Any]:
        return self.rope_scaling or self.rope_parameters or {}

    def rope(self, values: dict[str, Any], theta: float, max_model_len: int | None) -> tuple[Rope, int]:
        try:
            given = msgspec.convert(values, RopeParameters)
        except msgspec.ValidationError as error:
            raise ValueError(f"in the rope parameters: {error}") from None
        fraction = given.partial_rotary_factor or self.partial_rotary_factor or 1.0
        if fraction != 1 and not self.may_rotate_partly:
            raise ValueError(f"partial_rotary_factor is {fraction}, but this family rotates whole heads")
        pretrained = self.original_max_position_embeddings or given.original_max_position_embeddings
        configured = self.max_position_embeddings
        lengths = Lengths(configured=configured, pretrained=pretrained or configured, wanted=max_model_len)
        plain = Rope(theta=given.rope_theta or theta, fraction=fraction)
        return scale_rope(plain, self.head_size(), given, lengths)


class Mistral(Llama, frozen=True, kw_only=True):
    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131_072
    sliding_window: Count | None = 4096
    layer_types: tuple[LayerType, ...] | None = None

    def windows(self) -> list[int]:
        if self.layer_types is None:
            return [self.sliding_window or 0]
        return _windows(self.layer_types, self.num_hidden_layers, self.sliding_window)


class Qwen2(Llama, frozen=True, kw_only=True):
    vocab_size: Count = 151_936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    eos_token_id: int | tuple[int, ...] | None = None
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28
    layer_types: tuple[LayerType, ...] | None = None

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        return replace(super().spec(max_model_len), qkv_bias=True, output_bias=False)

    def windows(self) -> list[int]:
        window = self.sliding_window if self.use_sliding_window else None
        if self.layer_types is not None:
            return _windows(self.layer_types, self.num_hidden_layers, window)
        return [
            window or 0 if index >= self.max_window_layers else 0 for index in range(self.num_hidden_layers)
        ]


class Qwen3(Qwen2, frozen=True, kw_only=True):
    head_dim: Count | None = 128

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        return replace(Llama.spec(self, max_model_len), head_norms=True)


class Phi3(Llama, frozen=True, kw_only=True):
    may_rotate_partly: ClassVar[bool] = True

    vocab_size: Count = 32064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    rms_norm_eps: Positive = 1e-5
    eos_token_id: int | tuple[int, ...] | None = 32000
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Annotated[int, Meta(ge=2)] | None = 4096
    sliding_window: Count | None = None

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        names = TensorNames(qkv=("self_attn.qkv_proj",), mlp_input=("mlp.gate_up_proj",))
        return replace(super().spec(max_model_len), names=names)

    def windows(self) -> list[int]:
        return [self.sliding_window or 0]

    def rope_values(self) -> dict[str, Any]:
        values = super().rope_values()
        early_name = values.get("rope_type", values.get("type")) in ("su", "yarn")
        return values | {"rope_type": "longrope"} if early_name else values


class Gemma3(Llama, frozen=True, kw_only=True):
    vocab_size: Count = 262_208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    eos_token_id: int | tuple[int, ...] | None = 1
    max_position_embeddings: Count = 131_072
    rope_theta: Theta = 1_000_000.0
    rope_local_base_freq: Theta = 10_000.0
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count | None = 4096
    sliding_window_pattern: Count = 6
    layer_types: tuple[LayerType, ...] | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = False

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        self.require(attn_logit_softcapping=None, final_logit_softcapping=None)
        if self.use_bidirectional_attention:
            self.require(use_bidirectional_attention=False)
        spec = super().spec(max_model_len)
        local_rope, _ = self.rope(
            self._rope_of("sliding_attention"), self.rope_local_base_freq, max_model_len
        )
        scale = self.query_pre_attn_scalar**-0.5
        return replace(
            spec,
            attention=tuple(
                replace(kind, scale=scale, rope=local_rope if kind.window else kind.rope)
                for kind in spec.attention
            ),
            activation=activation_of(self.hidden_activation),
            norm="rms_plus_one",
            head_norms=True,
            update_norms=True,
            embedding_scale=self.hidden_size**0.5,
            names=TensorNames(mlp_norm="pre_feedforward_layernorm"),
        )

    def windows(self) -> list[int]:
        count, period = self.num_hidden_layers, self.sliding_window_pattern
        pattern: list[LayerType] = [
            "sliding_attention" if (index + 1) % period else "full_attention" for index in range(count)
        ]
        return _windows(self.layer_types or tuple(pattern), count, self.sliding_window)

    def rope_values(self) -> dict[str, Any]:
        return self._rope_of("full_attention") | (self.rope_scaling or {})

    def _rope_of(self, layer_type: LayerType) -> dict[str, Any]:
        try:
            by_type = msgspec.convert(self.rope_parameters or {}, dict[LayerType, dict[str, Any] | None])
        except msgspec.ValidationError:
            raise ValueError(
                "rope_parameters must hold full_attention and sliding_attention objects"
            ) from None
        return by_type.get(layer_type) or {}


def _windows(layer_types: tuple[LayerType, ...], layer_count: int, window: int | None) -> list[int]:
    if len(layer_types) != layer_count:
        raise ValueError(f"layer_types has {len(layer_types)} entries for {layer_count} layers")
    if "sliding_attention" in layer_types and window is None:
        raise ValueError("layer_types has sliding_attention, but no sliding_window is in force")
    return [window or 0 if layer_type == "sliding_attention" else 0 for layer_type in layer_types]
