"""What a vision config may say, and the memory that its encoder is planned to take."""

import json

import pytest
import torch
import transformers

from ullage.config.limits import resolve_limits
from ullage.config.settings import ProcessorOptions, Settings
from ullage.execution.startup.builder import RunnerBuilder
from ullage.models.checkpoints.opening import open_checkpoint
from ullage.models.vision.configs import describe_vision
from ullage_kernels.cpu.kernels import CpuKernels

SMALL_TEXT = {"hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2}
# With the defaults of transformers, these are the towers of the published models.
TOWERS = {
    "qwen2_vl": {"hidden_size": 256},
    "qwen2_5_vl": {"hidden_size": 1280, "out_hidden_size": 256},
    "qwen3_vl": {"out_hidden_size": 256},
}


def planned(folder, family, device="cpu", **settings):
    config = {"model_type": family, "text_config": SMALL_TEXT, "vision_config": TOWERS[family]}
    (folder / "config.json").write_text(json.dumps(config))
    settings = Settings(model=str(folder), dtype="float32", **settings)
    checkpoint = open_checkpoint(settings, with_weights=False)
    limits = resolve_limits(settings, checkpoint, device, 1000)
    lines = RunnerBuilder(settings, checkpoint, limits, "cpu", CpuKernels).ledger.lines()
    return limits, {(line.section, line.name): line.planned_bytes for line in lines}


@pytest.mark.parametrize("family", TOWERS)
def test_the_plan_has_as_many_encoder_weights_as_transformers_and_a_little_padding(tmp_path, family):
    _, lines = planned(tmp_path, family)
    with torch.device("meta"):
        tower = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).visual

    assert 1 <= lines["weights", "image encoder"] / (4 * tower.num_parameters()) < 1.05


def test_memory_grows_no_faster_than_the_largest_pictures_patches(tmp_path):
    def total_bytes(token_count):
        asked = ProcessorOptions(max_pixels=token_count * 32 * 32)
        return sum(planned(tmp_path, "qwen3_vl", mm_processor_kwargs=asked)[1].values())

    small, medium, large = map(total_bytes, (4096, 8192, 16_384))

    assert large - medium == pytest.approx(2 * (medium - small), rel=0.01)


@pytest.mark.parametrize(("device", "token_count"), [("cpu", 1024), ("cuda", 4096)])
def test_the_largest_picture_suits_the_device(tmp_path, device, token_count):
    encoder = planned(tmp_path, "qwen2_5_vl", device)[0].encoder

    assert (encoder.tile_tokens, encoder.max_pixels) == (token_count, token_count * 28 * 28)


def test_a_config_may_say_that_it_has_only_a_language_model():
    assert describe_vision({"model_type": "qwen3_5", "language_model_only": True}) is None


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("qwen2_vl", "vision_config.hidden_act", "mish"),
        ("qwen2_vl", "vision_config.in_chans", 1),
        ("qwen2_vl", "vision_config.patch_size", [14, 16]),
        ("qwen2_vl", "vision_config.rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("qwen2_5_vl", "vision_config.hidden_act", "quick_gelu"),
        ("qwen2_5_vl", "vision_config.window_size", 14),
        ("qwen3_vl", "vision_config.head_dim", 64),
        ("qwen3_vl", "vision_config.deepstack_visual_indexes", [8, 27]),
        ("qwen3_vl_moe", "vision_config.num_position_embeddings", 2000),
        ("qwen3_5", "vision_config.deepstack_visual_indexes", [8]),
        ("internvl", "vision_feature_layer", 0),
        ("internvl_chat", "select_layer", -49),
        ("internvl_chat", "ps_version", "v3"),
        ("internvl_chat", "force_image_size", 448),
        ("internvl_chat", "pad2square", True),
        ("internvl_chat", "use_backbone_lora", 16),
        ("internvl_chat", "use_llm_lora", 16),
        ("internvl_chat", "vision_config.use_moe", True),
    ],
)
def test_a_key_that_would_change_the_maths_is_refused_by_name(model_type, key, value):
    outer, _, inner = key.partition(".")
    assert describe_vision({"model_type": model_type})

    with pytest.raises(ValueError, match=key):
        describe_vision({"model_type": model_type, outer: {inner: value} if inner else value})
