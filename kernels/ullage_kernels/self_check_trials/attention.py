"""Trials of the kernels that write and read a paged cache."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ullage_kernels.operands import (
    Attention,
    Batch,
    LatentAttention,
    PagedCache,
)
from ullage_kernels.self_check_trials.trial import CONTEXT, SLOTS, SOFT_CAP, TOKENS, Chunks, Trial

_SINK = 5.0  # about as heavy as all the keys of a context together


def rotate_and_cache(trial: Trial, like: Attention) -> Iterator[Tensor]:
    plain, size = _attention(trial, like), like.head_size
    for attention in (plain, replace(plain, query_norm=trial.norm(size), key_norm=trial.norm(size))):
        cache = _cache(trial, 2, like.kv_head_count * size)
        for first in range(0, 128, 64):
            qkv, _ = _write(trial, [(1, first, 64), (0, first // 64, 1)], attention, cache)
            yield qkv[:, : like.head_count * size]
        if like.projections == "q":
            yield cache.blocks.cpu().isnan()
        else:
            # The order within a block is the set's own, so only full blocks are compared, and sorted.
            full_blocks = cache.block_table[1, : 128 // trial.bounds.block_size].cpu()
            yield cache.blocks.cpu()[:, full_blocks].float().sort().values


def attend(trial: Trial, like: Attention) -> Iterator[Tensor]:
    attention, cache = _attention(trial, like), _cache(trial, 2, like.kv_head_count * like.head_size)
    writer = replace(attention, projections="qkv") if like.projections == "q" else attention
    *prompt, mixed, decodes = _steps(trial)
    for chunks in prompt:
        _write(trial, chunks, writer, cache)
    for chunks, changed in (
        (mixed, replace(attention, causal=False)),
        (decodes, replace(attention, window=37)),
    ):
        qkv, batch = _write(trial, chunks, writer, cache)
        if writer is not attention:
            qkv, batch = _write(trial, chunks, attention, cache)
        for variant in (attention, changed):
            out = trial.blank(len(qkv), like.head_count * like.head_size)
            trial.kernels.attend(qkv, variant, batch, cache, out)
            yield out


def attend_latent(trial: Trial, like: LatentAttention) -> Iterator[Tensor]:
    key_up, value_up = (
        trial.matrix((like.head_count, stack.rows, stack.columns), stack.format)
        for stack in (like.key_up, like.value_up)
    )
    attention = replace(
        like,
        scale=(like.latent_size + like.rotary_size) ** -0.5,
        rotary=_rotary(trial, like.rotary),
        latent_norm=trial.norm(like.latent_size),
        key_up=key_up,
        value_up=value_up,
    )
    trial.kernels.reserve_scratch(attention)
    width = like.latent_size + like.rotary_size
    cache = _cache(trial, 1, width)
    for chunks in _steps(trial):
        batch = trial.batch(chunks)
        queries = trial.activations(len(batch.slots), like.head_count * (key_up.columns + like.rotary_size))
        out = trial.blank(len(queries), like.head_count * value_up.rows)
        trial.kernels.attend_latent(
            queries, trial.activations(len(queries), width), attention, batch, cache, out
        )
        yield out


def _steps(trial: Trial) -> list[Chunks]:
    """A prompt that nearly fills the context, a mixed step, and a step of decodes."""
    known = min(CONTEXT, trial.bounds.max_context) - 2
    prompt = [[(0, first, min(TOKENS, known - first))] for first in range(0, known, TOKENS)]
    return [*prompt, [(0, known, 1), (1, 0, TOKENS - 4), (2, 0, 3)], [(0, known + 1, 1), (2, 3, 1)]]


def _attention(trial: Trial, like: Attention) -> Attention:
    axes = None
    if like.rotary_axes is not None:
        axes = torch.randperm(len(like.rotary_axes), generator=trial.generator).int().to(trial.device) % 3
    attention = Attention(
        head_count=like.head_count,
        kv_head_count=like.kv_head_count,
        head_size=like.head_size,
        scale=like.head_size**-0.5,
        projections=like.projections,
        rotary=None if like.rotary is None else _rotary(trial, like.rotary),
        rotary_axes=axes,
        value_norm=like.value_norm and trial.norm(like.head_size, mean=2.0),
        query_scales=None if like.query_scales is None else (1 + trial.random(CONTEXT) / 4).to(trial.device),
        sinks=trial.vector(like.sinks, mean=_SINK),
        soft_cap=SOFT_CAP if like.soft_cap else 0.0,
    )
    trial.kernels.reserve_scratch(attention)
    return attention


def _rotary(trial: Trial, like: Tensor) -> Tensor:
    angles = 3 * trial.random(CONTEXT, like.shape[1] // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(trial.device)


def _cache(trial: Trial, plane_count: int, width: int) -> PagedCache:
    """Shuffled blocks, full of NaN, in pages that are larger than they are."""
    block_count, size = SLOTS * -(-CONTEXT // trial.bounds.block_size), trial.bounds.block_size * width
    table = torch.randperm(block_count, generator=trial.generator, dtype=torch.int32).view(SLOTS, -1)
    pages = trial.reserve("cache", (block_count, plane_count, size + 64), trial.bounds.kv_dtype)
    return PagedCache(pages.fill_(torch.nan)[..., :size].transpose(0, 1), table.to(trial.device))


def _write(trial: Trial, chunks: Chunks, attention: Attention, cache: PagedCache) -> tuple[Tensor, Batch]:
    """Rotate and cache random tokens."""
    batch = trial.batch(chunks, axes=attention.rotary_axes is not None)
    head_count = attention.head_count + (len(attention.projections) - 1) * attention.kv_head_count
    qkv = trial.activations(len(batch.slots), head_count * attention.head_size)
    trial.kernels.rotate_and_cache(qkv, attention, batch, cache)
    return qkv, batch
