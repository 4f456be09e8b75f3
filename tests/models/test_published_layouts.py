"""Checkpoints as their publishers lay them out, where that is not how transformers saves them today."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.bare_decoder import load_decoder, oracle_logits, random_ids, run_decoder
from tests.support.families import (
    CASES,
    DELTA_NET,
    GEMMA4,
    GEMMA4_SMALL,
    QWEN2_MOE,
    QWEN_EXPERTS,
    YARN,
    edit_json,
)
from tests.support.tiny import TINY_SHAPE, TINY_VOCAB_SIZE, byte_tokenizer, unsettle
from ullage.config.settings import MediaLimits

IDS = random_ids(90, TINY_VOCAB_SIZE)
TEXT_ONLY = {"limit_mm_per_prompt": MediaLimits(image=0)}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "embed_dim": 32,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "deepstack_visual_indexes": [],
}
PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 16,
}
QWEN2_TEXT = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
QWEN3_TEXT = QWEN2_TEXT | {"head_dim": 16}
COMPOSITES = {
    "qwen2_vl": ("qwen2_vl", QWEN2_TEXT, QWEN_VISION),
    "qwen2_5_vl": ("qwen2_5_vl", QWEN2_TEXT, QWEN_VISION),
    "qwen3_vl": ("qwen3_vl", QWEN3_TEXT, QWEN_VISION),
    "qwen3_vl_moe": ("qwen3_vl_moe", QWEN3_TEXT | QWEN_EXPERTS | {"tie_word_embeddings": False}, QWEN_VISION),
    "qwen3_5": ("qwen3_5", DELTA_NET, QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA_NET | QWEN2_MOE, QWEN_VISION),
    "gemma4": ("gemma4", GEMMA4_SMALL, None),
    "gemma4_unified": (
        "gemma4_unified",
        GEMMA4 | {"attention_k_eq_v": True},
        {"mm_embed_dim": 16, "output_proj_dims": 16},
    ),
    "mistral3": ("mistral3", {"model_type": "mistral", "head_dim": 16}, PIXTRAL),
    "ministral3": ("mistral3", {"model_type": "ministral3"} | CASES["ministral3"][1], PIXTRAL),
}


def assert_matches(folder, model, **settings):
    logits = run_decoder(load_decoder(folder, TEXT_ONLY | settings), IDS, (50, 1))
    torch.testing.assert_close(logits, oracle_logits(model, IDS), rtol=0, atol=2e-3)


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = edit({name: tensor.clone() for name, tensor in load_file(path).items()})
    path.unlink()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def save_composite(folder, name, **options):
    model_type, text, vision = json.loads(json.dumps(COMPOSITES[name]))
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=TINY_SHAPE | text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).eval()
    unsettle(model)
    model.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("as_in_memory", [False, True])
@pytest.mark.parametrize("name", COMPOSITES)
def test_a_decoder_loads_from_its_whole_model_and_under_its_own_type(tmp_path, name, as_in_memory):
    model = save_composite(tmp_path, name, save_original_format=not as_in_memory)
    assert_matches(tmp_path, model)

    if (text := read_config(tmp_path)["text_config"])["model_type"].endswith("_text"):
        (tmp_path / "config.json").write_text(json.dumps(text))
        assert_matches(tmp_path, model)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_qwen2_vls_flat_config_means_the_same(tmp_path, name):
    model = save_composite(tmp_path, name)
    flat = read_config(tmp_path)["text_config"] | {"model_type": name}
    rope = flat.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    edit_json(
        tmp_path / "config.json", ["text_config"], **flat, rope_theta=rope["rope_theta"], rope_scaling=scaling
    )
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("transposed", [False, True])
def test_qwen3_vls_experts_load_either_way_round(tmp_path, transposed):
    model = save_composite(tmp_path, "qwen3_vl_moe", save_original_format=False)
    edit_tensors(
        tmp_path,
        lambda tensors: {
            name: t.mT if transposed and ".experts." in name else t for name, t in tensors.items()
        },
    )
    assert_matches(tmp_path, model)


def test_mistral_3_keeps_a_head_of_its_own_whatever_the_outer_config_says(tmp_path):
    model = save_composite(tmp_path, "mistral3")
    model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
    edit_tensors(
        tmp_path, lambda tensors: tensors | {"language_model.lm_head.weight": model.lm_head.weight.data}
    )
    assert read_config(tmp_path)["tie_word_embeddings"]
    assert_matches(tmp_path, model)


def test_ministral_3s_pretrained_length_may_stand_outside_its_rope(copied_case):
    folder, _ = copied_case("ministral3")
    edit_json(folder / "config.json", original_max_position_embeddings=20)
    assert_matches(folder, AutoModelForCausalLM.from_pretrained(folder))


def test_gemma_4_has_global_keys_and_keeps_matrices_that_it_never_uses(copied_case):
    folder, model = copied_case("gemma4")
    edit_json(folder / "config.json", ["per_layer_config"], global_head_dim=32, num_global_key_value_heads=1)
    unused = {
        f"model.layers.3.self_attn.{name}.weight": torch.ones(2) for name in ("k_proj", "v_proj", "k_norm")
    }
    edit_tensors(folder, lambda tensors: tensors | unused)
    assert_matches(folder, model)

    folder, model = copied_case("gemma4_moe")
    edit_json(folder / "config.json", ["per_layer_config"], global_head_dim=32, num_global_key_value_heads=1)
    assert_matches(folder, model)


@pytest.mark.parametrize(
    "keys",
    [
        {"hybrid_override_pattern": "M-*E", "time_step_limit": [0.0, math.inf]},
        {"layers_block_type": ["mamba", "mlp", "attention", "moe"], "time_step_limit": [0.0, 1e308]},
    ],
)
def test_nemotrons_two_ways_to_list_layers(copied_case, keys):
    folder, model = copied_case("nemotron_h")
    edit_json(folder / "config.json", ["layers_block_type", "head_dim"], attention_head_dim=16, **keys)
    edit_tensors(folder, lambda tensors: tensors | {"mtp.layers.0.norm.weight": torch.ones(2)})
    assert "backbone.embeddings.weight" in load_file(folder / "model.safetensors")
    assert_matches(folder, model)


def test_kimi_k2_is_deepseek_v3_alone_or_inside_k2_5(copied_case):
    folder, model = copied_case("deepseek_v3")
    edit_json(folder / "config.json", model_type="kimi_k2", auto_map={"AutoConfig": "a.B"})
    edit_tensors(folder, lambda tensors: tensors | {"model.layers.2.eh_proj.weight": torch.ones(2)})
    assert_matches(folder, model)

    whole = {"model_type": "kimi_k25", "text_config": read_config(folder)}
    (folder / "config.json").write_text(json.dumps(whole))
    others = {"vision_tower.norm.weight": torch.ones(2), "mm_projector.norm.weight": torch.ones(2)}
    edit_tensors(
        folder, lambda tensors: {f"language_model.{name}": t for name, t in tensors.items()} | others
    )
    assert_matches(folder, model)


def test_attn_factor_is_ignored_as_in_transformers_and_the_log_says_how_to_apply_it(copied_case, caplog):
    folder, _ = copied_case("qwen3")
    edit_json(
        folder / "config.json", ["rope_parameters"], rope_scaling=YARN | {"attn_factor": 0.8782488562869419}
    )
    with caplog.at_level("INFO", "ullage"):
        assert_matches(folder, AutoModelForCausalLM.from_pretrained(folder))
    assert '"attention_factor": 1 beside it' in caplog.text


def test_qwen_stretches_its_rope_and_scales_its_queries_only_if_a_long_context_is_asked_for(copied_case):
    folder, twin = copied_case("qwen")
    edit_json(folder / "config.json", seq_length=24)
    assert load_decoder(folder).spec.max_positions == 24

    # For 49 to 96 tokens Qwen's own code takes alpha = 7, and a head is 16 wide.
    rope = {"rope_type": "default", "rope_theta": 5000.0 * 7 ** (16 / 14)}
    stretched = type(twin)(type(twin.config)(**twin.config.to_dict() | {"rope_parameters": rope})).eval()
    stretched.load_state_dict(twin.state_dict())
    scales = torch.tensor([math.log(count, 24) if count > 24 else 1 for count in range(1, len(IDS) + 1)])
    for layer in stretched.model.layers:
        layer.self_attn.q_proj.register_forward_hook(lambda _, __, queries: queries * scales[:, None])
    assert_matches(folder, stretched, max_model_len=96)
