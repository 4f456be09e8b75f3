"""The convolution and the per-head constants that Gated DeltaNet and Mamba-2 have in common."""

from collections.abc import Iterator
from itertools import accumulate, chain
from typing import Literal

import torch
from torch import Tensor

from ullage.config.layers import RecurrentSpec
from ullage.models.checkpoints.loader import WeightSlice
from ullage.models.checkpoints.weight_slices import vector_slice
from ullage.models.layers.context import BuildContext
from ullage.models.layers.shards import Rows, Shard
from ullage_kernels.operands import Recurrence

LINE = "recurrent layers"


def build_recurrence(
    rule: Literal["delta", "mamba2"],
    spec: RecurrentSpec,
    context: BuildContext,
    module: str,
    channels: list[Rows],
    *,
    bias: bool = False,
) -> Recurrence:
    """`channels` are the rows of the stored convolution for this rank's queries, keys and values."""
    heads, runs = context.shard(spec.head_count), list(chain(*channels))
    ends = list(accumulate(rows.size for _, rows in runs))
    recurrence = Recurrence(
        rule=rule,
        head_count=heads.size,
        key_head_count=context.shard(spec.key_head_count).size,
        key_size=spec.key_size,
        value_size=spec.value_size,
        taps=context.weights(LINE, (spec.tap_count, ends[-1]), torch.float32),
        bias=context.weights(LINE, (ends[-1],), torch.float32) if bias else None,
        log_decay=context.vector(LINE, f"{module}.A_log", heads),
        step_bias=context.vector(LINE, f"{module}.dt_bias", heads),
        skip=context.vector(LINE, f"{module}.D", heads) if rule == "mamba2" else None,
    )

    def convolution_slices() -> Iterator[WeightSlice]:
        for (name, rows), end in zip(runs, ends, strict=True):
            held = slice(end - rows.size, end)
            yield _taps_slice(f"{context.prefix}{name}.weight", rows, recurrence.taps[:, held])
            if recurrence.bias is not None:
                yield vector_slice(
                    f"{context.prefix}{name}.bias", rows.full_size, rows.indices, recurrence.bias[held]
                )

    context.weight_sources.append(lambda _: convolution_slices())
    context.reserve_scratch(recurrence)
    return recurrence


def _taps_slice(name: str, channels: Shard, taps: Tensor) -> WeightSlice:
    def write(offset: int, slab: Tensor) -> None:
        for held, stored in zip(taps, slab.T, strict=True):  # a strided copy to a GPU would allocate there
            held[offset : offset + len(stored)].copy_(stored.float().contiguous())

    return WeightSlice(
        name=name,
        shape=(channels.full_size, 1, len(taps)),
        rows=channels.indices,
        columns=range(len(taps)),
        write=write,
        held_format=taps.dtype,
    )
