"""GGUF files against the `gguf` library's values, and against transformers run on the same file."""

import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from tests.models.test_sharding import ThreadRank
from tests.support.bare_decoder import load_decoder, oracle_logits, random_ids, run_decoder
from tests.support.gguf_files import quantized, read_by_transformers, tiny_model, write_gguf
from tests.support.tiny import TINY_VOCAB_SIZE
from ullage.config.quantization import GGML_CODES, Scheme
from ullage.messages.errors import LoadError
from ullage.models.checkpoints.mapped_file import MappedFile
from ullage.models.checkpoints.quantized.packing import StoredMatrix
from ullage.models.checkpoints.quantized.registry import packing_of
from ullage_kernels.cpu.kernels import CpuKernels

IDS = random_ids(40, TINY_VOCAB_SIZE)
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
K_MIX = {"attn_v|ffn_down|^output": "Q6_K", "attn_output": "Q5_K", "": "Q4_K"}
PLAIN_MIX = {"attn_k": "Q5_1", "attn_v|embd": "Q8_0", "ffn_down": "Q4_1", "attn_q": "Q5_0", "": "Q4_0"}
CASES = {
    "llama-k": ("llama", WIDE, K_MIX),
    "llama-tied": ("llama", {"tie_word_embeddings": True}, PLAIN_MIX),
    "llama-biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
        {"attn_q": "F16", "ffn_up": "BF16", "ffn_down": "F32", "": "Q8_0"},
    ),
    "qwen2": ("qwen2", {}, PLAIN_MIX),
    "qwen3": ("qwen3", {"head_dim": 32}, {"": "Q4_0"}),
    "qwen2_moe": (
        "qwen2_moe",
        EXPERTS | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128},
        PLAIN_MIX,
    ),
    "qwen3_moe": (
        "qwen3_moe",
        WIDE | EXPERTS | {"moe_intermediate_size": 256, "norm_topk_prob": True},
        K_MIX,
    ),
}
QUICK_CASES = ("llama-k", "llama-tied", "qwen3_moe")
MARKED_CASES = [name if name in QUICK_CASES else pytest.param(name, marks=pytest.mark.slow) for name in CASES]


@pytest.fixture(scope="module")
def written_cases(tmp_path_factory):
    @cache
    def write(name):
        model_type, config, types = CASES[name]
        model = tiny_model(model_type, **config)
        path = write_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf", model, types)
        config = None if name in ("llama-k", "llama-tied", "qwen2") else deepcopy(model.config)
        return path, oracle_logits(read_by_transformers(path, config), IDS)

    return write


@pytest.fixture
def case(request, written_cases):
    """A file, and the logits that transformers computes from it."""
    return written_cases(request.param)


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, rtol=0, atol=3e-4)


@pytest.mark.parametrize("kind", GGML_CODES)
def test_a_block_keeps_its_values_and_its_size(kind):
    blocks = quantized(np.random.default_rng(0).normal(size=(2, 5, 512)).astype(np.float32), kind)
    matrix = StoredMatrix(name="experts", shape=(5, 512), expert=(1, 2))
    packing = packing_of(Scheme(packing=kind, codes=GGML_CODES[kind]))
    rows = packing.read(matrix, {"blocks": torch.from_numpy(blocks)}, slice(1, 4))

    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])[1, 1:4]
    assert torch.equal(rows.dequantized(), torch.from_numpy(expected))
    held_bytes = rows.codes.numel() * rows.format.bits / 8 + sum(each.nbytes for each in rows.factors)
    # The 6-bit scales and minimums of these two are held in a byte each: 4 more bytes in each of 6 blocks.
    assert held_bytes == blocks[1, 1:4].size + (24 if kind in ("Q4_K", "Q5_K") else 0)


@pytest.mark.parametrize("case", MARKED_CASES, indirect=True)
def test_logits_are_those_of_transformers(case):
    path, expected = case
    assert_close(run_decoder(load_decoder(path), IDS, (30, 1)), expected)


@pytest.mark.parametrize("case", MARKED_CASES, indirect=True)
def test_two_ranks_give_the_same_logits(case):
    path, expected = case
    board, barrier = [None] * 2, threading.Barrier(2, timeout=60)
    decoders = [load_decoder(path, group=ThreadRank(rank, board, barrier)) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for logits in pool.map(lambda decoder: run_decoder(decoder, IDS), decoders):
            assert_close(logits, expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama-tied", "qwen3_moe"], indirect=True)
def test_the_cpu_kernels_give_the_same_logits(case):
    path, expected = case
    assert_close(run_decoder(load_decoder(path, kernels_type=CpuKernels), IDS, (30, 1)), expected)


@pytest.mark.parametrize("case", ["llama-k", "qwen3_moe"], indirect=True)
def test_every_matrix_is_held_quantised(case):
    float_sizes = {}

    def reserve(line, shape, dtype):
        if dtype == torch.float32 and line in ("attention", "mlp", "experts", "embedding", "head"):
            float_sizes[line] = max(float_sizes.get(line, 0), np.prod(shape))
        return torch.zeros(shape, dtype=dtype)

    load_decoder(case[0], reserve=reserve, max_tokens=1, sampler_rows=1)
    assert max(float_sizes.values(), default=0) < 256 * 128, float_sizes


@pytest.mark.parametrize("fused", [False, True])
def test_mixtral_is_a_llama_with_experts(tmp_path, fused):
    """transformers cannot read its GGUF, so the file is in floats and the original is the oracle."""
    model, tensors = tiny_model("mixtral", num_local_experts=4, num_hidden_layers=1), {}
    if fused:
        tensors = dict.fromkeys(["blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight"])
        tensors["blk.0.ffn_gate_up_exps.weight"] = model.model.layers[0].mlp.experts.gate_up_proj.data.numpy()
    path = write_gguf(tmp_path / "tiny.gguf", model, tensors=tensors)
    assert_close(run_decoder(load_decoder(path), IDS), oracle_logits(model, IDS))


@pytest.mark.parametrize("kind", ["llama3", "yarn", "linear"])
def test_rope_scaling_is_that_of_the_original(tmp_path, kind):
    """transformers drops it when it reads the file."""
    scaling = {
        "llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128},
        "yarn": {"beta_fast": 8.0, "original_max_position_embeddings": 128},
        "linear": {},
    }[kind]
    model = tiny_model(rope_parameters={"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **scaling})
    if kind == "llama3":
        divisors = 500.0 ** -(torch.arange(8) / 8) / model.model.rotary_emb.inv_freq
        stored = {"tensors": {"rope_freqs.weight": divisors.numpy()}}
    else:
        keys = {"type": kind, "factor": 4.0, "yarn_beta_fast": scaling.get("beta_fast")}
        keys["original_context_length"] = scaling.get("original_max_position_embeddings")
        stored = {"keys": {f"llama.rope.scaling.{key}": value for key, value in keys.items()}}
    path = write_gguf(tmp_path / "tiny.gguf", model, **stored)
    assert_close(run_decoder(load_decoder(path), IDS), oracle_logits(model, IDS))


@pytest.mark.parametrize("named", ["", "tiny-00002-of-00004.gguf"])
def test_a_split_file_is_read_whole(tmp_path, named):
    model = tiny_model()
    write_gguf(tmp_path / "tiny.gguf", model, split_max_tensors=8, small_first_shard=True)
    assert_close(run_decoder(load_decoder(tmp_path / named), IDS), oracle_logits(model, IDS))


def test_a_file_in_floats_can_be_quantised_as_it_loads(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path / "original")
    (tmp_path / "original/tokenizer.json").touch()
    loaded = (
        load_decoder(path, {"quantization": "int8"}, quantization="int8")
        for path in (write_gguf(tmp_path / "tiny.gguf", model), tmp_path / "original")
    )
    from_gguf, from_original = (run_decoder(decoder, IDS) for decoder in loaded)
    assert torch.equal(from_gguf, from_original)
    assert not torch.allclose(from_gguf, oracle_logits(model, IDS), atol=1e-3)


@pytest.mark.parametrize("place", [0, 2], ids=["scale", "minimum"])
def test_a_factor_that_is_not_finite_is_refused(tmp_path, place):
    path = write_gguf(tmp_path / "tiny.gguf", tiny_model(), {"": "Q4_1"})
    tensor = next(each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "blk.1.attn_q.weight")
    tensor.data[5, place : place + 2] = np.float16([np.inf]).view(np.uint8)
    with pytest.raises(LoadError, match=r"layers\.1\.self_attn\.q_proj.* a scale is infinite"):
        load_decoder(path)


def test_a_tensor_that_is_missing_or_of_another_shape_is_named(tmp_path):
    for values, message in (
        (None, r"tiny\.gguf .* lacks the tensor blk\.1\.attn_v"),
        (np.ones((32, 32), np.float32), r"layers\.1\.self_attn\.v_proj.*tiny\.gguf has shape"),
    ):
        path = write_gguf(
            tmp_path / "tiny.gguf", tiny_model(), {"": "Q8_0"}, tensors={"blk.1.attn_v.weight": values}
        )
        with pytest.raises(LoadError, match=message):
            load_decoder(path)


def test_copied_pages_do_not_stay_in_the_process(tmp_path):
    large = np.ones((4096, 1024), np.float32)
    path = write_gguf(tmp_path / "large.gguf", tiny_model(), tensors={"output.weight": large})
    file = MappedFile(path)
    assert file.copy(file.view("lm_head.weight")).sum() == large.size

    mappings = Path("/proc/self/smaps").read_text().split(str(path))[1:]
    assert len(mappings) == 1
    assert int(mappings[0].split("Rss:")[1].split()[0]) < 2048
