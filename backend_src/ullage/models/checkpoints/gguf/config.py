"""From a GGUF file's metadata to a decoder, by way of the config.json that the model would have had.

A ValueError says what is wrong with the file.
"""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

from msgspec.structs import replace

from ullage.config.checkpoint import DecoderSpec
from ullage.config.layers import AttentionSpec, ExpertsSpec, LayerSpec
from ullage.models.checkpoints.generation_config import sampling_defaults
from ullage.models.checkpoints.gguf.header import TensorEntry
from ullage.models.checkpoints.gguf.tensors import EXPERT_NAMES, ROPE_DIVISORS
from ullage.models.families.registry import describe_decoder

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
}
_REQUIRED_KEYS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_EXPERT_KEYS = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_YARN_KEYS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_SAMPLING_KEYS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}
# If the first of a group has a bias, all do.
_BIASED = (("attn_q", "attn_k", "attn_v"), ("attn_output",), ("ffn_down", "ffn_gate", "ffn_up"))


class GgufConfig:
    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, TensorEntry]) -> None:
        self._metadata, self._tensors = metadata, tensors
        self._architecture = str(metadata.get("general.architecture"))
        if self._architecture not in _MODEL_TYPES:
            raise ValueError(
                f"its architecture is {self._architecture[:40]!r}, and GGUF is read only for "
                f"{', '.join(_MODEL_TYPES)}. If docs/models.md lists the model's family, serve the original "
                'in transformers\' format: "quantization": "int4" or "int8" shrinks it as it loads'
            )
        self._has_experts = "blk.0.ffn_gate_inp.weight" in tensors
        is_mixtral = self._architecture == "llama" and self._has_experts
        self.model_type = "mixtral" if is_mixtral else _MODEL_TYPES[self._architecture]

    def sampling_defaults(self) -> dict[str, float | int]:
        """What it keeps of generation_config.json."""
        defaults: dict[str, float | int] = {}
        for key in filter(self._metadata.__contains__, _SAMPLING_KEYS):
            name, value = _SAMPLING_KEYS[key], self._metadata[key]
            try:
                defaults |= sampling_defaults({name: value if isinstance(value, int | float | str) else []})
            except ValueError:
                raise ValueError(
                    f"its {key} is {str(value)[:40]!r}, which is no valid {name}. Set "
                    'generation_config to "vllm", which leaves out the sampling defaults of the file'
                ) from None
        return defaults

    def decoder(self, max_model_len: int | None, rope_divisors: tuple[float, ...]) -> DecoderSpec:
        if not self._get("attention.causal", True):
            raise ValueError("its attention is not causal, and only text generation is served")
        spec, _ = describe_decoder(self._config(), max_model_len)
        layers = tuple(self._as_stored(layer, rope_divisors) for layer in spec.layers)
        self._check_tensors(len(layers))
        return replace(spec, layers=layers)

    def _check_tensors(self, block_count: int) -> None:
        needed = {"token_embd.weight", "output_norm.weight"} | {
            f"blk.{block}.{name}" for block in range(block_count) for name in self._block_tensors(block)
        }
        missing = needed - self._tensors.keys()
        extra = self._tensors.keys() - needed - {"output.weight", ROPE_DIVISORS}
        for fault, names in (("lacks", missing), ("has no place for", extra)):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise ValueError(
                    f"its {self._architecture}.block_count is {block_count}, and it {fault} the tensor "
                    f"{min(names)[:80]}{more}. Download or convert it again"
                )

    def _block_tensors(self, block: int) -> list[str]:
        modules = ["attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm"]
        if self._architecture.startswith("qwen3"):
            modules += ["attn_q_norm", "attn_k_norm"]
        if self._has_experts:
            is_fused = f"blk.{block}.ffn_gate_up_exps.weight" in self._tensors
            modules += ["ffn_gate_up_exps"] if is_fused else ["ffn_gate_exps", "ffn_up_exps"]
            modules += ["ffn_gate_inp", "ffn_down_exps"]
        else:
            modules += ["ffn_gate", "ffn_up", "ffn_down"]
        if self._has_experts and self.model_type == "qwen2_moe":
            modules += ["ffn_gate_inp_shexp", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"]
        biased = (name for group in _BIASED if f"blk.0.{group[0]}.bias" in self._tensors for name in group)
        return [*(f"{name}.weight" for name in modules), *(f"{name}.bias" for name in biased)]

    def _config(self) -> dict[str, Any]:
        keys = _REQUIRED_KEYS | (_EXPERT_KEYS if self._has_experts else {})
        if missing := [f"{self._architecture}.{key}" for key in keys if self._get(key) is None]:
            raise ValueError(f"it lacks {', '.join(missing)}. Download or convert it again")
        config = {name: self._get(key) for key, name in keys.items()} | {
            "model_type": self.model_type,
            "vocab_size": self._shape("token_embd")[0],
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "num_key_value_heads": self._get("attention.head_count_kv"),
            "head_dim": self._get("attention.key_length", self._get("rope.dimension_count")),
            "rope_theta": self._get("rope.freq_base", 10_000.0),
            "rope_scaling": self._rope_scaling(),
        }
        # Older files have no keys for the sizes of experts.
        if not self._has_experts:
            size = self._shape("blk.0.ffn_down")[-1]
            return config | {"intermediate_size": size, "mlp_bias": "blk.0.ffn_down.bias" in self._tensors}
        size = self._shape("blk.0.ffn_down_exps")[-1]
        if self.model_type == "mixtral":
            return config | {"intermediate_size": size}
        if self.model_type == "qwen2_moe":
            config["shared_expert_intermediate_size"] = self._shape("blk.0.ffn_down_shexp")[-1]
        return config | {"moe_intermediate_size": size, "norm_topk_prob": self.model_type == "qwen3_moe"}

    def _rope_scaling(self) -> dict[str, Any] | None:
        kind = self._get("rope.scaling.type", "linear")
        factor = self._get("rope.scaling.factor", self._get("rope.scale_linear"))
        if kind == "none" or (kind == "linear" and not factor):
            return None
        given = {name: value for key, name in _YARN_KEYS.items() if (value := self._get(key))}
        return {"rope_type": kind, "factor": factor, **given}

    def _as_stored(self, layer: LayerSpec, rope_divisors: tuple[float, ...]) -> LayerSpec:
        """What a config.json cannot say."""
        attention, feed_forward = layer.mixer, layer.feed_forward
        assert isinstance(attention, AttentionSpec) and attention.rope
        rope, head_size = attention.rope, attention.head_size
        if self._get("rope.dimension_count", head_size) != head_size:
            raise ValueError("it rotates only part of each head, which its architecture does not")
        if rope_divisors:
            if len(rope_divisors) != head_size // 2 or not all(0 < each < 1e6 for each in rope_divisors):
                raise ValueError(f"its rope_freqs are not {head_size // 2} positive numbers")
            rope = replace(rope, divisors=tuple(a * b for a, b in zip(rope_divisors, cycle(rope.divisors))))
        gain = self._get("rope.scaling.attn_factor", 1.0)
        if not isinstance(gain, float) or not 0 < gain < 1e6:
            raise ValueError("its rope.scaling.attn_factor is not a positive number")
        attention = replace(
            attention,
            rope=replace(rope, magnitude=rope.magnitude * gain),
            adjacent_pairs=self._architecture == "llama",
            qkv_bias="blk.0.attn_q.bias" in self._tensors,
            output_bias="blk.0.attn_output.bias" in self._tensors,
        )
        if isinstance(feed_forward, ExpertsSpec):
            feed_forward = replace(feed_forward, names=EXPERT_NAMES)
        return replace(layer, mixer=attention, feed_forward=feed_forward)

    def _get(self, key: str, default: object = None) -> Any:
        value = self._metadata.get(f"{self._architecture}.{key}", default)
        if not isinstance(value, int | float | str | None):
            raise ValueError(f"its {key} is a list, but all layers must be alike")
        return value

    def _shape(self, module: str) -> tuple[int, ...]:
        if (tensor := self._tensors.get(f"{module}.weight")) is None:
            raise ValueError(f"it lacks the tensor {module}.weight. Download or convert it again")
        return tensor.shape
