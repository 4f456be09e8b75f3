"""Two ranks on gloo. Each is this file run as a program, and both schedule the same steps."""

import json
import subprocess
import sys
from functools import partial

import torch

from tests.support import rig as rigs
from tests.support.allocations import allocations_during
from ullage.execution.collectives import join_ranks, smallest
from ullage.memory.profiler import warm_up
from ullage_kernels.cpu.kernels import CpuKernels


def test_a_sharded_step_allocates_nothing(tiny_llama, tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.execution.test_sharded_steps", tiny_llama[0], tmp_path / "store"]
    ranks = [
        subprocess.Popen([*command, str(rank)], cwd=pytestconfig.rootpath, stdout=subprocess.PIPE)
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=300)[0].splitlines()[-1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [json.loads(output) for output in outputs] == [{"found": [], "token_counts": [3, 3]}] * 2


def run_rank(folder, store, rank):
    join_ranks(store, rank, 2, torch.device("cpu"))
    rigs.Blueprint = partial(rigs.Blueprint, rank=rank)
    rig = rigs.Rig(folder, CpuKernels, tensor_parallel_size=2, dtype="float32")
    warm_up(rig.runner, rig.limits)
    replies = [rig.submit(range(length), max_tokens=3, prompt_logprobs=2) for length in (200, 100)]
    found = allocations_during(rig.run)
    print(json.dumps({"found": found, "token_counts": [len(reply.tokens) for reply in replies]}))
    smallest(0)


if __name__ == "__main__":
    run_rank(sys.argv[1], sys.argv[2], int(sys.argv[3]))
