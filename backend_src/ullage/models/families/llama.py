"""Llama. Most other families subclass it, and override the methods for what they do differently."""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from ullage.config.checkpoint import DecoderSpec
from ullage.config.layers import (
    AttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerNorms,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    Rope,
)
from ullage.models.families.base import (
    ActivationName,
    Count,
    Family,
    HeadCount,
    LayerCount,
    LayerType,
    Positive,
    TokenIds,
    activation_of,
    checked_head_size,
)
from ullage.models.families.rope_scaling import Fraction, Lengths, RopeParameters, Theta, scale_rope


class Llama(Family, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "LLaMAForCausalLM")
    norms: ClassVar[LayerNorms] = LayerNorms()
    may_rotate_partly: ClassVar[bool] = False

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: HeadCount = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: ActivationName = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    eos_token_id: TokenIds = 2
    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Annotated[int, Meta(ge=2)] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # this and the next two were the layout before transformers 5
    rope_theta: Theta = 10_000.0
    partial_rotary_factor: Fraction | None = None

    # Methods that a family may override

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        rope, max_positions = self.rope(self.rope_values(), self.rope_theta, max_model_len)
        window_rope = self.window_rope(max_model_len) or rope
        layers = (
            self.layer(index, window_rope if self.window(index) else rope)
            for index in range(self.num_hidden_layers)
        )
        return DecoderSpec(
            layers=tuple(layers),
            hidden_size=self.hidden_size,
            vocab_size=self.vocab_size,
            max_positions=max_positions,
            norm_epsilon=self.rms_norm_eps,
            tied_head=self.tie_word_embeddings,
        )

    def layer(self, index: int, rope: Rope) -> LayerSpec:
        return LayerSpec(
            mixer=self.mixer(index, rope), feed_forward=self.feed_forward(index), norms=self.norms
        )

    def mixer(self, index: int, rope: Rope) -> MixerSpec:
        return self.attention(index, rope)

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        head_count = self.num_attention_heads
        kv_head_count = self.num_key_value_heads or head_count
        if head_count % kv_head_count:
            raise ValueError(f"num_key_value_heads ({kv_head_count}) does not divide the {head_count} heads")
        return AttentionSpec(
            head_count=head_count,
            kv_head_count=kv_head_count,
            head_size=self.head_size(),
            window=self.window(index),
            rope=rope,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp()

    def window(self, index: int) -> int:
        """The sliding window of layer `index`, or 0 for full attention."""
        return 0

    def rope_values(self) -> dict[str, Any]:
        return self.rope_scaling or self.rope_parameters or {}

    def window_rope(self, max_model_len: int | None) -> Rope | None:
        """The rope of the layers that have a window, if they have their own."""
        return None

    # Building blocks for those overrides

    def head_size(self) -> int:
        return checked_head_size(self.head_dim or self.hidden_size // self.num_attention_heads)

    def mlp(self, module: str = "mlp", size: int | None = None) -> MlpSpec:
        """The dense MLP, or a shared expert if given its module and size."""
        return MlpSpec(
            size=size or self.intermediate_size,
            activation=activation_of(self.hidden_act),
            bias=self.mlp_bias,
            input_names=(f"{module}.gate_proj", f"{module}.up_proj"),
            output_name=f"{module}.down_proj",
        )

    def experts(self, count: int, top_k: int, size: int) -> ExpertsSpec:
        self.require(mlp_bias=False)
        if top_k > count:
            raise ValueError(
                f"num_experts_per_tok is {top_k}, but a token can choose from only {count} experts"
            )
        return ExpertsSpec(count=count, top_k=top_k, size=size, activation=activation_of(self.hidden_act))

    def check_layer_types(self, layer_types: tuple[str, ...]) -> None:
        if len(layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types has {len(layer_types)} entries for {self.num_hidden_layers} layers"
            )

    def window_by_type(self, layer_types: tuple[LayerType, ...], index: int, window: int | None) -> int:
        self.check_layer_types(layer_types)
        if layer_types[index] == "full_attention":
            return 0
        if not window:
            raise ValueError("layer_types has sliding_attention, but no sliding_window is in force")
        return window

    def uniform_window(
        self, layer_types: tuple[LayerType, ...] | None, index: int, window: int | None
    ) -> int:
        """For a family in which transformers gives every layer `window`, whatever `layer_types` says."""
        if window and layer_types and "full_attention" in layer_types:
            raise ValueError(
                "layer_types has full_attention, but this family applies sliding_window to every layer. "
                "Remove layer_types, or set sliding_window to null"
            )
        return self.window_by_type(layer_types, index, window) if layer_types else window or 0

    def layer_types_by_period(self, period: int) -> tuple[LayerType, ...]:
        """Windows, with full attention in the last layer of each period."""
        return tuple(
            "sliding_attention" if (index + 1) % period else "full_attention"
            for index in range(self.num_hidden_layers)
        )

    def rope_values_of(self, layer_type: LayerType) -> dict[str, Any]:
        """For a family whose `rope_parameters` has an object for each type of layer."""
        try:
            by_type = msgspec.convert(self.rope_parameters or {}, dict[LayerType, dict[str, Any] | None])
        except msgspec.ValidationError:
            raise ValueError(
                "rope_parameters must hold full_attention and sliding_attention objects"
            ) from None
        older_layout = self.rope_scaling if layer_type == "full_attention" else None
        return (by_type.get(layer_type) or {}) | (older_layout or {})

    def rope(self, values: dict[str, Any], theta: float, max_model_len: int | None) -> tuple[Rope, int]:
        """The rope, and how many positions it is good for."""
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
