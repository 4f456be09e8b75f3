"""A GGUF file's tensors, under the names that transformers gives them."""

import re
from pathlib import Path

from ullage.config.layers import ExpertNames
from ullage.models.checkpoints.gguf.header import TensorEntry
from ullage.models.checkpoints.weight_file import StoredTensor

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's rope scaling, which is part of the config and no weight

EXPERT_NAMES = tuple(
    ExpertNames(gate_up=gate_up, down="mlp.experts.down_proj.weight")
    for gate_up in (
        ("mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight"),
        ("mlp.experts.gate_up_proj.weight",),
    )
)

_OUTER_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_NAME = re.compile(r"(?:blk\.(?P<layer>[0-9]+)\.)?(?P<module>\w+)\.(?P<kind>weight|bias)")


def transformers_name(name: str) -> str | None:
    if not (match := _NAME.fullmatch(name)):
        return None
    layer, module, kind = match.groups()
    prefix, modules = (f"model.layers.{layer}.", _LAYER_MODULES) if layer else ("", _OUTER_MODULES)
    return f"{prefix}{modules[module]}.{kind}" if module in modules else None


def as_stored(entry: TensorEntry, path: Path) -> StoredTensor:
    """A quantised tensor is given as its rows of bytes."""
    shape = entry.shape if entry.type in FLOAT_TYPES else (*entry.shape[:-1], entry.row_bytes)
    if entry.name.endswith(".ffn_gate_inp_shexp.weight") and len(shape) == 1:
        shape = (1, *shape)
    name = transformers_name(entry.name) or entry.name
    return StoredTensor(name, path, entry.start, FLOAT_TYPES.get(entry.type, entry.type), shape)
