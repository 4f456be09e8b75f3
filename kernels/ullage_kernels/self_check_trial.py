"""The self-check's work: each operation on random inputs, at shapes taken from a model's operands."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import get_args

import torch
from torch import Tensor

from ullage_kernels.formats import MatrixFormat
from ullage_kernels.interface import Bounds, Kernels
from ullage_kernels.operands import Activation, Attention, Batch, Experts, Matrix, Norm, PagedCache, Router
from ullage_kernels.sampling_tables import Mode, Outcome, SampleResults, SamplerTables, Status

_TOKENS = 80  # with 1, enough to reach the tiles for both small and large batches
_ROWS = 272
_EXPERT_UNITS = 160
_CONTEXT = 300
_SLOTS = 3
_SOFT_CAP = 1.5  # a model's own cap is too high to change random scores
_NEAR_TIE = 1e-4  # relative to the scores; rounding may break such a tie either way

# The mode, then `FloatParam` (temperature, top-p, min-p, three penalties), top-k and the count of biases.
_SAMPLER_CASES = (
    (Mode.SAMPLE, (0.0, 1.0, 0.0, 0.0, 0.0, 1.0), 0, 0),
    (Mode.SAMPLE, (1.0, 1.0, 0.0, 0.0, 0.0, 1.0), 0, 0),
    (Mode.SAMPLE, (1.5, 0.3, 0.0, 0.0, 0.0, 1.0), 0, 0),
    (Mode.SAMPLE, (4.0, 0.9, 0.0, 0.0, 0.0, 1.0), 20, 0),
    (Mode.SAMPLE_MASKED, (1.5, 1.0, 0.2, 0.0, 0.0, 1.0), 0, 4),
    (Mode.SAMPLE, (0.0, 1.0, 0.0, 0.5, 0.5, 1.5), 0, 0),
    (Mode.SCORE, (1.0, 1.0, 0.0, 0.0, 0.0, 1.0), 0, 0),
    (Mode.SAMPLE, (1.0, 1.0, 0.0, 0.0, 0.0, 1.0), 0, 0),  # this row is given a NaN
)


class Trial:
    """One kernel set, for one operation. Each public method yields outputs, from the same inputs in any set.

    The operands that it is given are read for their shapes and options alone.
    """

    input_dtype: torch.dtype  # random inputs are rounded to this, so that both sets hold them exactly

    def __init__(self, kernel_type: type[Kernels], bounds: Bounds, device: torch.device) -> None:
        self._bounds = replace(
            bounds,
            max_tokens=_TOKENS,
            max_sequences=_SLOTS,
            max_context=max(bounds.max_context, _CONTEXT),
            sampler_rows=len(_SAMPLER_CASES) if bounds.sampler_rows else 0,
        )
        self._device = device
        self._generator = torch.Generator().manual_seed(0)
        self.kernels = kernel_type(self._bounds, self._reserve)

    def embed(self, like: Matrix) -> Iterator[Tensor]:
        ids = torch.tensor([4, 5, 6, 100, _ROWS + 4, _ROWS + 5], dtype=torch.int32, device=self._device)
        out = self._blank(len(ids), like.columns)
        self.kernels.embed(self._matrix((_ROWS, like.columns), like.format), ids, 5, 1.5, out)
        yield out

    def add(self, width: int) -> Iterator[Tensor]:
        for gate in (None, self._activations(5, 1)):
            total = self._activations(5, width)
            self.kernels.add(total, self._activations(5, width), gate)
            yield total

    def rescale(self, width: int) -> Iterator[Tensor]:
        for soft_cap in (0.0, _SOFT_CAP):
            x = self._activations(5, width)
            x[-1, -1] = torch.inf
            self.kernels.rescale(x, 0.7, soft_cap)
            yield from (x[:-1], x[-1].cpu().isfinite())

    def norm(self, width: int) -> Iterator[Tensor]:
        for bias in (False, True):
            x = self._activations(5, width, mean=0.5)
            self.kernels.norm(x, self._norm(width, bias=bias), x)
            yield x

    def add_norm(self, width: int) -> Iterator[Tensor]:
        for bias in (False, True):
            residual, update = (self._activations(5, width, mean=0.5) for _ in range(2))
            self.kernels.add_norm(residual, update, self._norm(width, bias=bias), update)
            yield from (residual, update)

    def sum_squares(self, width: int) -> Iterator[Tensor]:
        sums = self._reserve("sums", (5,), torch.float32).fill_(torch.nan)
        self.kernels.sum_squares(self._activations(5, width + 32)[:, 16:-16], sums)
        yield sums

    def norm_by_sums(self, width: int) -> Iterator[Tensor]:
        x, sums = self._activations(5, width + 32), width * self._random(5).exp()
        self.kernels.norm_by_sums(x[:, 16:-16], sums.to(self._device), 2 * width, self._norm(width))
        yield x

    def linear(self, like: Matrix) -> Iterator[Tensor]:
        matrix = self._matrix((_ROWS, like.columns), like.format, bias=like.bias is not None)
        for token_count in (1, _TOKENS):
            out = self._blank(token_count, _ROWS)
            self.kernels.linear(self._activations(token_count, like.columns), matrix, out)
            yield out

    def activated_linear(self, like: Matrix) -> Iterator[Tensor]:
        gated = self._matrix((2 * _ROWS, like.columns), like.format, gated=True)
        plain = self._matrix((_ROWS, like.columns), like.format, bias=True)
        cases: list[tuple[Matrix, Activation, int]] = [(gated, "silu", 1), (gated, "silu", _TOKENS)]
        cases += [(gated if name == "clamped_swiglu" else plain, name, 3) for name in get_args(Activation)]
        for matrix, activation, token_count in cases:
            out = self._blank(token_count, _ROWS)
            self.kernels.activated_linear(
                self._activations(token_count, matrix.columns), matrix, activation, out
            )
            yield out

    def route(self, like: Router) -> Iterator[Tensor]:
        shape, dtype = (like.matrix.rows, like.matrix.columns), like.matrix.format.dtype
        values = self._weights(*shape).to(dtype).float()
        matrix = self.kernels.matrix(self._reserve, "router", shape, like.matrix.format)
        self.kernels.store(matrix, 0, values)
        bias = None if like.selection_bias is None else (self._random(shape[0]) / 8).to(self._device)
        router = replace(like, matrix=matrix, selection_bias=bias)
        self.kernels.reserve_scratch(router)
        for token_count in (1, _TOKENS):
            x = self._random(token_count, matrix.columns).to(dtype).float()
            ids = self._reserve("ids", (token_count, router.top_k), torch.int32)
            weights = self._reserve("weights", (token_count, router.top_k), torch.float32)
            self.kernels.route(self._blank(*x.shape).copy_(x), router, ids, weights)
            clear = _has_no_near_tie(x.double() @ values.double().T, router)[:, None]
            yield from (ids.cpu() * clear, weights.cpu() * clear)
        self.kernels.route(self._blank(*x.shape), router, ids, weights)
        ids = ids.cpu().sort().values
        yield from (weights.cpu().isnan(), ids.diff() > 0, (ids >= 0) & (ids < matrix.rows))

    def mix_experts(self, like: Experts) -> Iterator[Tensor]:
        count, top_k = min(like.count, like.top_k + 2), like.top_k
        hidden_size, units = like.down.rows, min(like.down.columns, _EXPERT_UNITS)
        gate_up = self._matrix((count, 2 * units, hidden_size), like.gate_up.format, gated=True)
        down = self._matrix((count, hidden_size, units), like.down.format)
        experts = replace(like, count=count, gate_up=gate_up, down=down)
        self.kernels.reserve_scratch(experts)
        scattered = torch.rand(_TOKENS, count, generator=self._generator).argsort()[:, :top_k].int()
        for ids in (scattered[:1], scattered, scattered[:1].repeat(_TOKENS, 1)):
            x, out = self._activations(len(ids), hidden_size), self._blank(len(ids), hidden_size)
            weights = self._random(*ids.shape).softmax(dim=1).to(self._device)
            self.kernels.mix_experts(x, experts, ids.to(self._device), weights, out)
            yield out

    def rotate_and_cache(self, like: Attention) -> Iterator[Tensor]:
        plain = self._attention(like)
        normed = replace(plain, query_norm=self._norm(like.head_size), key_norm=self._norm(like.head_size))
        for attention in (plain, normed):
            cache = self._cache(attention)
            for first in range(0, 128, 64):
                qkv, _ = self._write([(1, first, 64), (0, first // 64, 1)], attention, cache)
                yield qkv[:, : like.head_count * like.head_size]
            # The order within a block is the set's own, so only full blocks are compared, and sorted.
            full_blocks = cache.block_table[1, : 128 // self._bounds.block_size].cpu()
            yield cache.blocks.cpu()[:, full_blocks].float().sort().values

    def attend(self, like: Attention) -> Iterator[Tensor]:
        attention = self._attention(like)
        cache = self._cache(attention)
        known = _CONTEXT - 2
        for first in range(0, known, _TOKENS):
            self._write([(0, first, min(_TOKENS, known - first))], attention, cache)
        mixed, decodes = [(0, known, 1), (1, 0, _TOKENS - 4), (2, 0, 3)], [(0, known + 1, 1), (2, 3, 1)]
        for chunks, changes in (
            (mixed, replace(attention, causal=False)),
            (decodes, replace(attention, window=37)),
        ):
            qkv, batch = self._write(chunks, attention, cache)
            for variant in (attention, changes):
                out = self._blank(len(qkv), like.head_count * like.head_size)
                self.kernels.attend(qkv, variant, batch, cache, out)
                yield out

    def sample(self) -> Iterator[Tensor]:
        count, vocab_size = len(_SAMPLER_CASES), self._bounds.vocab_size
        top_count = min(self._bounds.max_top_count, 3, vocab_size)
        logits = (3 * self._random(count, vocab_size)).to(self.input_dtype).float()
        favourites = logits.topk(min(4, vocab_size)).indices.int().repeat(1, 4)
        logits[-1, -1] = torch.nan
        history = torch.zeros(count, self._bounds.max_context + 1, dtype=torch.int32)
        history[:, : favourites.shape[1]] = favourites
        words = partial(torch.randint, -(2**31), 2**31, generator=self._generator, dtype=torch.int32)
        int_params = words((count, 4))
        int_params[:, :2] = torch.tensor([(top_k, 2) for _, _, top_k, _ in _SAMPLER_CASES])
        float_params = torch.tensor([settings for _, settings, _, _ in _SAMPLER_CASES])
        biases = 3 * self._random(*favourites.shape)
        parts = (history, float_params, int_params, favourites, biases, words((count, -(-vocab_size // 32))))
        tables = SamplerTables(*(part.to(self._device) for part in parts))
        rows = [
            (slot, 6, mode, biased, top_count) for slot, (mode, _, _, biased) in enumerate(_SAMPLER_CASES)
        ]
        top_shape = (count, max(1, self._bounds.max_top_count))
        out = SampleResults(
            self._reserve("outcomes", (count, len(Outcome)), torch.int32),
            self._reserve("logprobs", (count,), torch.float32),
            self._reserve("top_ids", top_shape, torch.int32),
            self._reserve("top_logprobs", top_shape, torch.float32),
        )
        logits = logits.to(self._device, self.kernels.activation_dtype)
        self.kernels.sample(logits, torch.tensor(rows, dtype=torch.int32, device=self._device), tables, out)
        yield from (part[:-1] for part in (out.outcomes, out.logprobs, out.top_ids, out.top_logprobs))
        yield out.outcomes[-1, Outcome.STATUS] == Status.NOT_FINITE
        yield tables.history

    def _reserve(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        memory = torch.zeros(size_bytes + 256, dtype=torch.uint8, device=self._device)
        start = -memory.data_ptr() % 256
        return memory[start : start + size_bytes].view(dtype).view(shape)

    def _random(self, *shape: int, mean: float = 0.0) -> Tensor:
        return (torch.randn(shape, generator=self._generator) + mean).to(self.input_dtype).float()

    def _blank(self, *shape: int) -> Tensor:
        return self._reserve("out", shape, self.kernels.activation_dtype).fill_(torch.nan)

    def _activations(self, *shape: int, mean: float = 0.0) -> Tensor:
        return self._blank(*shape).copy_(self._random(*shape, mean=mean))

    def _norm(self, width: int, *, bias: bool = False) -> Norm:
        weight, offsets = (1 + self._random(2, width) / 4).to(self._device)
        return Norm(weight, offsets if bias else None, 1e-5)

    def _weights(self, rows: int, columns: int) -> Tensor:
        return self._random(rows, columns).div_(math.sqrt(columns))

    def _matrix(
        self, shape: tuple[int, ...], format: MatrixFormat, *, bias: bool = False, gated: bool = False
    ) -> Matrix:
        matrix = self.kernels.matrix(self._reserve, "matrix", shape, format, bias=bias, gated=gated)
        for part in [matrix] if len(shape) == 2 else map(matrix.of_expert, range(shape[0])):
            self.kernels.store(part, 0, self._weights(matrix.rows, matrix.columns))
        if matrix.bias is not None:
            matrix.bias.copy_(self._random(matrix.rows))
        return matrix

    def _attention(self, like: Attention) -> Attention:
        rotary = None
        if like.rotary is not None:
            angles = 3 * self._random(_CONTEXT, like.rotary.shape[1] // 2)
            rotary = torch.cat([angles.cos(), angles.sin()], dim=1).to(self._device)
        attention = Attention(
            head_count=like.head_count,
            kv_head_count=like.kv_head_count,
            head_size=like.head_size,
            scale=like.head_size**-0.5,
            rotary=rotary,
            soft_cap=_SOFT_CAP if like.soft_cap else 0.0,
        )
        self.kernels.reserve_scratch(attention)
        return attention

    def _cache(self, attention: Attention) -> PagedCache:
        """Shuffled blocks, full of NaN."""
        bounds = self._bounds
        block_count = _SLOTS * -(-_CONTEXT // bounds.block_size)
        table = torch.randperm(block_count, generator=self._generator, dtype=torch.int32).view(_SLOTS, -1)
        shape = (2, block_count, attention.kv_head_count * bounds.block_size * attention.head_size)
        return PagedCache(
            self._reserve("cache", shape, bounds.kv_dtype).fill_(torch.nan), table.to(self._device)
        )

    def _write(
        self, chunks: list[tuple[int, int, int]], attention: Attention, cache: PagedCache
    ) -> tuple[Tensor, Batch]:
        """Cache random tokens for chunks given as (slot, first position, length)."""
        lengths = [length for _, _, length in chunks]
        positions = [first + step for _, first, length in chunks for step in range(length)]
        integers = partial(torch.tensor, dtype=torch.int32, device=self._device)
        batch = Batch(
            slots=integers([slot for slot, _, length in chunks for _ in range(length)]),
            positions=integers(positions),
            rotary_positions=integers([_CONTEXT - 1 - position for position in positions]),
            chunk_starts=integers([0, *accumulate(lengths)]),
            longest_chunk=max(lengths),
        )
        head_count = attention.head_count + 2 * attention.kv_head_count
        qkv = self._activations(sum(lengths), head_count * attention.head_size)
        self.kernels.rotate_and_cache(qkv, attention, batch, cache)
        return qkv, batch


def _has_no_near_tie(logits: Tensor, router: Router) -> Tensor:
    """For each token, whether its choice of groups and experts is the same under any honest rounding."""
    ranked = logits.softmax(dim=1) if router.scoring == "softmax" else logits.sigmoid()
    if router.selection_bias is not None:
        ranked += router.selection_bias.cpu()
    contests = []
    if router.top_group_count < router.group_count:
        groups = ranked.unflatten(1, (router.group_count, -1))
        best_groups = groups.topk(2).values.sum(dim=2).topk(router.top_group_count + 1)
        contests.append(best_groups.values)
        ranked = groups.take_along_dim(best_groups.indices[:, :-1, None], dim=1).flatten(1)
    contests.append(ranked.sort(descending=True).values[:, : router.top_k + 1])
    return torch.cat([-best.diff() > _NEAR_TIE * best[:, :1].abs() for best in contests], dim=1).all(dim=1)
