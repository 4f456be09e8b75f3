"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without a rope, an MLP, or experts."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from ullage.config.checkpoint import DecoderSpec, TensorNames
from ullage.config.layers import (
    Activation,
    ExpertNames,
    ExpertsSpec,
    LayerNorms,
    LayerSpec,
    MambaSpec,
    MlpSpec,
    Rope,
)
from ullage.models.families.base import (
    ActivationName,
    Count,
    ExpertCount,
    ExpertsPerToken,
    Positive,
    TapCount,
    activation_of,
    check_divides,
    checked_size,
)
from ullage.models.families.grouped_experts import GroupedExperts

_BlockType = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]
_BY_LETTER: Mapping[str, _BlockType] = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_MOST_LAYERS = 1024
_NORMS = LayerNorms(before_mixer="norm", before_feed_forward="norm")
_NAMES = TensorNames(
    roots=("backbone.", "model.", ""),
    unused=("mtp.*", "*.mtp.*"),
    embedding="embeddings",
    final_norm="norm_f",
)
_EXPERTS = ExpertNames(
    router="mixer.gate.weight",
    selection_bias="mixer.gate.e_score_correction_bias",
    gate_up=("mixer.experts.{}.up_proj.weight",),
    down="mixer.experts.{}.down_proj.weight",
)
_FUSED_EXPERTS = replace(_EXPERTS, gate_up=("mixer.experts.up_proj",), down="mixer.experts.down_proj")
_NO_STEP_LIMITS = (None, "Infinity", {"__float__": "Infinity"})  # as writers of strict JSON spell it


class NemotronH(GroupedExperts, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = ("NemotronHForCausalLM",)
    aliases: ClassVar[Mapping[str, str]] = {
        "attention_head_dim": "head_dim",
        "layer_types": "layers_block_type",
        "num_local_experts": "n_routed_experts",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_n_groups": "n_groups",
    }

    vocab_size: Count = 131_072
    intermediate_size: Count = 21504
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 4096
    layers_block_type: tuple[_BlockType, ...] | None = None
    hybrid_override_pattern: str = "ME*-"
    layer_norm_epsilon: Positive = 1e-5
    sliding_window: Count | None = None
    mlp_hidden_act: Literal["relu2"] | ActivationName = "relu2"
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    n_groups: Count = 8
    ssm_state_size: Count = 128
    conv_kernel: TapCount = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: tuple[Any, Any] = (0.0, float("inf"))
    n_routed_experts: ExpertCount = 8
    num_experts_per_tok: ExpertsPerToken = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        self.require(attention_bias=False, sliding_window=None)
        return DecoderSpec(
            layers=tuple(map(self._block, self._block_types())),
            hidden_size=self.hidden_size,
            vocab_size=self.vocab_size,
            max_positions=self.max_position_embeddings,
            norm_epsilon=self.layer_norm_epsilon,
            tied_head=self.tie_word_embeddings,
            names=_NAMES,
        )

    def mlp(self, module: str = "mixer", size: int | None = None) -> MlpSpec:
        mlp = super().mlp(module, size)
        return replace(mlp, activation=self._activation(), gated=False, input_names=mlp.input_names[1:])

    def _block_types(self) -> tuple[_BlockType, ...]:
        if self.layers_block_type is None and not set(self.hybrid_override_pattern) <= set(_BY_LETTER):
            raise ValueError(f"hybrid_override_pattern may have only the letters {' '.join(_BY_LETTER)}")
        types = self.layers_block_type or tuple(_BY_LETTER[letter] for letter in self.hybrid_override_pattern)
        if len(types) > _MOST_LAYERS or set(types) <= {"mlp", "moe"}:
            raise ValueError(
                f"layers_block_type or hybrid_override_pattern must list at most {_MOST_LAYERS} layers, with "
                "attention or Mamba among them"
            )
        return types

    def _block(self, block_type: _BlockType) -> LayerSpec:
        if block_type in ("mlp", "moe"):
            feed_forward = self.mlp() if block_type == "mlp" else self._experts()
            return LayerSpec(mixer=None, feed_forward=feed_forward, norms=_NORMS)
        if block_type in ("mamba", "linear_attention"):
            return LayerSpec(mixer=self._mamba(), feed_forward=None, norms=_NORMS)
        names = ("mixer.q_proj", "mixer.k_proj", "mixer.v_proj")
        attention = replace(self.attention(0, Rope()), rope=None, qkv_names=names, output_name="mixer.o_proj")
        return LayerSpec(mixer=attention, feed_forward=None, norms=_NORMS)

    def _mamba(self) -> MambaSpec:
        least, most = self.time_step_limit
        if least != 0 or not (most in _NO_STEP_LIMITS or (isinstance(most, float) and most >= 1e30)):
            raise ValueError(
                "time_step_limit is set, but only [0, Infinity], which limits nothing, is supported"
            )
        check_divides("n_groups", self.n_groups, "mamba_num_heads", self.mamba_num_heads)
        return MambaSpec(
            head_count=self.mamba_num_heads,
            key_head_count=self.n_groups,
            key_size=checked_size("ssm_state_size", self.ssm_state_size, 256),
            value_size=checked_size("mamba_head_dim", self.mamba_head_dim, 256),
            tap_count=self.conv_kernel,
            bias=self.use_bias,
            convolution_bias=self.use_conv_bias,
        )

    def _experts(self) -> ExpertsSpec:
        self.require(n_shared_experts=1)
        return replace(
            self.routed_experts(),
            activation=self._activation(),
            gated=False,
            latent_size=self.moe_latent_size,
            shared=self.mlp("mixer.shared_experts", self.moe_shared_expert_intermediate_size),
            names=(_EXPERTS, _FUSED_EXPERTS),
        )

    def _activation(self) -> Activation:
        return "relu2" if self.mlp_hidden_act == "relu2" else activation_of(self.mlp_hidden_act)
