"""What each method's config says. A `ValueError` names a key whose value is not implemented."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from ullage.config.quantization import MatrixRole, Rule, Scheme, StoredQuantization
from ullage.models.checkpoints.quantized.config_keys import (
    Config,
    choice_of,
    group_size_of,
    in_blocks,
    read_key,
    refuse_set,
    unsupported,
)
from ullage.models.checkpoints.quantized.module_lists import EVERY_ROLE, any_of, left_out_rules, module_rules
from ullage.models.checkpoints.quantized.presets import preset_weights

FP8 = Scheme(packing="bytes", codes="e4m3", scale_dtype="float32")
INT8 = replace(FP8, codes="uint8")
MXFP8 = replace(FP8, group_size=32, scale_dtype="float8_e8m0fnu")
MXFP4 = replace(MXFP8, packing="fp4", codes="e2m1")
NVFP4 = replace(MXFP4, group_size=16, scale_dtype="float8_e4m3fn")

_LINEAR: tuple[MatrixRole, ...] = ("head", "layer")
_LAYER: tuple[MatrixRole, ...] = ("layer",)
_MODELOPT_ALGORITHMS = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": replace(FP8, group_size=128, group_rows=128),
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "W4A8_NVFP4_FP8": NVFP4,
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": MXFP4,
}
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
# Each changes what the stored weights mean.
_TRANSFORMS = ("transform_config", "rotation", "rotation_config", "hadamard_config", "adapter")


def read_method(config: Config) -> StoredQuantization:
    refuse_set(config, *_TRANSFORMS)
    return _METHODS[choice_of(config, "quant_method", *_METHODS, required=True)](config)


def _awq(config: Config) -> StoredQuantization:
    for key in ("version", "format", "checkpoint_format"):
        choice_of(config, key, "gemm")
    if config.get("backend") == "llm-awq":
        raise unsupported(config, "backend")
    # AutoAWQ's own file has other names for the first two.
    bits_key, group_key = ("w_bit", "q_group_size") if "w_bit" in config else ("bits", "group_size")
    scheme = Scheme(
        packing="awq",
        codes=f"uint{choice_of(config, bits_key, 4)}",
        group_size=group_size_of(config, group_key, 128),
        symmetric=not read_key(config, "zero_point", bool, True),
    )
    return _stored("awq", *left_out_rules(config, "modules_to_not_convert"), Rule("", scheme))


def _gptq(config: Config) -> StoredQuantization:
    choice_of(config, "pack_dtype", "int32")
    refuse_set(config, "is_marlin_format")
    formats = {choice_of(config, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
    packing = "gptq_v2" if "gptq_v2" in formats else "gptq"
    scheme = _gptq_scheme(config, packing)
    rules = list(left_out_rules(config, "modules_to_not_convert"))
    roles = _LINEAR if read_key(config, "lm_head", bool, False) else _LAYER  # `dynamic` may name a float head
    for key, changes in read_key(config, "dynamic", dict[str, dict[str, Any]], {}).items():
        changed = None if key.startswith("-:") else _gptq_scheme({**config, **changes}, packing)
        rules.append(Rule(f"^(?:{key.removeprefix('-:').removeprefix('+:')})", changed, roles))
    if "head" in roles:
        rules.append(Rule("", scheme, ("head",)))
    runs = read_key(config, "modules_in_block_to_quantize", list[list[str] | str], [])
    modules = [name for run in runs for name in ([run] if isinstance(run, str) else run)]
    return _stored("gptq", *rules, Rule(any_of(modules) if modules else "", scheme))


def _gptq_scheme(config: Config, packing: str) -> Scheme:
    group_size = group_size_of(config, "group_size", 128)
    reordered = read_key(config, "desc_act", bool, False) and not read_key(
        config, "static_groups", bool, False
    )
    return Scheme(
        packing=packing,
        codes=f"uint{choice_of(config, 'bits', *((4,) if packing == 'awq' else (4, 8)))}",
        group_size=group_size,
        symmetric=read_key(config, "sym", bool, True),
        activation_order=reordered and group_size > 0,
    )


def _auto_round(config: Config) -> StoredQuantization:
    """Its own format is AWQ's or GPTQ's packing under another config."""
    key = "backend" if "packing_format" not in config and "backend" in config else "packing_format"
    named = read_key(config, key, str, "auto_round:auto_gptq")
    if not re.fullmatch(r"auto_round|.*(awq|gptq|exllamav2).*", named) or "marlin" in named:
        raise unsupported(config, key)
    packing = "awq" if "awq" in named else "gptq" if re.search("gptq(?!model)", named) else "gptq_v2"

    def scheme_of(layer: Config) -> Scheme | None:
        if read_key(layer, "bits", int, 4) >= 16:
            return None
        choice_of(layer, "data_type", "int", "int_sym", "int_asym")
        choice_of(layer, "act_bits", 16, 32)
        return _gptq_scheme(layer, packing)

    rules = [
        Rule(name if "*" in name or "\\" in name else any_of([name]), scheme, _LINEAR)
        for name, changes in read_key(config, "extra_config", dict[str, dict[str, Any]], {}).items()
        for scheme in [scheme_of({**config, **changes})]
    ]
    return _stored(packing.removesuffix("_v2"), *rules, Rule("", scheme_of(config)))


def _fp8(config: Config) -> StoredQuantization:
    choice_of(config, "fmt", "e4m3", "float8_e4m3fn")
    scheme = FP8
    if config.get("weight_block_size") is not None:
        scheme = replace(in_blocks(FP8, config, "weight_block_size"), scale_suffix="_scale_inv")
    return _stored(
        "fp8", *left_out_rules(config, "modules_to_not_convert", "ignored_layers"), Rule("", scheme)
    )


def _fbgemm_fp8(config: Config) -> StoredQuantization:
    return _stored("fbgemm_fp8", *left_out_rules(config, "modules_to_not_convert"), Rule("", FP8))


def _mxfp4(config: Config) -> StoredQuantization:
    experts = Rule(any_of(["experts"]), replace(MXFP4, codes_suffix="_blocks", scale_suffix="_scales"))
    return _stored("mxfp4", *left_out_rules(config, "modules_to_not_convert"), experts)


def _modelopt(config: Config) -> StoredQuantization:
    def scheme_of(layer: Config) -> Scheme:
        refuse_set(layer, "pre_quant_scale", "has_zero_point")
        scheme = _MODELOPT_ALGORITHMS[choice_of(layer, "quant_algo", *_MODELOPT_ALGORITHMS, required=True)]
        if scheme.group_size:
            choice_of(layer, "group_size", scheme.group_size)
        return scheme

    left_out = left_out_rules(config, "exclude_modules", "ignore")
    if config.get("quant_algo") != "MIXED_PRECISION":
        return _stored("modelopt", *left_out, Rule("", scheme_of(config)))
    modules: dict[Scheme, list[str]] = {}
    for name, layer in read_key(config, "quantized_layers", dict[str, dict[str, Any]], {}).items():
        modules.setdefault(scheme_of(layer), []).append(name)
    if not modules:
        raise ValueError("quant_algo is MIXED_PRECISION, but quantized_layers names no layer")
    rules = (Rule(any_of(names), scheme, EVERY_ROLE) for scheme, names in modules.items())
    return _stored("modelopt", *left_out, *rules)


def _compressed_tensors(config: Config) -> StoredQuantization:
    sparsity = read_key(config, "sparsity_config", dict[str, Any], {})
    if sparsity.get("format", "dense") != "dense":
        raise unsupported({"sparsity_config's format": sparsity["format"]}, "sparsity_config's format")
    named: list[Rule] = []
    by_class: list[Rule] = []
    for name, given in read_key(config, "config_groups", dict[str, dict[str, Any] | list[str]], {}).items():
        group = {"targets": given, "weights": preset_weights(name)} if isinstance(given, list) else given
        if not (weights := read_key(group, "weights", dict[str, Any], {})):
            continue
        format = choice_of(group if group.get("format") else config, "format", *_COMPRESSED_FORMATS)
        scheme, targets = _compressed_scheme(weights, format), read_key(group, "targets", list[str], [])
        named += module_rules(targets, scheme, EVERY_ROLE)
        by_class += [Rule("", scheme, _LINEAR)] * ("Linear" in targets)
        by_class += [Rule("", scheme, ("embedding",))] * ("Embedding" in targets)
    return _stored("compressed-tensors", *left_out_rules(config, "ignore"), *named, *by_class)


def _compressed_scheme(weights: Config, format: str) -> Scheme:
    bits, is_float = (
        choice_of(weights, "num_bits", 8, 4),
        choice_of(weights, "type", "int", "float") == "float",
    )
    strategy = choice_of(weights, "strategy", "group", "tensor", "channel", "block", "tensor_group")
    if is_float:
        choice_of(weights, "symmetric", True)
    if is_float and bits == 4:
        scheme = NVFP4 if choice_of(weights, "group_size", 16, 32) == 16 else MXFP4
        return replace(scheme, codes_suffix="_packed")
    if format == "mxfp8-quantized":
        return MXFP8
    scheme = replace(FP8 if is_float else INT8, scale_dtype="bfloat16")
    if format == "pack-quantized" and not is_float:
        scheme = replace(scheme, packing="words", codes=f"uint{bits}", codes_suffix="_packed")
    scheme = replace(scheme, symmetric=read_key(weights, "symmetric", bool, True))
    if strategy == "block":
        return in_blocks(scheme, weights, "block_structure")
    group_size = group_size_of(weights, "group_size", -1) if "group" in strategy else 0
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    return replace(scheme, group_size=group_size, activation_order=reordered and group_size > 0)


_METHODS: Mapping[str, Callable[[Config], StoredQuantization]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def _stored(method: str, *rules: Rule) -> StoredQuantization:
    return StoredQuantization(method=method, rules=rules)
