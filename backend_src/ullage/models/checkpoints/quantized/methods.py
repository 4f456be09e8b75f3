"""What each method's config says. A `ValueError` names a key whose value is not implemented."""

import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from ullage.config.quantization import MatrixRole, Rule, Scheme, StoredQuantization, with_expert

Config = Mapping[str, Any]

MAX_GROUP_SIZE = 2**16

FP8 = Scheme(packing="bytes", codes="e4m3", scale_dtype="float32")
INT8 = replace(FP8, codes="uint8")
MXFP8 = replace(FP8, group_size=32, scale_dtype="float8_e8m0fnu")
MXFP4 = replace(MXFP8, packing="fp4", codes="e2m1")
NVFP4 = replace(MXFP4, group_size=16, scale_dtype="float8_e4m3fn")

_EVERY_ROLE: tuple[MatrixRole, ...] = ("embedding", "head", "layer")
_LINEAR: tuple[MatrixRole, ...] = ("head", "layer")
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
    _refuse_set(config, *_TRANSFORMS)
    return _METHODS[_choice(config, "quant_method", *_METHODS, required=True)](config)


def _awq(config: Config) -> StoredQuantization:
    for key in ("version", "format", "checkpoint_format"):
        _choice(config, key, "gemm")
    if config.get("backend") == "llm-awq":
        raise _unsupported(config, "backend")
    # AutoAWQ's own file has other names for the first two.
    bits_key, group_key = ("w_bit", "q_group_size") if "w_bit" in config else ("bits", "group_size")
    scheme = Scheme(
        packing="awq",
        codes=f"uint{_choice(config, bits_key, 4)}",
        group_size=_group_size(config, group_key, 128),
        symmetric=not _read(config, "zero_point", bool, True),
    )
    return _stored("awq", *_left_out(config, "modules_to_not_convert"), Rule("", scheme))


def _gptq(config: Config) -> StoredQuantization:
    _choice(config, "pack_dtype", "int32")
    _refuse_set(config, "is_marlin_format")
    formats = {_choice(config, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
    packing = "gptq_v2" if "gptq_v2" in formats else "gptq"
    scheme = _gptq_scheme(config, packing)
    rules = list(_left_out(config, "modules_to_not_convert"))
    for key, changes in _read(config, "dynamic", dict[str, dict[str, Any]], {}).items():
        changed = None if key.startswith("-:") else _gptq_scheme({**config, **changes}, packing)
        rules.append(Rule(f"^(?:{key.removeprefix('-:').removeprefix('+:')})", changed, _LINEAR))
    if _read(config, "lm_head", bool, False):
        rules.append(Rule("", scheme, ("head",)))
    runs = _read(config, "modules_in_block_to_quantize", list[list[str] | str], [])
    modules = [name for run in runs for name in ([run] if isinstance(run, str) else run)]
    return _stored("gptq", *rules, Rule(_any_of(modules) if modules else "", scheme))


def _gptq_scheme(config: Config, packing: str) -> Scheme:
    group_size = _group_size(config, "group_size", 128)
    reordered = _read(config, "desc_act", bool, False) and not _read(config, "static_groups", bool, False)
    return Scheme(
        packing=packing,
        codes=f"uint{_choice(config, 'bits', *((4,) if packing == 'awq' else (4, 8)))}",
        group_size=group_size,
        symmetric=_read(config, "sym", bool, True),
        activation_order=reordered and group_size > 0,
    )


def _auto_round(config: Config) -> StoredQuantization:
    """Its own format is AWQ's or GPTQ's packing under another config."""
    key = "backend" if "packing_format" not in config and "backend" in config else "packing_format"
    named = _read(config, key, str, "auto_round:auto_gptq")
    if not re.fullmatch(r"auto_round|.*(awq|gptq|exllamav2).*", named) or "marlin" in named:
        raise _unsupported(config, key)
    packing = "awq" if "awq" in named else "gptq" if re.search("gptq(?!model)", named) else "gptq_v2"

    def scheme_of(layer: Config) -> Scheme | None:
        if _read(layer, "bits", int, 4) >= 16:
            return None
        _choice(layer, "data_type", "int", "int_sym", "int_asym")
        _choice(layer, "act_bits", 16, 32)
        return _gptq_scheme(layer, packing)

    rules = [
        Rule(name if "*" in name or "\\" in name else _any_of([name]), scheme, _LINEAR)
        for name, changes in _read(config, "extra_config", dict[str, dict[str, Any]], {}).items()
        for scheme in [scheme_of({**config, **changes})]
    ]
    return _stored(packing.removesuffix("_v2"), *rules, Rule("", scheme_of(config)))


def _fp8(config: Config) -> StoredQuantization:
    _choice(config, "fmt", "e4m3", "float8_e4m3fn")
    scheme = FP8
    if config.get("weight_block_size") is not None:
        scheme = replace(_in_blocks(FP8, config, "weight_block_size"), scale_suffix="_scale_inv")
    return _stored("fp8", *_left_out(config, "modules_to_not_convert", "ignored_layers"), Rule("", scheme))


def _fbgemm_fp8(config: Config) -> StoredQuantization:
    return _stored("fbgemm_fp8", *_left_out(config, "modules_to_not_convert"), Rule("", FP8))


def _mxfp4(config: Config) -> StoredQuantization:
    experts = Rule(_any_of(["experts"]), replace(MXFP4, codes_suffix="_blocks", scale_suffix="_scales"))
    return _stored("mxfp4", *_left_out(config, "modules_to_not_convert"), experts)


def _modelopt(config: Config) -> StoredQuantization:
    def scheme_of(layer: Config) -> Scheme:
        _refuse_set(layer, "pre_quant_scale", "has_zero_point")
        scheme = _MODELOPT_ALGORITHMS[_choice(layer, "quant_algo", *_MODELOPT_ALGORITHMS, required=True)]
        if scheme.group_size:
            _choice(layer, "group_size", scheme.group_size)
        return scheme

    left_out = _left_out(config, "exclude_modules", "ignore")
    if config.get("quant_algo") != "MIXED_PRECISION":
        return _stored("modelopt", *left_out, Rule("", scheme_of(config)))
    modules: dict[Scheme, list[str]] = {}
    for name, layer in _read(config, "quantized_layers", dict[str, dict[str, Any]], {}).items():
        modules.setdefault(scheme_of(layer), []).append(name)
    if not modules:
        raise ValueError("quant_algo is MIXED_PRECISION, but quantized_layers names no layer")
    rules = (Rule(_any_of(names), scheme, _EVERY_ROLE) for scheme, names in modules.items())
    return _stored("modelopt", *left_out, *rules)


def _compressed_tensors(config: Config) -> StoredQuantization:
    sparsity = _read(config, "sparsity_config", dict[str, Any], {})
    if sparsity.get("format", "dense") != "dense":
        raise _unsupported({"sparsity_config's format": sparsity["format"]}, "sparsity_config's format")
    named: list[Rule] = []
    by_class: list[Rule] = []
    for group in _read(config, "config_groups", dict[str, dict[str, Any]], {}).values():
        if not (weights := _read(group, "weights", dict[str, Any], {})):
            continue
        format = _choice(group if group.get("format") else config, "format", *_COMPRESSED_FORMATS)
        scheme, targets = _compressed_scheme(weights, format), _read(group, "targets", list[str], [])
        named += _rules(targets, scheme, _LINEAR)
        by_class += [Rule("", scheme, _LINEAR)] * ("Linear" in targets)
        by_class += [Rule("", scheme, ("embedding",))] * ("Embedding" in targets)
    return _stored("compressed-tensors", *_left_out(config, "ignore"), *named, *by_class)


def _compressed_scheme(weights: Config, format: str) -> Scheme:
    bits, is_float = _choice(weights, "num_bits", 8, 4), _choice(weights, "type", "int", "float") == "float"
    strategy = _choice(weights, "strategy", "group", "tensor", "channel", "block", "tensor_group")
    if is_float:
        _choice(weights, "symmetric", True)
    if is_float and bits == 4:
        scheme = NVFP4 if _choice(weights, "group_size", 16, 32) == 16 else MXFP4
        return replace(scheme, codes_suffix="_packed")
    if format == "mxfp8-quantized":
        return MXFP8
    scheme = replace(FP8 if is_float else INT8, scale_dtype="bfloat16")
    if format == "pack-quantized" and not is_float:
        scheme = replace(scheme, packing="words", codes=f"uint{bits}", codes_suffix="_packed")
    scheme = replace(scheme, symmetric=_read(weights, "symmetric", bool, True))
    if strategy == "block":
        return _in_blocks(scheme, weights, "block_structure")
    group_size = _group_size(weights, "group_size", -1) if "group" in strategy else 0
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


# Lists of modules


def _left_out(config: Config, *keys: str) -> Iterator[Rule]:
    return _rules([name for key in keys for name in _read(config, key, list[str], [])], None, _EVERY_ROLE)


def _rules(names: list[str], scheme: Scheme | None, roles: tuple[MatrixRole, ...]) -> Iterator[Rule]:
    if globs := [name for name in names if not name.startswith("re:")]:
        yield Rule(_any_of(globs), scheme, roles)
    yield from (Rule(f"^(?:{name[3:]})", scheme, roles) for name in names if name.startswith("re:"))


def _any_of(globs: Iterable[str]) -> str:
    """Each stands for whole parts of a name, between dots: `mlp.gate` is not in `mlp.gate_proj`."""
    modules = {with_expert(glob.strip(".").removesuffix(".weight"), "0") for glob in globs}
    choices = "|".join(".*".join(map(re.escape, module.split("*"))) for module in sorted(modules))
    return rf"(?:^|\.)(?:{choices})(?:\.|$)"


# Single keys. Null means the same as an absent key.


def _read(config: Config, key: str, kind: Any, default: Any) -> Any:
    try:
        return default if config.get(key) is None else msgspec.convert(config[key], kind)
    except msgspec.ValidationError as error:
        raise _unsupported(config, key, str(error)) from None


def _choice(config: Config, key: str, *choices: Any, required: bool = False) -> Any:
    """The first choice is the default. Case does not matter."""
    if config.get(key) is None and not required:
        return choices[0]
    for choice in choices:
        if str(choice).lower() == str(config.get(key)).lower():
            return choice
    raise _unsupported(config, key, f"only {', '.join(map(str, choices))}")


def _refuse_set(config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise _unsupported(config, key)


def _group_size(config: Config, key: str, default: int) -> int:
    size = _read(config, key, int, default)
    if size != -1 and not _is_group_size(size):
        raise _unsupported(config, key, f"only -1, or a multiple of 16 up to {MAX_GROUP_SIZE:,}")
    return max(size, 0)


def _in_blocks(scheme: Scheme, config: Config, key: str) -> Scheme:
    rows, columns = _read(config, key, tuple[int, int], (0, 0))
    if not (_is_group_size(columns) and (rows == 1 or _is_group_size(rows))):
        raise _unsupported(config, key, f"only multiples of 16 up to {MAX_GROUP_SIZE:,}, or one row")
    return replace(scheme, group_rows=rows, group_size=columns)


def _is_group_size(size: int) -> bool:
    return 0 < size <= MAX_GROUP_SIZE and size % 16 == 0


def _unsupported(config: Config, key: str, hint: str = "") -> ValueError:
    found = textwrap.shorten(json.dumps(config.get(key)), 60, placeholder=" ...")
    return ValueError(f"{key} is {found}, which is not supported" + (f" ({hint})" if hint else ""))
