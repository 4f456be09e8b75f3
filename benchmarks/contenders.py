"""The servers that are compared, and the settings worth trying for each."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.servers import API_PORT, MODEL_ID, SPARE_PORT, Launch
from benchmarks.widths import Width
from benchmarks.workloads import BenchmarkError, Workload

OURS = "ullage"
NAMES = {OURS: "Ullage", "ik": "ik_llama.cpp", "llama": "llama.cpp", "vllm": "vLLM"}

LLAMA_SETTINGS = ("-fa on -ub 512", "-fa off -ub 512", "-fa on -ub 128", "-fa off -ub 128")
# A mapped file's pages could be reclaimed between turns. -rtr repacks the weights, and so maps none either.
_FIXED_FLAGS = {"llama": "--cache-ram 0 --no-mmap --offline", "ik": "--cache-ram 0 -rtr"}


@dataclass(frozen=True, kw_only=True)
class Peers:
    """Where the peers are installed. One that is not takes no part."""

    gguf_folder: Path
    ik_server: Path | None
    ik_settings: Sequence[str]  # to try
    llama_server: Path | None
    llama_settings: Sequence[str]
    llama_preload: str
    vllm_python: Path | None
    vllm_preload: str
    vllm_dtype: str


@dataclass(frozen=True)
class Setup:
    model: str
    width: Width
    thread_count: int
    peers: Peers


def launches(workload: Workload, setup: Setup) -> list[list[Launch]]:
    """For each server that takes part in `workload`, the ways to run it. Ullage is the first."""
    command = ullage_command(sys.executable, setup.model, setup.thread_count) + setup.width.ullage_flags
    fields, peers = [[Launch(OURS, "defaults", command)]], setup.peers
    for contender, program, settings in (
        ("ik", peers.ik_server, peers.ik_settings),
        ("llama", peers.llama_server, peers.llama_settings),
    ):
        if program:
            fields.append([_llama(contender, program, each, workload, setup) for each in settings])
    if peers.vllm_python and not setup.width.quantization and workload.name in ("A", "B", "C"):
        fields.append([_vllm(peers.vllm_python, setup)])
    return fields


def ullage_command(python: str, model: str, thread_count: int) -> tuple[str, ...]:
    return (
        *(python, "-m", "ullage.cli", "serve", model, "--device", "cpu", "--cpu-threads", str(thread_count)),
        *("--openai-port", API_PORT),
        *("--http-port", SPARE_PORT, "--grpc-port", SPARE_PORT, "--metrics-port", SPARE_PORT),
    )


def _llama(contender: str, program: Path, settings: str, workload: Workload, setup: Setup) -> Launch:
    if not program.is_file():
        raise BenchmarkError(f"{program} is missing. benchmarks/README.md says how to get it.")
    file = setup.width.gguf_file(setup.peers.gguf_folder, setup.model)
    # Exactly as many slots as the workload has streams, each with just enough cache.
    slots, shape = workload.shape.concurrency, workload.shape
    context = slots * (shape.most_input_tokens + shape.output_tokens + 64)
    command = [str(program), "-m", str(file), "--alias", MODEL_ID, "--host", "127.0.0.1", "--port", API_PORT]
    command += ["-t", str(setup.thread_count), "-np", str(slots), "-c", str(context)]
    command += f"{_FIXED_FLAGS[contender]} {settings}".split()
    preload = setup.peers.llama_preload if contender == "llama" else ""
    return Launch(contender, settings, tuple(command), (("LD_PRELOAD", preload),))


def _vllm(python: Path, setup: Setup) -> Launch:
    dtype = setup.peers.vllm_dtype
    command = [str(python), "-m", "vllm.entrypoints.openai.api_server", "--model", setup.model]
    command += ["--served-model-name", MODEL_ID, "--dtype", dtype, "--max-model-len", "4096"]
    command += ["--kv-cache-memory-bytes", str(1 << 30), "--host", "127.0.0.1", "--port", API_PORT]
    cores = sorted(os.sched_getaffinity(0))[: setup.thread_count]
    environment = {
        "LD_PRELOAD": setup.peers.vllm_preload,
        "PATH": f"{python.parent}:{os.environ['PATH']}",  # its compiler step looks for ninja
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOOPBACK_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return Launch("vllm", dtype, tuple(command), tuple(environment.items()))
