"""The processor that Numba compiles for: the host's, unless NUMBA_CPU_NAME names another."""

from llvmlite import binding
from numba.core import codegen, config

TRIPLE = binding.get_process_triple()
NAME = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def _has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))

HAS_FMA = IS_ARM or _has("fma")
HAS_FLOAT16 = IS_ARM or _has("f16c")

LANES = 16 if _has("avx512bw") else 8 if _has("avx2") else 4
"""float32 values in one register."""

PANEL = 16 if IS_ARM else 2 * LANES
"""Outputs that a matrix product computes side by side. NEON has the registers for four vectors a row."""

HAS_VNNI = _has("avx512vnni") if LANES == 16 else LANES == 8 and _has("avxvnni")
HAS_SDOT = IS_ARM and _has("dotprod")
HAS_SMMLA = HAS_SDOT and _has("i8mm")
IS_ZEN = NAME.startswith("znver")
