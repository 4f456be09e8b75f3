"""The self-check: proof, on the device that will serve, that its kernels and graphs give right answers."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ullage.config.limits import Limits
from ullage.execution.blueprint import Blueprint
from ullage.execution.graphs import Capture
from ullage.execution.runner import ModelRunner
from ullage.messages.errors import LoadError
from ullage.messages.requests import SamplingParams
from ullage.messages.steps import Chunk, Seat, StepPlan
from ullage_kernels.self_check import CheckResult, check_kernels

_GRAPH_TOLERANCE = 1e-2  # in logprobs. The same kernels see the same shapes, so it is normally zero.


def check_kernels_on(blueprint: Blueprint, device: torch.device) -> list[CheckResult]:
    return check_kernels(blueprint.kernel_type, blueprint.bounds, device)


def check_graphs(runner: ModelRunner, caches: list[Tensor], capture: Capture, limits: Limits) -> CheckResult:
    """Replay a decode step on inputs that the capture never saw, and compare it with an eager one."""
    tokens = [token % limits.vocab_size for token in (17, 4, 29)][: limits.max_model_len - 1]
    logprobs = []
    for mode in (None, capture):
        runner.attach(caches, mode)
        seat = Seat(0, tokens, len(tokens), SamplingParams(temperature=0), 0, [])
        for position in range(len(tokens)):
            chunk = Chunk(0, position, 1, 1, position == len(tokens) - 1, 0, 0, 0, False)
            runner.launch(StepPlan(seats=[seat], blocks=[(0, 0, [1])], chunks=[chunk]))
            logprobs.append(runner.collect().rows[0].logprob)
        runner.detach()
    eager, replayed = torch.tensor(logprobs).chunk(2)
    error = float((eager - replayed).abs().max())
    return CheckResult("decode graph", error <= _GRAPH_TOLERANCE, error, _GRAPH_TOLERANCE)


def require_passed(results: Iterable[CheckResult]) -> None:
    if failures := [result for result in results if not result.passed]:
        named = "; ".join(f"{r.name} is off by {r.error:.3g} (at most {r.tolerance:.3g})" for r in failures)
        raise LoadError(
            f"The self-check failed on this device: {named}. Run `ullage check` and report what it prints. "
            "If only the decode graph failed, `enforce_eager` avoids it."
        )
