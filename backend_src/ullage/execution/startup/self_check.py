"""The self-check: proof, on the device that will serve, that its kernels and graphs give right answers."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ullage.config.limits import Limits
from ullage.execution.graphs import Capture
from ullage.execution.runner import ModelRunner
from ullage.execution.startup.builder import RunnerBuilder
from ullage.memory.device import ShortOfMemoryError
from ullage.memory.worst_steps import nth_block
from ullage.messages.errors import LoadError
from ullage.messages.requests import SamplingParams
from ullage.messages.state import StateLayout
from ullage.messages.steps import Chunk, SlotAssignment, StepPlan, TableUpdate
from ullage.models.decoder import Decoder
from ullage.models.vision.encoder import VisionEncoder
from ullage_kernels.self_check import CheckResult, check_kernels

_GRAPH_TOLERANCE = 1e-2  # in logprobs. The same kernels see the same shapes, so it is normally zero.
_GRAPH_SEQUENCES = 3  # no graph has this size, so the batch is padded
_GRAPH_STEPS = 3


def check_kernels_on(builder: RunnerBuilder, device: torch.device) -> list[CheckResult]:
    """At the decoder's shapes, and at the image encoder's if there is one."""
    runner = builder.meta_runner
    networks: dict[str, Decoder | VisionEncoder] = {"": runner.decoder}
    if runner.tiles:
        networks["image "] = runner.tiles.encoder
    try:
        return [
            replace(result, name=prefix + result.name)
            for prefix, network in networks.items()
            for result in check_kernels(builder.kernel_type, network.kernels.bounds, device, network.operands)
        ]
    except torch.OutOfMemoryError as error:
        raise ShortOfMemoryError(f"{device} has no room even for the self-check. Free some.") from error
    except Exception as error:  # the first kernel to run also finds any missing compiler or driver library
        notes = " ".join(getattr(error, "__notes__", ()))
        raise LoadError(
            f"The self-check could not run on {device}. {notes} {type(error).__name__}: {error}\n"
            "Run `ullage check` and report what it prints."
        ) from error


def check_graphs(runner: ModelRunner, pool: Tensor, capture: Capture, limits: Limits) -> CheckResult:
    """Replay decode steps on inputs that the capture never saw, and compare them with eager ones.

    The eager steps are padded alike, since cuBLAS rounds differently at another batch size. They run second,
    or a graph that wrote no keys would find theirs. The runner is left detached.
    """
    layout = runner.grouping.layout
    block_count = pool.shape[1] // layout.pages_per_block - 1
    plans = _decode_steps(limits, layout, min(_GRAPH_SEQUENCES, limits.max_num_seqs, block_count))
    logprobs: list[float] = []
    for mode in (capture, lambda issue: issue):
        runner.attach(pool, mode)
        for plan in plans:
            runner.launch(plan)
            result = runner.collect()
            # A row that fails both ways is the fault of the weights, and requests will be told so.
            logprobs += [1.0 if at in result.faults else row.logprob for at, row in enumerate(result.rows)]
        runner.detach()
    replayed, eager = torch.tensor(logprobs).chunk(2)
    error = float((eager - replayed).abs().max())
    return CheckResult("decode graph", error <= _GRAPH_TOLERANCE, error, _GRAPH_TOLERANCE)


def require_passed(results: Iterable[CheckResult]) -> None:
    if failures := [result for result in results if not result.passed]:
        named = "; ".join(f"{r.name} is off by {r.error:.3g} (at most {r.tolerance:.3g})" for r in failures)
        raise LoadError(
            f"The self-check failed on this device: {named}. Run `ullage check` and report what it prints. "
            "If only the decode graph failed, `enforce_eager` avoids it."
        )


def _decode_steps(limits: Limits, layout: StateLayout, sequence_count: int) -> list[StepPlan]:
    """Sequences of one block each, a token at a time: scored until the last, which is sampled."""
    length, slots = min(_GRAPH_STEPS, limits.max_model_len - 1), range(sequence_count)
    plans = [
        StepPlan(
            chunks=[Chunk(slot, position, 1, 1, position == length - 1, 0, 0, 0, False) for slot in slots]
        )
        for position in range(length)
    ]
    for slot in slots:
        tokens = [(17 + 5 * slot + 12 * position) % limits.vocab_size for position in range(length)]
        plans[0].assignments.append(
            SlotAssignment(slot, tokens, length, SamplingParams(temperature=0), 0, [])
        )
        plans[0].blocks.append(TableUpdate(slot, 0, 0, [nth_block(slot, layout)]))
    return plans
