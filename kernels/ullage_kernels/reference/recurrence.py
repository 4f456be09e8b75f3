"""The recurrences, a token at a time, as `Recurrence` defines them."""

import torch
from torch import Tensor
from torch.nn import functional

from ullage_kernels.operands import Recurrence


def recur_chunk(channels: Tensor, logits: Tensor, recurrence: Recurrence, state: Tensor) -> Tensor:
    """`state` is the convolution's last inputs, oldest first, and then each head's matrix."""
    head_count, key_size = recurrence.head_count, recurrence.key_size
    history_size = (len(recurrence.taps) - 1) * recurrence.channel_count
    mixed = _convolved(channels, recurrence, state[:history_size].view(-1, recurrence.channel_count))
    matrices = state[history_size:].view(head_count, key_size, recurrence.value_size)

    key_width = recurrence.key_head_count * key_size
    queries, keys = (
        part.unflatten(1, (-1, key_size)).repeat_interleave(head_count // recurrence.key_head_count, dim=1)
        for part in mixed[:, : 2 * key_width].chunk(2, dim=1)
    )
    values = mixed[:, 2 * key_width :].unflatten(1, (head_count, -1))
    steps = functional.softplus(logits[:, :head_count] + recurrence.step_bias)
    decays = (-recurrence.log_decay.exp() * steps).exp()
    is_delta = recurrence.rule == "delta"
    if is_delta:
        queries, keys = _unit_length(queries) * key_size**-0.5, _unit_length(keys)
    strengths = logits[:, head_count:].sigmoid() if is_delta else steps

    outputs = torch.empty_like(values)
    for token, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        matrices *= decays[token, :, None, None]
        written = value - (key[:, None] @ matrices)[:, 0] if is_delta else value
        matrices += key[:, :, None] * (strengths[token, :, None] * written)[:, None]
        outputs[token] = (query[:, None] @ matrices)[:, 0]
    if recurrence.skip is not None:
        outputs += recurrence.skip[:, None] * values
    return outputs.flatten(1)


def _convolved(channels: Tensor, recurrence: Recurrence, history: Tensor) -> Tensor:
    inputs = torch.cat([history, channels])
    history.copy_(inputs[len(channels) :])
    sums = (inputs.unfold(0, len(recurrence.taps), 1) * recurrence.taps.T).sum(dim=2)
    return functional.silu(sums if recurrence.bias is None else sums + recurrence.bias)


def _unit_length(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
