"""compressed-tensors' presets, which a config may name in place of a group, as in `"W4A16": ["Linear"]`."""

from ullage.models.checkpoints.quantized.config_keys import Config, choice_of

_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
_INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
_FP8 = {"num_bits": 8, "type": "float"}
_FP4 = {"num_bits": 4, "type": "float"}
PRESETS: dict[str, Config] = {
    "UNQUANTIZED": {},
    **dict.fromkeys(("W4A16", "W4A8", "W4A4", "W4AFP8"), _INT4),
    "W4A16_ASYM": _INT4 | {"symmetric": False},
    "W8A16": _INT4 | {"num_bits": 8},
    **dict.fromkeys(("W8A8", "INT8"), _INT8),
    "FP8": _FP8 | {"strategy": "tensor"},
    "FP8_DYNAMIC": _FP8 | {"strategy": "channel"},
    "FP8_BLOCK": _FP8 | {"strategy": "block", "block_structure": [128, 128]},
    **dict.fromkeys(("MXFP8", "MXFP8A16"), _FP8 | {"strategy": "group", "group_size": 32}),
    **dict.fromkeys(("NVFP4", "NVFP4A16"), _FP4 | {"strategy": "tensor_group", "group_size": 16}),
    **dict.fromkeys(("MXFP4", "MXFP4A16", "MXFP4XFP8"), _FP4 | {"strategy": "group", "group_size": 32}),
}


def preset_weights(name: str) -> Config:
    key = "a preset in config_groups"
    return PRESETS[choice_of({key: name}, key, *PRESETS)]
