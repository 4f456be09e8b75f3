"""Tiny checkpoints laid out as models that bring their own code publish them. The oracle is their twin."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import save_tiny

QWEN_NAMES = {
    "model.": "transformer.",
    "layers.": "h.",
    "embed_tokens": "wte",
    "transformer.norm": "transformer.ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn.qkv": "attn.c_attn",
    "self_attn.o_proj": "attn.c_proj",
    "gate_proj": "w2",
    "up_proj": "w1",
    "down_proj": "c_proj",
}
INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.qkv": "attention.wqkv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")


def save_qwen(folder, **config):
    """First-generation Qwen. Within `seq_length`, which is all its positions here, it is Qwen2."""
    model = save_tiny(folder, "qwen2", num_key_value_heads=4, **config)
    twin = model.config
    _rewrite(
        folder,
        lambda tensors: _renamed(_fused(tensors, 1), QWEN_NAMES),
        {key: getattr(twin, key) for key in _SIZES}
        | {
            "model_type": "qwen",
            "architectures": ["QWenLMHeadModel"],
            "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"},
            "intermediate_size": 2 * twin.intermediate_size,
            "kv_channels": twin.hidden_size // twin.num_attention_heads,
            "layer_norm_epsilon": twin.rms_norm_eps,
            "rotary_emb_base": twin.rope_parameters["rope_theta"],
            "rotary_pct": 1.0,
            "seq_length": twin.max_position_embeddings,
            "no_bias": True,
            "use_dynamic_ntk": True,
            "use_logn_attn": True,
            "tie_word_embeddings": False,
        },
    )
    return model


def save_internlm2(folder, **config):
    model = save_tiny(folder, "llama", **config)
    twin = model.config
    _rewrite(folder, lambda tensors: as_internlm2(tensors, twin.num_key_value_heads), internlm2_config(twin))
    return model


def as_internlm2(llama_tensors, kv_head_count):
    return _renamed(_fused(llama_tensors, kv_head_count), INTERNLM2_NAMES)


def internlm2_config(llama):
    kept = (*_SIZES, "intermediate_size", "num_key_value_heads", "rms_norm_eps", "eos_token_id")
    return {key: getattr(llama, key) for key in kept} | {
        "model_type": "internlm2",
        "architectures": ["InternLM2ForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_internlm2.InternLM2Config"},
        "bias": llama.attention_bias,
        "rope_theta": llama.rope_parameters["rope_theta"],
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
    }


def _rewrite(folder, convert, config):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in convert(load_file(path)).items()}
    path.unlink()
    save_file(tensors, path)
    (folder / "config.json").write_text(json.dumps(config))


def _fused(tensors, group_count):
    tensors = dict(tensors)
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        groups = torch.cat([part.unflatten(0, (group_count, -1)) for part in parts], dim=1)
        tensors[name.replace("q_proj", "qkv")] = groups.flatten(0, 1)
    return tensors


def _renamed(tensors, names):
    for old, new in names.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors
