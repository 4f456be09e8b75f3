"""The arithmetic of `Recurrence` that its stepwise and chunked kernels share."""

import triton
import triton.language as tl
from torch import Tensor

from ullage_kernels.gpu import launch
from ullage_kernels.operands import Recurrence


def head_constants(recurrence: Recurrence, logits: Tensor) -> dict[str, int]:
    return {
        "IS_DELTA": recurrence.rule == "delta",
        "HEADS": recurrence.head_count,
        "KEY_HEADS": recurrence.key_head_count,
        "KEY_SIZE": recurrence.key_size,
        "CHANNELS": recurrence.channel_count,
        "LOGIT_STRIDE": logits.stride(0),
        "TILE_KEY": launch.padded(recurrence.key_size),
    }


def head_matrices(recurrence: Recurrence, states: Tensor) -> Tensor:
    """They follow the convolution's history in a state's row, as `[heads, key_size, value_size]`."""
    return states[:, (len(recurrence.taps) - 1) * recurrence.channel_count :]


@triton.jit
def gates(
    step_logits: tl.tensor,
    inside: tl.tensor,
    log_decay: tl.tensor,
    step_bias: tl.tensor,
    IS_DELTA: tl.constexpr,
    HEADS: tl.constexpr,
) -> tl.tuple:
    """The log of each decay and the strength of each write, both 0 outside, given pointers to step logits."""
    x = tl.load(step_logits, inside, 0.0).to(tl.float32) + step_bias
    # Softplus. Most steps are far below 1, so the rounding of 1 + small is divided out again.
    small = tl.exp(-tl.abs(x))
    total = 1 + small
    steps = tl.where(x < 0, 0.0, x) + tl.where(total == 1, small, tl.log(total) * small / (total - 1))
    strengths = steps
    if IS_DELTA:
        strengths = 1 / (1 + tl.exp(-tl.load(step_logits + HEADS, inside, 0.0).to(tl.float32)))
    return tl.where(inside, -tl.exp(log_decay) * steps, 0.0), tl.where(inside, strengths, 0.0)


@triton.jit
def normalized(queries: tl.tensor, keys: tl.tensor, KEY_SIZE: tl.constexpr) -> tl.tuple:
    """The delta rule's queries and keys, in float32, from heads that lie along axis 1."""
    queries, keys = queries.to(tl.float32), keys.to(tl.float32)
    queries *= tl.rsqrt((tl.sum(queries * queries, 1, keep_dims=True) + 1e-6) * KEY_SIZE)
    return queries, keys * tl.rsqrt(tl.sum(keys * keys, 1, keep_dims=True) + 1e-6)
