"""Tiny checkpoints of every family, and of each variation that changes the maths."""

import json

from tests.support.original_layouts import save_internlm2, save_qwen
from tests.support.tiny import TINY_VOCAB_SIZE, save_tiny

LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
GEMMA3 = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 21, "sliding_window_pattern": 2}
OPT = {"ffn_dim": 96, "init_std": 0.2}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
QWEN2_MOE = QWEN_EXPERTS | {"shared_expert_intermediate_size": 48}
GLM4_MOE = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "head_dim": 32}
ALTERNATING = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
DELTA_NET_LAST = {"layer_types": ["full_attention", "linear_attention"]}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 4, "ssm_state_size": 32, "head_dim": 16}
NEMOTRON_EXPERTS = MAMBA | {
    "n_routed_experts": 6,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 2.5,
}
LATENT = GLM4_MOE | {
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0} | ALTERNATING
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": TINY_VOCAB_SIZE,
    "final_logit_softcapping": 3.0,
}
GEMMA4_EXPERTS = GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
MINISTRAL3_ROPE = YARN | {"original_max_position_embeddings": 40, "factor": 51.2, "llama_4_scaling_beta": 0.1}

# Name: model_type and config. One of each family, with what its real checkpoints use.
FAMILY_CASES = {
    "llama": ("llama", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500_000.0}}),
    "mistral": ("mistral", {"sliding_window": 37}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN | {"rope_theta": 1e6}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": 45, "partial_rotary_factor": 0.75}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gpt2": ("gpt2", {}),
    "opt": ("opt", OPT),
    "granite": ("granite", GRANITE),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "gemma2": (
        "gemma2",
        {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 21}
        | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
    ),
    "olmo3": ("olmo3", ALTERNATING | {"rope_scaling": YARN}),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2_moe": ("qwen2_moe", QWEN2_MOE),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "glm4_moe": (
        "glm4_moe",
        GLM4_MOE
        | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
        | {"use_qk_norm": True, "attention_bias": True},
    ),
    "minimax_m2": ("minimax_m2", EXPERTS | {"head_dim": 32, "rotary_dim": 16}),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | QWEN2_MOE | DELTA_NET_LAST),
    "qwen3_next": ("qwen3_next", DELTA_NET | QWEN2_MOE | {"mlp_only_layers": [0]}),
    "nemotron_h": (
        "nemotron_h",
        NEMOTRON_EXPERTS | {"hybrid_override_pattern": "M-*E", "moe_latent_size": 32},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "gpt_oss": ("gpt_oss", EXPERTS | {"head_dim": 16, "sliding_window": 21, "rope_parameters": YARN}),
    "gemma4": ("gemma4_text", GEMMA4_SMALL),
    "gemma4_moe": ("gemma4_text", GEMMA4_EXPERTS),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL3_ROPE}),
    "qwen": ("qwen", {"rope_theta": 5000.0}),
    "internlm2": ("internlm2", {"rope_theta": 1e6}),
}
VARIATIONS = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama-wide-heads": ("llama", {"head_dim": 48, "rms_norm_eps": 0.01}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama-yarn-mscale": (
        "llama",
        {
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False, "beta_fast": 16.0}
        },
    ),
    "llama-yarn-magnitude": (
        "llama",
        {"rope_parameters": YARN | {"attention_factor": 1.3, "beta_slow": 2.0}},
    ),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2-windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1}),
    "qwen2-unused-window": ("qwen2", {"sliding_window": 30, "max_window_layers": 0}),
    "qwen3-biases": ("qwen3", {"head_dim": 16, "attention_bias": True}),
    "phi3-longrope": (
        "phi3",
        {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 128, "rope_parameters": LONGROPE},
    ),
    "gemma3-linear": ("gemma3_text", GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gpt2-scaled-by-depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    "opt-no-biases": ("opt", OPT | {"enable_bias": False, "activation_function": "gelu"}),
    "smollm3-windows": (
        "smollm3",
        {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 30},
    ),
    "gemma2-uncapped": (
        "gemma2",
        {"head_dim": 16, "attn_logit_softcapping": None, "final_logit_softcapping": None},
    ),
    "mixtral-window": ("mixtral", EXPERTS | {"sliding_window": 37, "num_experts_per_tok": 6}),
    "qwen2_moe-dense-layer": (
        "qwen2_moe",
        QWEN2_MOE | {"decoder_sparse_step": 2, "norm_topk_prob": True, "qkv_bias": False},
    ),
    "qwen2_moe-windows": ("qwen2_moe", QWEN2_MOE | {"use_sliding_window": True, "sliding_window": 30}),
    "qwen3_moe-dense-layer": (
        "qwen3_moe",
        QWEN_EXPERTS | {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 30},
    ),
    "glm4_moe-one-group": (
        "glm4_moe",
        GLM4_MOE | {"first_k_dense_replace": 0, "n_shared_experts": 2, "norm_topk_prob": False},
    ),
    "qwen3_5-biases": (
        "qwen3_5_text",
        DELTA_NET | {"attention_bias": True, "linear_conv_kernel_dim": 2, "linear_num_value_heads": 4},
    ),
    "nemotron_h-biases": (
        "nemotron_h",
        MAMBA
        | {"hybrid_override_pattern": "*-M", "use_bias": True, "mlp_bias": True, "use_conv_bias": False},
    ),
    "nemotron_h-wide-experts": ("nemotron_h", NEMOTRON_EXPERTS | {"hybrid_override_pattern": "EM*"}),
    "deepseek_v3-direct-queries": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "rms_norm_eps": 0.01},
    ),
    "deepseek_v3-no-shared-expert": ("deepseek_v3", LATENT | {"n_shared_experts": 0}),
    "gemma4-widest-heads": ("gemma4_text", GEMMA4 | {"head_dim": 256, "global_head_dim": 512}),
    "internlm2-biases": ("internlm2", {"attention_bias": True}),
}
CASES = FAMILY_CASES | VARIATIONS
EXPERT_FAMILIES = [
    "granitemoe",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "glm4_moe",
    "minimax_m2",
    "qwen3_next",
    "deepseek_v3",
    "nemotron_h",
]
MAX_POSITIONS = 2048


def save_case(folder, name):
    model_type, config = CASES[name]
    # transformers edits the dictionaries that it is given.
    config = json.loads(json.dumps(config)) | {"max_position_embeddings": MAX_POSITIONS}
    if save := {"qwen": save_qwen, "internlm2": save_internlm2}.get(model_type):
        return save(folder, **config)
    return save_tiny(folder, model_type, **config)


def edit_json(path, drop=(), **changes):
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(values | changes))
