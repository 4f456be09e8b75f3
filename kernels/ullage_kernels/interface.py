"""The operations that model code is written against.

Every tensor is a view of memory that the caller reserved up front. A kernel writes only to its `out`
arguments and its own scratch, and allocates nothing. Activations are contiguous `[tokens, width]` in the
set's `activation_dtype`, and all sums are taken in float32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ullage_kernels.sampling_tables import SampleResults, SamplerTables

Reserve = Callable[[str, tuple[int, ...], torch.dtype], Tensor]
"""Hands out a named, zeroed buffer, aligned to 256 bytes.

A memory plan is made by running the constructors with a `Reserve` that returns meta tensors. So whoever
is given one may keep and slice what it returns, but must not read it, compile or touch a device yet.
"""

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Bounds:
    """The largest work that a kernel set will be given, from which it sizes its scratch."""

    max_tokens: int
    max_sequences: int
    max_context: int
    block_size: int  # 16, 32, 64 or 128
    head_count: int
    kv_head_count: int
    head_size: int  # a multiple of 16, at most 256
    widest_input: int  # columns of the widest matrix
    widest_mlp: int  # rows of the tallest matrix given to `activated_linear`
    sampler_rows: int  # 0 if `sample` is never called
    vocab_size: int  # ids that may be sampled; logits may have more columns, which are ignored
    max_top_count: int
    weight_dtype: torch.dtype
    kv_dtype: torch.dtype
    int8_weights: bool = False
    thread_count: int = 1


@dataclass(frozen=True)
class Matrix:
    """The weights of `x @ W.T + bias`, where W is `[rows, columns]`, in a layout private to the set.

    In a gated matrix the first half of the rows is the gate and the second half what it multiplies.
    """

    rows: int
    columns: int
    gated: bool
    values: Tensor
    scales: Tensor | None  # present when `values` is int8
    bias: Tensor | None  # [rows] in the activation dtype and in plain order; the caller fills it


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm when there is a bias. Both vectors are float32."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float


@dataclass(frozen=True)
class Attention:
    """What distinguishes one layer's attention.

    `rotary` is float32 `[positions, rotary_size]`: cosines in the first half of a row and sines in the
    second. Element i of a head pairs with element i + rotary_size / 2, and elements past `rotary_size`
    (which is even) are left alone. The head norms are RMSNorms, applied before the rotation.
    """

    scale: float
    rotary: Tensor | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    window: int = 0  # a query sees this many positions, its own included; 0 for all
    causal: bool = True  # if not, a query sees up to the last position of its chunk


@dataclass(frozen=True)
class Batch:
    """Chunks of consecutive tokens, one per sequence, laid end to end. All tensors are int32.

    A slot is a sequence's row in the block table. Entries past its last position hold valid block ids,
    but what is stored there, and in the rest of its last block, may be anything, NaN included.
    """

    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    chunk_starts: Tensor  # [chunks + 1]: the first token of each chunk, then the token count
    block_table: Tensor  # [slots, blocks]
    longest_chunk: int


class Kernels(ABC):
    """One implementation of every operation, bound to its scratch.

    A layer's cache is `[2, blocks, kv_heads, block_size * head_size]` in `bounds.kv_dtype`: keys, then
    values. The order within the last axis is private to the set.
    """

    activation_dtype: torch.dtype

    def __init__(self, bounds: Bounds, scratch: Reserve) -> None:
        self.bounds = bounds

    def record(self, issue: Callable[[], None]) -> Callable[[], None]:
        """Return a way to make the calls that `issue` makes to this set again, with less work on the host.

        `issue` must do nothing else, and the buffers that it passes must stay where they are.
        """
        return issue

    def gather(self, source: Tensor, indices: Tensor, out: Tensor) -> None:
        """out[i] = source[indices[i]]."""
        torch.index_select(source, 0, indices, out=out)

    @abstractmethod
    def matrix(
        self, reserve: Reserve, name: str, shape: tuple[int, int], *, bias: bool = False, gated: bool = False
    ) -> Matrix:
        """Reserve a matrix of any `(rows, columns)`, as int8 if the bounds say so."""

    @abstractmethod
    def store(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        """Convert and pack any run of rows, given on the host in any float dtype and with any strides.

        This runs at load only, and may allocate a small multiple of `rows`.
        """

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor, first_id: int, scale: float, out: Tensor) -> None:
        """out[t] = scale * table[ids[t] - first_id], or zeros where that is no row of the table."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        """out = norm(x). `out` may be `x`."""

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Tensor, norm: Norm, out: Tensor) -> None:
        """residual += update; out = norm(residual). `out` may be `update`."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = x @ W.T + bias."""

    @abstractmethod
    def activated_linear(self, x: Tensor, matrix: Matrix, activation: Activation, out: Tensor) -> None:
        """out = f(x @ W.T + bias), or f(gate) * up, half as wide, for a gated matrix."""

    @abstractmethod
    def rotate_and_cache(self, qkv: Tensor, attention: Attention, batch: Batch, cache: Tensor) -> None:
        """Norm and rotate the queries in place, and write the normed, rotated keys and the values to `cache`.

        A row of `qkv` holds the query heads, the key heads, then the value heads. Only its queries are
        defined afterwards.
        """

    @abstractmethod
    def attend(self, qkv: Tensor, attention: Attention, batch: Batch, cache: Tensor, out: Tensor) -> None:
        """Attend from the queries in `qkv` to the cache, read in place. `out` is `[tokens, heads * size]`."""

    @abstractmethod
    def sample(self, logits: Tensor, rows: Tensor, tables: SamplerTables, out: SampleResults) -> None:
        """Score or choose the next token for each row of `logits`, as `sampling_tables` describes."""
