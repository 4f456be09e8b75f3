"""Every family against transformers' logits."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests.support.bare_decoder import load_decoder, oracle_logits, random_ids, run_decoder
from tests.support.families import CASES, GEMMA3, MAX_POSITIONS, edit_json
from tests.support.tiny import TINY_SHAPE, TINY_VOCAB_SIZE, byte_tokenizer
from ullage_kernels.cpu.kernels import CpuKernels
from ullage_kernels.reference.kernels import ReferenceKernels

ALL_POSITIONS = {"max_model_len": MAX_POSITIONS}
UNEVEN_CHUNKS = (256, 1, 1, 37, 200)


def assert_matches(folder, model, token_count=300, settings=None, **options):
    ids = random_ids(token_count, TINY_VOCAB_SIZE)
    logits = run_decoder(load_decoder(folder, settings, **options), ids, UNEVEN_CHUNKS)
    torch.testing.assert_close(logits, oracle_logits(model, ids), rtol=0, atol=2e-3)


@pytest.mark.parametrize("kernels_type", [pytest.param(ReferenceKernels, marks=pytest.mark.slow), CpuKernels])
@pytest.mark.parametrize("name", CASES)
def test_logits_match_at_every_position(saved_case, name, kernels_type):
    assert_matches(*saved_case(name), MAX_POSITIONS, ALL_POSITIONS, kernels_type=kernels_type)


def test_longrope_uses_its_short_factors_unless_a_long_context_is_asked_for(saved_case):
    folder, model = saved_case("phi3-longrope")
    assert load_decoder(folder).spec.max_positions == 128
    assert_matches(folder, model, 128)


@pytest.mark.parametrize(
    ("name", "type_name"),
    [
        ("llama", "llama3"),
        ("llama-linear", "linear"),
        ("qwen2", "yarn"),
        ("qwen2-windows", None),
        ("phi3-longrope", "longrope"),
        ("phi3-longrope", "su"),
        ("phi3-longrope", "yarn"),
    ],
)
def test_the_layout_before_transformers_5_means_the_same(copied_case, name, type_name):
    folder, model = copied_case(name)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    old = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    del rope["rope_type"]
    scaling = rope | {"type": type_name} if type_name else None
    dropped = ("rope_parameters", "layer_types", "dtype", "head_dim")
    edit_json(folder / "config.json", dropped, rope_scaling=scaling, torch_dtype="float32", **old)
    assert_matches(folder, model, settings=ALL_POSITIONS)


def test_gemma_3s_first_layout_matches(copied_case):
    folder, _ = copied_case("gemma3")
    edit_json(
        folder / "config.json",
        ("rope_parameters", "layer_types", "_sliding_window_pattern"),
        rope_theta=50_000,
        rope_local_base_freq=300,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        sliding_window_pattern=2,
    )
    assert_matches(folder, AutoModelForCausalLM.from_pretrained(folder))


def test_mistral_with_layer_types_alternates_its_windows(copied_case):
    folder, _ = copied_case("mistral")
    edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    assert_matches(folder, AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("as_in_memory", [False, True])
def test_the_text_model_of_a_gemma_3_with_vision_loads_alone(tmp_path, as_in_memory):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=TINY_SHAPE | GEMMA3, vision_config=vision)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path, save_original_format=not as_in_memory)
    byte_tokenizer().save_pretrained(tmp_path)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("name", "root", "buffer"),
    [
        ("gpt2", "transformer.", "h.0.attn.bias"),
        ("opt", "model.", "decoder.version"),
        ("qwen2", "model.", "layers.0.self_attn.rotary_emb.inv_freq"),
    ],
)
def test_a_checkpoint_of_the_bare_model_with_old_buffers_loads(copied_case, name, root, buffer):
    folder, model = copied_case(name)
    tensors = {
        key.removeprefix(root): value for key, value in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | {buffer: torch.ones(4, dtype=torch.bool)}, folder / "model.safetensors")
    assert_matches(folder, model)


@pytest.mark.parametrize(
    ("name", "weight_dtype"),
    [
        ("openai-community/gpt2", torch.float32),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", torch.bfloat16),
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", torch.bfloat16, marks=pytest.mark.large),
    ],
)
def test_real_weights_match(name, weight_dtype):
    text = "Ullage is the space left empty in a tank, so that its contents can expand when the day is warm. "
    ids = AutoTokenizer.from_pretrained(name).encode(text * 2)
    expected = oracle_logits(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids)
    decoder = load_decoder(name, kernels_type=CpuKernels, weight_dtype=weight_dtype, sampler_rows=32)
    logits = run_decoder(decoder, ids, (32, 1))
    torch.testing.assert_close(logits.log_softmax(1), expected.log_softmax(1), rtol=0, atol=2e-3)
