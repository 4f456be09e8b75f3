"""Tiny quantised checkpoints with experts, for the whole engine on the Triton kernels."""

from tests.support.quantized_checkpoints import (
    compressed_group,
    reorder_compressed,
    save_floats,
    unpacked_model,
    write_compressed,
    write_fp8,
    write_mxfp4,
)


def _write_reordered(source, folder):
    write_compressed(source, folder, compressed_group("W4A16_ASYM", group_size=32))
    reorder_compressed(folder)


QUANTIZED = {
    "activation_order": ("qwen3_moe", _write_reordered),
    "mxfp4": ("gpt_oss", write_mxfp4),
    "latent_fp8": ("deepseek_v3", write_fp8),
}


def quantized_checkpoint(parent, name):
    """Its folder, and transformers' model of the same weights in floats."""
    case, write = QUANTIZED[name]
    save_floats(parent / "floats", case)
    write(parent / "floats", parent / name)
    return parent / name, unpacked_model(parent / name)
