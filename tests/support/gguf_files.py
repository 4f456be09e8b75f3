"""GGUF files, written by the `gguf` library as llama.cpp's converter lays them out."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

from tests.support.tiny import TINY_SHAPE, byte_tokenizer, unsettle

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen2_moe": gguf.MODEL_ARCH.QWEN2MOE,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
# The library cannot quantise to these. For each: where a block has its float16 factors, and their sizes.
_K_FACTORS = {"Q4_K": {0: 2e-4, 2: 15e-4}, "Q5_K": {0: 1e-4, 2: 15e-4}, "Q6_K": {208: 4e-5}}


def tiny_model(model_type="llama", **config):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY_SHAPE | {"initializer_range": 0.1} | config)
    model = AutoModelForCausalLM.from_config(config)
    unsettle(model)
    return model.eval()


def write_gguf(path, model, types=None, *, tokenizer=None, keys=None, tensors=None, **options):
    """`types` has a type for each pattern of names. The first that is found in a matrix's name holds.

    `keys` and `tensors` are added, or replace the usual ones, or if None remove them.
    """
    architecture = gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[model.config.model_type]]
    writer = gguf.GGUFWriter(path, architecture, **options)
    usual = _config_keys(model.config, architecture) | tokenizer_keys(tokenizer or byte_tokenizer())
    for key, value in (usual | (keys or {})).items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, values in (dict(_tensors(model)) | (tensors or {})).items():
        if values is not None:
            fitting = (kind for pattern, kind in (types or {}).items() if re.search(pattern, name))
            kind = next(fitting, "F32") if values.ndim > 1 and "ffn_gate_inp" not in name else "F32"
            writer.add_tensor(name, quantized(values, kind), raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(values, kind):
    """For a type that the library can only read, random blocks stand in for the values."""
    try:
        return gguf.quantize(values, Type[kind])
    except NotImplementedError:
        size, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
        random = np.random.default_rng(values.ravel()[:4].view(np.uint32))
        blocks = random.integers(0, 256, (values.size // size, block_bytes), dtype=np.uint8)
        for start, mean in _K_FACTORS.get(kind, {}).items():
            factors = mean * random.uniform(0.8, 1.2, (len(blocks), 1))
            blocks[:, start : start + 2] = factors.astype(np.float16).view(np.uint8)
        return blocks.reshape(*values.shape[:-1], -1)


def read_by_transformers(path, config=None):
    """Without `config`, transformers loses the rope's scaling and the sizes of heads and experts."""
    config = config or AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # This is what `from_pretrained` calls, once it has insisted on accelerate.
    tensors = load_gguf_checkpoint(str(path), return_tensors=True, model_to_load=model)["tensors"]
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    assert (missing, unexpected) == (["lm_head.weight"] * config.tie_word_embeddings, [])
    return model.eval()


def tokenizer_keys(tokenizer, pre="gpt-2", padded_size=0):
    added, spellings = tokenizer.added_tokens_decoder, {i: text for text, i in tokenizer.get_vocab().items()}
    ids = range(max(len(spellings), padded_size))

    def kind(token):
        if token in added:
            return TokenType.CONTROL if added[token].special else TokenType.USER_DEFINED
        return TokenType.NORMAL if token in spellings else TokenType.UNUSED

    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [spellings.get(token, f"[PAD{token}]") for token in ids],
        "tokenizer.ggml.token_type": [int(kind(token)) for token in ids],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges] or None,
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _config_keys(config, architecture):
    keys = {
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "expert_count": getattr(config, "num_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
    }
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def _tensors(model):
    config = model.config
    architecture = _ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().float().numpy()
        if architecture == gguf.MODEL_ARCH.LLAMA and re.search("[qk]_proj", name):
            head_size = config.head_dim or config.hidden_size // config.num_attention_heads
            values = values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2)
            values = values.reshape(parameter.shape)
        if name.endswith("gate_up_proj"):
            halves = np.split(values, 2, axis=1)
            parts = {
                name.replace("gate_up", half): each for half, each in zip(("gate", "up"), halves, strict=True)
            }
        else:
            parts = {name: values[0] if "shared_expert_gate" in name else values}
        for part, each in parts.items():
            whole_name = part if part.endswith((".weight", ".bias")) else f"{part}.weight"
            yield names.get_name(whole_name, try_suffixes=(".weight", ".bias")), np.ascontiguousarray(each)
