"""Finds where a checkpoint says that it is quantised, and refuses what cannot be read, from small files."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import regex

from ullage.config.quantization import MATCH_TIMEOUT_SECONDS, StoredQuantization
from ullage.config.settings import Settings
from ullage.messages.errors import LoadError
from ullage.models.checkpoints.quantized.config_keys import Config, MalformedError
from ullage.models.checkpoints.quantized.methods import read_method

_AT_LOAD = ("int8", "int4", "fp8")
_AWQ_OR_GPTQ = ("auto-round", "moe_wna16")  # vLLM's names for readers of both
_REMEDY = (
    'Use the float16, bfloat16 or float32 original, which "quantization": "int8" or "int4" shrinks as it '
    "loads, or a copy in AWQ, GPTQ, FP8, NVFP4 or compressed-tensors' W4A16"
)
_NOT_IN_MLX = frozenset(("quant_method", "sym", "desc_act", "zero_point", "version"))
_LONG_MODULE_NAME = "model.language_model.layers.10.block_sparse_moe.shared_experts.gate_up_proj"


def describe_quantization(
    config: Config, read_file: Callable[[str], Config | None], settings: Settings
) -> StoredQuantization | None:
    """None for a checkpoint in floats. `read_file` gives a JSON file beside the config, if it is there."""
    stored = None
    if found := _find(config, read_file):
        file_name, key, described = found
        try:
            stored = read_method(_with_method(described, key))
            _check_patterns(stored)
        except ValueError as error:
            remedy = f"Correct it in {file_name}" if isinstance(error, MalformedError) else _REMEDY
            raise LoadError(
                f"{settings.model} cannot be served. In {file_name}: {key} marks a quantised checkpoint in "
                f"which {error}. {remedy}."
            ) from None
    check_setting(stored.method if stored else None, settings)
    return stored


def check_setting(method: str | None, settings: Settings) -> None:
    """`method` is the checkpoint's, or None if that is in floats."""
    asked, model = settings.quantization, settings.model
    if method is None and asked not in (None, *_AT_LOAD):
        raise LoadError(
            f"quantization is {asked!r}, but {model} is not quantised. Use a checkpoint in that format, "
            f"remove the setting, or set it to one that applies as the weights load: {', '.join(_AT_LOAD)}."
        )
    fitting = (None, method, *(_AWQ_OR_GPTQ if method in ("awq", "gptq") else ()))
    if method is not None and asked not in fitting:
        raise LoadError(
            f"quantization is {asked!r}, but {model} is already quantised, with {method}. Remove the "
            f"setting, or set it to {method!r}."
        )


def weight_file_names(method: str, read_file: Callable[[str], Config | None]) -> tuple[str, ...]:
    """Under which a quantised checkpoint may be. AutoGPTQ names its file after its settings."""
    names = ["model"]
    if method == "gptq" and (described := read_file("quantize_config.json")):
        default = f"gptq_model-{described.get('bits', 4)}bit-{described.get('group_size', -1)}g"
        names += [str(described.get("model_file_base_name") or default), default]
    return tuple(
        f"{name}.safetensors"
        for name in dict.fromkeys(names)
        if re.fullmatch(r"\w[\w.-]{0,199}", name, re.ASCII)
    )


def _find(config: Config, read_file: Callable[[str], Config | None]) -> tuple[str, str, Any] | None:
    """The file, the key and its value."""
    sections = [config, *(config.get(key) for key in ("text_config", "llm_config"))]
    in_config = (
        ("config.json", key, section[key])
        for section in sections
        for key in ("quantization_config", "compression_config", "quantization")
        if isinstance(section, Mapping) and section.get(key)
    )
    found = next(in_config, None)
    # ModelOpt's own file says more than the summary that it may put in config.json.
    if found is None or (isinstance(found[2], Mapping) and "quant_algo" in found[2]):
        described = (read_file("hf_quant_config.json") or {}).get("quantization")
        if isinstance(described, Mapping) and described.get("quant_algo"):
            return "hf_quant_config.json", "quantization", described
    if found is None:
        for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
            if described := read_file(name):
                return (
                    name,
                    "the file",
                    {**described, "quant_method": described.get("quant_method") or method},
                )
    return found


def _with_method(described: Any, key: str) -> Config:
    """Not every writer sets `quant_method`, or spells it as vLLM does."""
    if not isinstance(described, Mapping):
        raise MalformedError("the description is not a JSON object")
    method = described.get("quant_method")
    if described.get("quant_algo"):
        method = "modelopt"
    elif method is None and (described.get("load_in_4bit") or described.get("load_in_8bit")):
        method = "bitsandbytes"
    elif "bits" in described and _NOT_IN_MLX.isdisjoint(described):
        method = "mlx"
    elif method in ("compressed_tensors", "sparseml") or (method is None and key == "compression_config"):
        method = "compressed-tensors"
    elif method in ("auto_round", "intel/auto-round"):
        method = "auto-round"
    return {**described, "quant_method": method}


def _check_patterns(stored: StoredQuantization) -> None:
    for rule in stored.rules:
        try:
            rule.matches(_LONG_MODULE_NAME)
        except (regex.error, RecursionError) as error:
            raise MalformedError(f"the pattern {rule.pattern[:80]!r} is not valid ({error})") from None
        except TimeoutError:
            raise ValueError(
                f"the pattern {rule.pattern[:80]!r} takes over {MATCH_TIMEOUT_SECONDS} s to match a name"
            ) from None
