"""What latent attention needs besides the products and the attention that every model has.

Between these two kernels a head's tokens lie together, `[heads, tokens, size]`, so that `key_up` and
`value_up` are each one grouped product.
"""

from typing import NamedTuple

from ullage_kernels.cpu.kv_cache import SPAN, PagedBatch, key_offset, rotate
from ullage_kernels.cpu.language.compiling import routine
from ullage_kernels.cpu.language.pointers import Floats, Ints, Longs
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.language.transfers import load, scatter, store
from ullage_kernels.cpu.norms import normalize_row

_TOKENS_PER_TASK = 8


class LatentJob(NamedTuple):
    pages: PagedBatch
    queries: Floats
    latents: Floats
    plain_size: int
    norm_weight: Floats
    norm_epsilon: float
    no_bias: Floats  # address 0
    rotary: Floats
    rotary_positions: Ints
    plain_parts: Floats  # scratch [heads, tokens, plain_size]
    rotated_parts: Floats  # scratch [heads, tokens, rotary size]
    pool: Longs


class JoinJob(NamedTuple):
    heads: Floats  # [heads, tokens, size]
    out: Floats  # [tokens, heads, size]
    token_count: int
    head_count: int
    size: int
    pool: Longs


def split_queries_and_cache(job: LatentJob) -> None:
    in_parallel(_split_tokens, job, -(-job.pages.token_count // _TOKENS_PER_TASK), job.pool)


@routine
def _split_tokens(job: LatentJob, task: int, thread: int) -> None:
    pages, rotary_size = job.pages, job.pages.head_size - job.pages.value_size
    for token in range(task * _TOKENS_PER_TASK, min((task + 1) * _TOKENS_PER_TASK, pages.token_count)):
        angles = job.rotary + job.rotary_positions[token] * rotary_size
        for head in range(pages.head_count):
            query = job.queries + (token * pages.head_count + head) * (job.plain_size + rotary_size)
            row = head * pages.token_count + token
            rotate(query + job.plain_size, angles, rotary_size // 2)
            _copy(query, job.plain_parts + row * job.plain_size, job.plain_size)
            _copy(query + job.plain_size, job.rotated_parts + row * rotary_size, rotary_size)
        latent, position = job.latents + token * pages.head_size, pages.positions[token]
        normalize_row(latent, pages.value_size, job.norm_weight, job.no_bias, job.norm_epsilon, latent)
        rotate(latent + pages.value_size, angles, rotary_size // 2)
        span = pages.keys + key_offset(pages, pages.slots[token], 0, position)
        for at in range(0, pages.head_size, SPAN):
            scatter(span + (at * SPAN + position % SPAN), SPAN, load(latent + at, SPAN))


def join_heads(job: JoinJob) -> None:
    in_parallel(_join_tokens, job, -(-job.token_count // _TOKENS_PER_TASK), job.pool)


@routine
def _join_tokens(job: JoinJob, task: int, thread: int) -> None:
    for head in range(job.head_count):
        for token in range(task * _TOKENS_PER_TASK, min((task + 1) * _TOKENS_PER_TASK, job.token_count)):
            source = job.heads + (head * job.token_count + token) * job.size
            _copy(source, job.out + (token * job.head_count + head) * job.size, job.size)


@routine
def _copy(source: Floats, target: Floats, count: int) -> None:
    for at in range(0, count, SPAN):
        store(target + at, load(source + at, SPAN))
