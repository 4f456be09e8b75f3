"""Adding to and scaling `[tokens, width]` rows in place."""

from typing import NamedTuple

from ullage_kernels.cpu.functions import activated, sigmoid, soft_capped
from ullage_kernels.cpu.language.compiling import routine
from ullage_kernels.cpu.language.pointers import Floats, Longs
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.language.tiles import fma, full
from ullage_kernels.cpu.language.transfers import load_first, store_first

_WIDTH = 16
_TOKENS_PER_TASK = 32


class AddJob(NamedTuple):
    total: Floats
    update: Floats
    gate: Floats  # may be absent
    token_count: int
    width: int
    pool: Longs


class RescaleJob(NamedTuple):
    x: Floats
    stride: int
    token_count: int
    width: int
    scale: float
    soft_cap: float
    pool: Longs


class FactorsJob(NamedTuple):
    x: Floats
    stride: int
    token_count: int
    width: int
    factors: Floats
    factor_stride: int
    activation: int
    pool: Longs


def add(job: AddJob) -> None:
    in_parallel(_add_tokens, job, -(-job.token_count // _TOKENS_PER_TASK), job.pool)


@routine
def _add_tokens(job: AddJob, task: int, thread: int) -> None:
    for token in range(task * _TOKENS_PER_TASK, min((task + 1) * _TOKENS_PER_TASK, job.token_count)):
        total, update = job.total + token * job.width, job.update + token * job.width
        share = sigmoid(full(1, _WIDTH, job.gate[token])) if job.gate else full(1, _WIDTH, 1.0)
        for at in range(0, job.width, _WIDTH):
            left = job.width - at
            added = fma(load_first(update + at, left, _WIDTH), share, load_first(total + at, left, _WIDTH))
            store_first(total + at, left, added)


def rescale(job: RescaleJob) -> None:
    in_parallel(_rescale_token, job, job.token_count, job.pool)


@routine
def _rescale_token(job: RescaleJob, token: int, thread: int) -> None:
    x = job.x + token * job.stride
    for at in range(0, job.width, _WIDTH):
        scaled = load_first(x + at, job.width - at, _WIDTH) * job.scale
        store_first(x + at, job.width - at, soft_capped(scaled, job.soft_cap) if job.soft_cap else scaled)


def apply_factors(job: FactorsJob) -> None:
    in_parallel(_apply_to_tokens, job, -(-job.token_count // _TOKENS_PER_TASK), job.pool)


@routine
def _apply_to_tokens(job: FactorsJob, task: int, thread: int) -> None:
    for token in range(task * _TOKENS_PER_TASK, min((task + 1) * _TOKENS_PER_TASK, job.token_count)):
        x, factors = job.x + token * job.stride, job.factors + token * job.factor_stride
        for at in range(0, job.width, _WIDTH):
            left = job.width - at
            factor = activated(load_first(factors + at, left, _WIDTH), job.activation)
            store_first(x + at, left, load_first(x + at, left, _WIDTH) * factor)
