"""Every operation but sampling, written as its definition."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ullage_kernels.interface import Activation, Attention, Batch, Bounds, Kernels, Matrix, Norm, Reserve
from ullage_kernels.quantization import GROUP_SIZE, group_count, quantize
from ullage_kernels.reference.sampler import sample_row
from ullage_kernels.sampling_tables import SampleResults, SamplerTables

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class ReferenceKernels(Kernels):
    """Matrices are row-major, and a cache block is `[block_size, head_size]`."""

    activation_dtype = torch.float32

    def matrix(
        self, reserve: Reserve, name: str, shape: tuple[int, int], *, bias: bool = False, gated: bool = False
    ) -> Matrix:
        rows, columns = shape
        int8 = self.bounds.int8_weights
        values = reserve(name, shape, torch.int8 if int8 else self.bounds.weight_dtype)
        scales = reserve(f"{name}.scales", (rows, group_count(columns)), torch.float16) if int8 else None
        offsets = reserve(f"{name}.bias", (rows,), self.activation_dtype) if bias else None
        return Matrix(rows, columns, gated, values, scales, offsets)

    def store(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        span = slice(first_row, first_row + len(rows))
        if matrix.scales is None:
            matrix.values[span].copy_(rows)
        else:
            values, scales = quantize(rows)
            matrix.values[span].copy_(values)
            matrix.scales[span].copy_(scales)

    def embed(self, table: Matrix, ids: Tensor, first_id: int, scale: float, out: Tensor) -> None:
        index = ids.long() - first_id
        present = (index >= 0) & (index < table.rows)
        rows = _widened(table, index.clamp(0, table.rows - 1))
        out.copy_(torch.where(present[:, None], rows * scale, 0.0))

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        out.copy_(_normed(x.float(), norm))

    def add_norm(self, residual: Tensor, update: Tensor, norm: Norm, out: Tensor) -> None:
        residual += update
        self.norm(residual, norm, out)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        out.copy_(_product(x, matrix))

    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation, out: Tensor) -> None:
        product = _product(x, matrix)
        if matrix.gated:
            gate, up = product.chunk(2, dim=1)
            out.copy_(_ACTIVATIONS[activation](gate) * up)
        else:
            out.copy_(_ACTIVATIONS[activation](product))

    def rotate_and_cache(self, qkv: Tensor, attention: Attention, batch: Batch, cache: Tensor) -> None:
        queries, keys, values = _heads(qkv, self.bounds)
        positions = batch.positions.long()
        queries.copy_(_rotated(queries.float(), attention.query_norm, attention.rotary, positions))
        keys = _rotated(keys.float(), attention.key_norm, attention.rotary, positions)
        blocks = batch.block_table[batch.slots.long(), positions // self.bounds.block_size].long()
        for half, heads in zip(self._pages(cache), (keys, values), strict=True):
            half[blocks, :, positions % self.bounds.block_size] = heads.to(cache.dtype)

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch, cache: Tensor, out: Tensor) -> None:
        queries = _heads(qkv, self.bounds)[0].float()
        group_size = self.bounds.head_count // self.bounds.kv_head_count
        starts = batch.chunk_starts.tolist()
        for chunk in map(slice, starts, starts[1:]):
            asking = batch.positions[chunk, None]
            context = torch.arange(int(asking[-1]) + 1, device=qkv.device)
            blocks = batch.block_table[
                int(batch.slots[chunk.start]), context // self.bounds.block_size
            ].long()
            keys, values = (
                half[blocks, :, context % self.bounds.block_size].float().repeat_interleave(group_size, dim=1)
                for half in self._pages(cache)
            )
            scores = torch.einsum("qhd,khd->hqk", queries[chunk], keys) * attention.scale
            if attention.causal:
                scores.masked_fill_(context > asking, -torch.inf)
            if attention.window:
                scores.masked_fill_(context <= asking - attention.window, -torch.inf)
            out[chunk] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values).flatten(1)

    def sample(self, logits: Tensor, rows: Tensor, tables: SamplerTables, out: SampleResults) -> None:
        for index, row in enumerate(rows.tolist()):
            sample_row(logits[index, : self.bounds.vocab_size].float(), row, tables, out, index)

    def _pages(self, cache: Tensor) -> Tensor:
        return cache.unflatten(-1, (self.bounds.block_size, self.bounds.head_size))


def _heads(qkv: Tensor, bounds: Bounds) -> tuple[Tensor, ...]:
    counts = [bounds.head_count, bounds.kv_head_count, bounds.kv_head_count]
    return qkv.unflatten(1, (-1, bounds.head_size)).split(counts, dim=1)


def _widened(matrix: Matrix, rows: Tensor | slice) -> Tensor:
    values = matrix.values[rows].float()
    if matrix.scales is None:
        return values
    return values * matrix.scales[rows].float().repeat_interleave(GROUP_SIZE, dim=1)[:, : matrix.columns]


def _product(x: Tensor, matrix: Matrix) -> Tensor:
    return functional.linear(x.float(), _widened(matrix, slice(None)), matrix.bias)


def _normed(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)
    return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)


def _rotated(heads: Tensor, norm: Norm | None, rotary: Tensor | None, positions: Tensor) -> Tensor:
    if norm is not None:
        heads = _normed(heads, norm)
    if rotary is None:
        return heads
    cos, sin = rotary[positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
