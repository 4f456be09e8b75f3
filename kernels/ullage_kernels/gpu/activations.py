"""What follows a matrix product: its bias, activation and gate."""

import triton
import triton.language as tl
from torch import Tensor

from ullage_kernels.gpu import launch
from ullage_kernels.gpu.elementwise import tile_indices
from ullage_kernels.operands import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Matrix

_SWIGLU_ALPHA = tl.constexpr(SWIGLU_ALPHA)
_SWIGLU_LIMIT = tl.constexpr(SWIGLU_LIMIT)


def activate(product: Tensor, matrix: Matrix, activation: Activation | None, out: Tensor) -> None:
    """out = f(product + bias), times the second half if `out` is half as wide. `out` may be `product`."""
    strides = {"PRODUCT_STRIDE": product.stride(0), "STRIDE": out.stride(0)}
    form = {"GATED": out.shape[1] < matrix.rows, "ACTIVATION": activation or "none"}
    launch.run_over_rows(_activate, out.shape, product, matrix.bias, out, **strides, **form)


def multiply(x: Tensor, factors: Tensor, activation: Activation | None) -> None:
    constants = {"FACTOR_STRIDE": factors.stride(0), "ACTIVATION": activation or "none"}
    launch.run_over_rows(_multiply, x.shape, x, factors, STRIDE=x.stride(0), **constants)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x /= 1 + tl.exp(-x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the logistic function of 2u.
        x /= 1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # `maximum` would hide a NaN from the finite check
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    return x


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":
        poison = gate * 0.0 + up * 0.0  # NaN unless both are finite, which the clamps would hide
        gate, up = tl.minimum(gate, _SWIGLU_LIMIT), tl.clamp(up, -_SWIGLU_LIMIT, _SWIGLU_LIMIT)
        units = gate / (1 + tl.exp(-gate * _SWIGLU_ALPHA)) * (up + 1) + poison
    else:
        units = activated(gate, ACTIVATION) * up
    return units


@triton.jit(do_not_specialize=["token_count"])
def _activate(
    product: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.int32,
    WIDTH: tl.constexpr,
    PRODUCT_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    tokens, columns = tile_indices(TILE_TOKENS, TILE_WIDTH)
    inside = (tokens < token_count) & (columns < WIDTH)
    sources = product + tokens * PRODUCT_STRIDE + columns

    x = tl.load(sources, inside, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, columns < WIDTH, 0.0)
    if GATED:
        up = tl.load(sources + WIDTH, inside, 0.0).to(tl.float32)
        if bias is not None:
            up += tl.load(bias + WIDTH + columns, columns < WIDTH, 0.0)
        x = gated(x, up, ACTIVATION)
    else:
        x = activated(x, ACTIVATION)
    tl.store(out + tokens * STRIDE + columns, x, inside)


@triton.jit(do_not_specialize=["token_count"])
def _multiply(
    x: tl.tensor,
    factors: tl.tensor,
    token_count: tl.int32,
    STRIDE: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    tokens, columns = tile_indices(TILE_TOKENS, TILE_WIDTH)
    inside, places = (tokens < token_count) & (columns < WIDTH), x + tokens * STRIDE + columns
    factor = tl.load(factors + tokens * FACTOR_STRIDE + columns, inside, 0.0).to(tl.float32)
    tl.store(places, activated(factor, ACTIVATION) * tl.load(places, inside, 0.0), inside)
