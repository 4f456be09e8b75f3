"""The launches of a recurrent layer. In a mixed step, each kernel passes over the other's chunks."""

import torch
from torch import Tensor

from ullage_kernels.gpu.recurrence import chunked, convolution, stepwise
from ullage_kernels.operands import Batch, Recurrence
from ullage_kernels.scratch import Scratch

_CONVOLVED = "recurrence scratch.convolved"


def reserve_scratch(scratch: Scratch, recurrence: Recurrence, max_tokens: int, dtype: torch.dtype) -> None:
    scratch.require(_CONVOLVED, max_tokens * recurrence.channel_count, dtype)
    chunked.reserve_scratch(scratch, recurrence, max_tokens)


def recur(
    scratch: Scratch,
    channels: Tensor,
    logits: Tensor,
    recurrence: Recurrence,
    batch: Batch,
    states: Tensor,
    out: Tensor,
) -> None:
    convolved = scratch[_CONVOLVED]
    assert channels.numel() <= len(convolved)
    convolution.convolve(channels, recurrence, batch, states, convolved)
    if batch.longest_chunk > 1:
        chunked.recur(scratch, convolved, logits, recurrence, batch, states, out)
    if batch.longest_chunk == 1 or len(batch.chunk_starts) > 2:  # a lone prompt has no decode beside it
        stepwise.recur(convolved, logits, recurrence, batch, states, out)
