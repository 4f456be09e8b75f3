"""How far quantised weights move a model's predictions from float32. See benchmarks/README.md.

python -m benchmarks.quantization --help
"""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from ullage.config.settings import Settings
from ullage.messages.state import KvState
from ullage.models.checkpoints.opening import open_checkpoint
from ullage.models.decoder import Decoder
from ullage.models.layers.context import BuildContext
from ullage.models.rank_group import SingleRank
from ullage.models.weights import load_weights
from ullage_kernels.cpu.kernels import CpuKernels
from ullage_kernels.interface import Bounds
from ullage_kernels.operands import Batch, PagedCache
from ullage_kernels.quantizing import INT8

_TEXT = Path(__file__).parents[1] / "LICENSE"
_BLOCK_SIZE = 16
_ROWS_AT_ONCE = 64


def ullage_logits(model: str, ids: list[int], *, int8: bool) -> Tensor:
    """The server returns only the top few logprobs, so its decoder and kernels are driven directly."""
    checkpoint = open_checkpoint(Settings(model=model))
    spec, count = checkpoint.decoder, len(ids)
    bounds = Bounds(
        max_tokens=count,
        max_sequences=1,
        max_context=count,
        block_size=_BLOCK_SIZE,
        sampler_rows=count,
        vocab_size=spec.vocab_size,
        max_top_count=1,
        weight_dtype=getattr(torch, checkpoint.stored_dtype),
        kv_dtype=torch.float16,
        thread_count=len(os.sched_getaffinity(0)),
    )

    def reserve(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    context = BuildContext(
        spec=spec,
        kernels=CpuKernels(bounds, reserve),
        ranks=SingleRank(),
        matrix_format=INT8 if int8 else bounds.weight_dtype,
        weights=reserve,
        scratch=reserve,
    )
    decoder = Decoder(context)
    load_weights(decoder, checkpoint)
    blocks = torch.arange(-(-count // _BLOCK_SIZE), dtype=torch.int32)
    shapes = [
        (2, len(blocks), _BLOCK_SIZE * state.width) for state in decoder.states if isinstance(state, KvState)
    ]
    caches = [PagedCache(reserve("cache", shape, bounds.kv_dtype), blocks[None]) for shape in shapes]
    tokens, positions = torch.tensor(ids, dtype=torch.int32), torch.arange(count, dtype=torch.int32)
    batch = Batch(torch.zeros_like(tokens), positions, positions, tokens.new_tensor([0, count]), count)
    hidden = decoder.forward(decoder.embed(tokens, batch), batch, caches, positions)
    return decoder.logits(hidden)[:, : spec.vocab_size]


def llama_logits(python: Path, gguf_file: Path, ids: list[int]) -> Tensor:
    with tempfile.TemporaryDirectory() as folder:
        ids_file, logits_file = Path(folder, "ids.npy"), Path(folder, "logits.npy")
        np.save(ids_file, ids)
        script = Path(__file__).with_name("llama_logits.py")
        subprocess.run([python, "-P", script, gguf_file, ids_file, logits_file], check=True)
        return torch.from_numpy(np.load(logits_file))


def divergences(reference: Tensor, logits: Tensor) -> Tensor:
    """KL(reference ‖ logits) at each position, in nats."""
    parts = []
    for expected, found in zip(reference.split(_ROWS_AT_ONCE), logits.split(_ROWS_AT_ONCE), strict=True):
        log_p, log_q = expected.double().log_softmax(-1), found.double().log_softmax(-1)
        parts.append((log_p.exp() * (log_p - log_q)).sum(-1))
    return torch.cat(parts)


def _candidates(flags: argparse.Namespace, ids: list[int]) -> Iterator[tuple[str, Tensor]]:
    yield "Ullage 16-bit", ullage_logits(flags.model, ids, int8=False)
    yield "Ullage int8", ullage_logits(flags.model, ids, int8=True)
    for weights in ("f16", "q8_0") if flags.llama_python else ():
        gguf_file = flags.gguf_folder / f"{Path(flags.model).name}-{weights}.gguf"
        yield f"llama.cpp {weights.upper()}", llama_logits(flags.llama_python, gguf_file, ids)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantization", description="KL from float32.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024, help="how much of the text; default: 1024")
    parser.add_argument("--llama-python", type=Path, help="an interpreter that has llama-cpp-python")
    parser.add_argument(
        "--gguf-folder", type=Path, default=Path(), help="holds NAME-f16.gguf and NAME-q8_0.gguf"
    )
    flags = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(flags.model).encode(_TEXT.read_text())[: flags.tokens]
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
        reference = oracle(torch.tensor([ids])).logits[0]
    print(f"{flags.model}, {len(ids):,} tokens of {_TEXT.name}; KL divergence from float32, in nats\n")
    print("| | Mean | 99th percentile | Same likeliest token |\n| --- | --- | --- | --- |")
    for name, logits in _candidates(flags, ids):
        found = divergences(reference, logits)
        agreement = (logits.argmax(-1) == reference.argmax(-1)).double().mean()
        print(f"| {name} | {found.mean():.2e} | {found.quantile(0.99):.2e} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
