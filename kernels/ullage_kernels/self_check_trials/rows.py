"""Trials of the kernels that work on each row apart."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ullage_kernels.operands import (
    Activation,
)
from ullage_kernels.self_check_trials.trial import SOFT_CAP, Trial


def add(trial: Trial, width: int) -> Iterator[Tensor]:
    for gate in (None, trial.activations(5, 1)):
        total = trial.activations(5, width)
        trial.kernels.add(total, trial.activations(5, width), gate)
        yield total


def rescale(trial: Trial, width: int) -> Iterator[Tensor]:
    for soft_cap in (0.0, SOFT_CAP):
        x = trial.activations(5, width)
        x[-1, -1] = torch.inf
        trial.kernels.rescale(x, 0.7, soft_cap)
        yield from (x[:-1], x[-1].cpu().isfinite())


def multiply(trial: Trial, width: int) -> Iterator[Tensor]:
    columns, row = trial.activations(5, width + 32)[:, 16:-16], trial.activations(width).expand(5, -1)
    cases: list[tuple[Tensor, Activation | None]] = [(columns, "silu"), (columns, "sigmoid"), (row, None)]
    for factors, activation in cases:
        x = trial.activations(5, width)
        trial.kernels.multiply(x, factors, activation)
        yield x


def norm(trial: Trial, width: int, row_count: int = 5) -> Iterator[Tensor]:
    for bias in (False, True):
        x = trial.activations(row_count, width, mean=0.5)
        trial.kernels.norm(x, trial.norm(width, bias=bias), x)
        yield x


def add_norm(trial: Trial, width: int) -> Iterator[Tensor]:
    for bias in (False, True):
        residual, update = (trial.activations(5, width, mean=0.5) for _ in range(2))
        trial.kernels.add_norm(residual, update, trial.norm(width, bias=bias), update)
        yield from (residual, update)


def sum_squares(trial: Trial, width: int) -> Iterator[Tensor]:
    sums = trial.reserve("sums", (5,), torch.float32).fill_(torch.nan)
    trial.kernels.sum_squares(trial.activations(5, width + 32)[:, 16:-16], sums)
    yield sums


def norm_by_sums(trial: Trial, width: int) -> Iterator[Tensor]:
    x, sums = trial.activations(5, width + 32), width * trial.random(5).exp()
    trial.kernels.norm_by_sums(x[:, 16:-16], sums.to(trial.device), 2 * width, trial.norm(width))
    yield x
