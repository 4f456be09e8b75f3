"""Elementwise functions of float32 tiles. Each turns NaN into NaN."""

import math

from ullage_kernels.cpu.language.compiling import inlined
from ullage_kernels.cpu.language.tiles import Tile, bits_of, fma, from_bits, larger, where
from ullage_kernels.operands import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

NO_ACTIVATION, SILU, GELU, GELU_TANH, RELU, RELU2, SIGMOID, CLAMPED_SWIGLU = range(8)
ACTIVATION_CODES: dict[Activation | None, int] = {
    None: NO_ACTIVATION,
    "silu": SILU,
    "gelu": GELU,
    "gelu_tanh": GELU_TANH,
    "relu": RELU,
    "relu2": RELU2,
    "sigmoid": SIGMOID,
    "clamped_swiglu": CLAMPED_SWIGLU,
}

LOG2_E = math.log2(math.e)

ROUNDER = 1.5 * 2**23
"""Adding ROUNDER rounds a small float32 to an integer, which is then the low bits of the sum."""
ROUNDER_BITS = 0x4B40_0000


@inlined
def magnitude(x: Tile) -> Tile:
    return from_bits(bits_of(x) & 0x7FFF_FFFF)


@inlined
def exp2(x: Tile) -> Tile:
    """2**x for x <= 0, within 2e-7 of its value, by a minimax polynomial for x's fraction.

    The result is exactly 0 below -90, since some processors are slow with subnormal products.
    """
    shifted = x + (ROUNDER + 127)
    rest = x - (shifted - (ROUNDER + 127))
    series = fma(fma(rest, 0.00132647272, 0.00967151281), rest, 0.0555073374)
    series = fma(fma(fma(series, rest, 0.240222421), rest, 0.693146978), rest, 1.0)
    return where(x < -90.0, 0.0, series * from_bits(bits_of(shifted) << 23))


@inlined
def exp(x: Tile) -> Tile:
    return exp2(x * LOG2_E)


@inlined
def sigmoid(x: Tile) -> Tile:
    small = exp(0.0 - magnitude(x))
    return where(x < 0.0, small, 1.0) / (small + 1.0)


@inlined
def soft_capped(x: Tile, cap: float) -> Tile:
    """cap * tanh(x / cap), or NaN where x is not finite.

    Near 0, 1 - exp(-2y) would lose its leading digits, so tanh's Taylor series is used there.
    """
    y = magnitude(x) * (1 / cap)
    square, small = y * y, exp2(y * (-2 * LOG2_E))
    series = fma(fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3), square, 1.0)
    far = (1.0 - small) / (1.0 + small) * cap
    return fma(x, 0.0, where(y < 0.25, x * series, where(x < 0.0, 0.0 - far, far)))


@inlined
def _normal_cdf(x: Tile) -> Tile:
    """By formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf."""
    t = 1.0 / fma(magnitude(x), 0.3275911 * 0.5**0.5, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = series * t * exp(x * x * -0.5) * 0.5
    return where(x < 0.0, tail, 1.0 - tail)


@inlined
def activated(x: Tile, code: int) -> Tile:
    """For CLAMPED_SWIGLU this is the gate's factor. There is one sigmoid, as each copy is slow to compile."""
    if code == NO_ACTIVATION:
        return x
    if code == GELU:
        return x * _normal_cdf(x)
    if code == RELU:
        return larger(0.0, x)
    if code == RELU2:
        return larger(0.0, x) * larger(0.0, x)
    logit = x
    if code == GELU_TANH:
        logit = x * fma(x * x, 0.044715, 1.0) * 1.5957691216057308  # 2 * sqrt(2 / pi)
    elif code == CLAMPED_SWIGLU:
        x = fma(x, 0.0, where(x > SWIGLU_LIMIT, SWIGLU_LIMIT, x))
        logit = x * SWIGLU_ALPHA
    share = sigmoid(logit)
    return share if code == SIGMOID else x * share


@inlined
def clamped_up(up: Tile) -> Tile:
    """The other factor of CLAMPED_SWIGLU, or NaN where `up` is not finite."""
    return fma(up, 0.0, where(up > SWIGLU_LIMIT, SWIGLU_LIMIT, larger(-SWIGLU_LIMIT, up)) + 1.0)
