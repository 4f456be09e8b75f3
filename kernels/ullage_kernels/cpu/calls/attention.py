"""Attention to keys and values, and to latents."""

import torch
from torch import Tensor

from ullage_kernels.cpu.attention import BAND_ROWS, SPLIT_TOKENS, AttentionJob, attend
from ullage_kernels.cpu.calls.launcher import address
from ullage_kernels.cpu.calls.matrices import MatrixCalls
from ullage_kernels.cpu.kv_cache import MAX_HEAD_SIZE, PagedBatch, RotaryJob, rotate_and_cache
from ullage_kernels.cpu.language.compiling import compiled
from ullage_kernels.cpu.latents import JoinJob, LatentJob, join_heads, split_queries_and_cache
from ullage_kernels.cpu.segments import HEADER, ROW, SEGMENT
from ullage_kernels.operands import Attention, Batch, LatentAttention, PagedCache


class AttentionCalls(MatrixCalls):
    def rotate_and_cache(self, qkv: Tensor, attention: Attention, batch: Batch, cache: PagedCache) -> None:
        rotary, kv_head_count = attention.rotary, attention.kv_head_count
        query_norm, key_norm, value_norm = attention.query_norm, attention.key_norm, attention.value_norm
        job = RotaryJob(
            self._pages(qkv, attention, batch, cache),
            qkv.data_ptr(),
            qkv.shape[1] // attention.head_size,
            0 if attention.projections == "q" else kv_head_count,
            kv_head_count if attention.projections == "qkv" else 0,
            address(rotary),
            0 if rotary is None else rotary.shape[1],
            batch.rotary_positions.data_ptr(),
            address(attention.rotary_axes),
            address(attention.query_scales),
            query_norm.weight.data_ptr() if query_norm else 0,
            query_norm.epsilon if query_norm else 0.0,
            key_norm.weight.data_ptr() if key_norm else 0,
            key_norm.epsilon if key_norm else 0.0,
            value_norm.weight.data_ptr() if value_norm else 0,
            value_norm.epsilon if value_norm else 0.0,
            0,
            self._pool.address,
        )
        self._run(compiled(rotate_and_cache, self.bounds.kv_dtype), job)

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch, cache: PagedCache, out: Tensor) -> None:
        pages, heads_per_token = (
            self._pages(qkv, attention, batch, cache),
            qkv.shape[1] // attention.head_size,
        )
        self._attend(pages, qkv.data_ptr(), heads_per_token, out.data_ptr(), attention, batch)

    def attend_latent(
        self,
        queries: Tensor,
        latents: Tensor,
        attention: LatentAttention,
        batch: Batch,
        cache: PagedCache,
        out: Tensor,
    ) -> None:
        """`key_up` takes each query to the latent's space, where all heads share one key and one value."""
        pages = self._pages(queries, attention, batch, cache)
        narrow = self._addresses["attention scratch.narrow heads"]
        absorbed = self._addresses["attention scratch.absorbed heads"]
        row_count = pages.token_count * pages.head_count
        self._split_queries_and_cache(pages, queries, latents, attention, batch)
        self._multiply_stack(narrow, row_count, attention.key_up, absorbed)
        self._attend(pages, absorbed, pages.head_count, absorbed, attention, batch)
        self._multiply_stack(absorbed, row_count, attention.value_up, narrow)
        job = JoinJob(
            narrow,
            out.data_ptr(),
            pages.token_count,
            pages.head_count,
            attention.value_up.rows,
            self._pool.address,
        )
        self._run(compiled(join_heads), job)

    def _reserve_for_attention(self, attention: Attention | LatentAttention) -> None:
        bounds, (kv_head_count, head_size, value_size) = self.bounds, _cached_shape(attention)
        assert value_size <= MAX_HEAD_SIZE and HEADER + head_size <= ROW
        workspace_rows = bounds.thread_count * 2 * max(BAND_ROWS, attention.head_count // kv_head_count)
        summary_rows = -(-bounds.max_context // SEGMENT) * SPLIT_TOKENS * attention.head_count
        self._require("attention scratch.bands", bounds.max_tokens * 3, torch.int32)
        self._require("attention scratch.workspace", workspace_rows * ROW, torch.float32)
        self._require("attention scratch.summaries", summary_rows * (HEADER + value_size), torch.float32)
        if isinstance(attention, LatentAttention):
            row_count = bounds.max_tokens * attention.head_count
            narrow_size = max(attention.key_up.columns, attention.value_up.rows)
            self._require("attention scratch.narrow heads", row_count * narrow_size, torch.float32)
            self._require("attention scratch.absorbed heads", row_count * value_size, torch.float32)
            self._require("attention scratch.rotated parts", row_count * attention.rotary_size, torch.float32)
            self._require(
                "attention scratch.staged", bounds.thread_count * SEGMENT * value_size, bounds.kv_dtype
            )
            for stack in attention.key_up, attention.value_up:
                self._reserve_for_product(stack, row_count)

    def _attend(
        self,
        pages: PagedBatch,
        queries: int,
        heads_per_token: int,
        out: int,
        attention: Attention | LatentAttention,
        batch: Batch,
    ) -> None:
        if isinstance(attention, Attention):
            window, causal, soft_cap = attention.window, attention.causal, attention.soft_cap
            sinks, query_tails = address(attention.sinks), 0
        else:
            window, causal, soft_cap, sinks = 0, True, 0.0, 0
            query_tails = self._addresses["attention scratch.rotated parts"]
        job = AttentionJob(
            pages,
            queries,
            heads_per_token,
            query_tails,
            out,
            batch.chunk_starts.data_ptr(),
            batch.chunk_starts.numel() - 1,
            attention.scale,
            window,
            causal,
            soft_cap,
            sinks,
            self._addresses["attention scratch.bands"],
            self._addresses["attention scratch.workspace"],
            self._addresses["attention scratch.summaries"],
            self._pool.address,
        )
        self._run(compiled(attend, self.bounds.kv_dtype), job)

    def _split_queries_and_cache(
        self, pages: PagedBatch, queries: Tensor, latents: Tensor, attention: LatentAttention, batch: Batch
    ) -> None:
        assert queries.is_contiguous() and latents.is_contiguous()
        job = LatentJob(
            pages,
            queries.data_ptr(),
            latents.data_ptr(),
            attention.key_up.columns,
            attention.latent_norm.weight.data_ptr(),
            attention.latent_norm.epsilon,
            0,
            attention.rotary.data_ptr(),
            batch.rotary_positions.data_ptr(),
            self._addresses["attention scratch.narrow heads"],
            self._addresses["attention scratch.rotated parts"],
            self._pool.address,
        )
        self._run(compiled(split_queries_and_cache, self.bounds.kv_dtype), job)

    def _pages(
        self, queries: Tensor, attention: Attention | LatentAttention, batch: Batch, cache: PagedCache
    ) -> PagedBatch:
        assert queries.shape[0] <= self.bounds.max_tokens
        blocks = cache.blocks
        if isinstance(attention, Attention):
            value_offset = blocks.stride(0)
        else:  # each thread has room there for one segment's values
            value_offset = (
                self._addresses["attention scratch.staged"] - blocks.data_ptr()
            ) // blocks.itemsize
        return PagedBatch(
            queries.shape[0],
            batch.slots.data_ptr(),
            batch.positions.data_ptr(),
            cache.block_table.data_ptr(),
            cache.block_table.stride(0),
            blocks.data_ptr(),
            value_offset,
            blocks.stride(1),
            self.bounds.block_size.bit_length() - 1,
            attention.head_count,
            *_cached_shape(attention),
        )


def _cached_shape(attention: Attention | LatentAttention) -> tuple[int, int, int]:
    """The KV heads, the size of a key, and the size of a value."""
    if isinstance(attention, Attention):
        return attention.kv_head_count, attention.head_size, attention.head_size
    return 1, attention.latent_size + attention.rotary_size, attention.latent_size
