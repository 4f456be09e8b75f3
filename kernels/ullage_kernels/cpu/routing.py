"""Chooses each token's experts from its router logits, by the steps that `operands.Router` lists."""

import math
from typing import NamedTuple

from numba import float32

from ullage_kernels.cpu.language.compiling import routine
from ullage_kernels.cpu.language.pointers import Floats, Ints, Longs, stack_floats
from ullage_kernels.cpu.language.threads import in_parallel

MAX_EXPERTS = 1024
_TOKENS_PER_TASK = 32


class RoutingJob(NamedTuple):
    logits: Floats  # [tokens, experts], overwritten by the scores
    token_count: int
    expert_count: int
    top_k: int
    softmax: bool  # else sigmoid
    renormalize: bool
    selection_bias: Floats  # may be absent
    scale: float
    expert_scales: Floats  # may be absent
    group_count: int
    top_group_count: int
    ids: Ints
    weights: Floats
    pool: Longs


def choose_experts(job: RoutingJob) -> None:
    in_parallel(_choose_for_tokens, job, -(-job.token_count // _TOKENS_PER_TASK), job.pool)


@routine
def _choose_for_tokens(job: RoutingJob, task: int, thread: int) -> None:
    merits = stack_floats(MAX_EXPERTS)
    for token in range(task * _TOKENS_PER_TASK, min((task + 1) * _TOKENS_PER_TASK, job.token_count)):
        scores = job.logits + token * job.expert_count
        ids, weights = job.ids + token * job.top_k, job.weights + token * job.top_k
        scale = job.scale if _score(scores, job.expert_count, job.softmax) else math.nan
        for expert in range(job.expert_count):
            merits[expert] = scores[expert] + (job.selection_bias[expert] if job.selection_bias else 0.0)
        if job.top_group_count < job.group_count:
            _drop_groups(merits, job.expert_count // job.group_count, job.group_count, job.top_group_count)
        _list_top(merits, job.expert_count, job.top_k, ids)
        if job.renormalize:
            total = 1e-20
            for place in range(job.top_k):
                total += scores[ids[place]]
            scale /= total
        for place in range(job.top_k):
            expert = ids[place]
            weights[place] = (
                scores[expert] * scale * (job.expert_scales[expert] if job.expert_scales else 1.0)
            )


@routine
def _score(logits: Floats, count: int, softmax: bool) -> bool:
    """Replace the logits by scores, and return whether every logit was finite."""
    finite, highest, total = True, logits[0], 0.0
    for expert in range(count):
        finite, highest = finite and math.isfinite(logits[expert]), max(highest, logits[expert])
    for expert in range(count):
        logit = logits[expert]
        logits[expert] = math.exp(logit - highest) if softmax else 1 / (1 + math.exp(-logit))
        total += logits[expert]
    if softmax:
        for expert in range(count):
            logits[expert] /= total
    return finite


@routine
def _drop_groups(merits: Floats, group_size: int, group_count: int, kept_count: int) -> None:
    """Set the merits to -inf in each group that `kept_count` others beat."""
    group_merits = stack_floats(MAX_EXPERTS)
    for group in range(group_count):
        best = second = float32(-math.inf)
        for expert in range(group * group_size, (group + 1) * group_size):
            best, second = max(best, merits[expert]), max(second, min(best, merits[expert]))
        group_merits[group] = best + second
    for group in range(group_count):
        beaten_by, merit = 0, group_merits[group]
        for other in range(group_count):
            beaten_by += group_merits[other] >= merit if other < group else group_merits[other] > merit
        if beaten_by >= kept_count:
            for expert in range(group * group_size, (group + 1) * group_size):
                merits[expert] = -math.inf


@routine
def _list_top(merits: Floats, count: int, top_k: int, ids: Ints) -> None:
    """An insertion sort that keeps `top_k` ids. They are distinct even if merits are NaN."""
    for expert in range(count):
        place = min(expert, top_k)
        while place and merits[expert] > merits[ids[place - 1]]:
            if place < top_k:
                ids[place] = ids[place - 1]
            place -= 1
        if place < top_k:
            ids[place] = expert
