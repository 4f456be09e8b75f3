"""Image models through the real scheduler and runner, against transformers on random weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.images.conftest import CASES
from tests.support.rig import Rig
from tests.support.tiny_vision import QWEN_FAMILIES, noise, save_original_internvl, score_on_gpu_kernels
from tests.support.triton_interpreter import interpreter_process
from ullage.config.settings import MediaLimits
from ullage.messages.errors import LoadError
from ullage_kernels.cpu.kernels import CpuKernels
from ullage_kernels.reference.kernels import ReferenceKernels

PICTURES = [noise(1), noise(2, width=20, height=70)]
TEXT = "Compare <image> with <image>, please."
QUICK_CASES = ("idefics3", "internvl", "internvl_chat", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")

pytestmark = pytest.mark.usefixtures("small_parts")


def assert_matches(model, kernel_type=CpuKernels, *, folder=None, text=TEXT, pictures=PICTURES):
    """A prompt in chunks that cut its images, and then some decode steps."""
    rig = Rig(folder or model.folder, kernel_type, dtype="float32", max_num_batched_tokens=23)
    prompt, tiles = model.request(rig, text, pictures)
    no_images = {model.model.config.image_token_id: -100.0}  # transformers would take one for an image's

    (reply,) = rig.generate(
        [prompt], tiles=tiles, prompt_logprobs=0, logprobs=0, max_tokens=4, logit_bias=no_images
    )

    got = [score.logprob for score in reply.prompt_scores + reply.scores]
    assert got == pytest.approx(model.logprobs(prompt + reply.tokens, pictures), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "kernel_type"),
    [
        pytest.param(name, kind, marks=() if name in QUICK_CASES and kind is CpuKernels else pytest.mark.slow)
        for name in CASES
        for kind in (CpuKernels, ReferenceKernels)
    ],
)
def test_logprobs_match_transformers(tiny, name, kernel_type):
    assert_matches(tiny(name), kernel_type)


@pytest.mark.slow
def test_logprobs_match_transformers_through_the_gpu_kernels(tiny):
    pictures = [noise(3, width=32, height=30)]
    with interpreter_process() as interpret:
        for name in ("smolvlm with heads that need padding", "internvl_chat", *QWEN_FAMILIES):
            model = tiny(name)
            prompt, tiles = model.request(Rig(model.folder), "A <image>?", pictures)

            tokens, got = interpret(score_on_gpu_kernels, model.folder, prompt, tiles)

            assert got == pytest.approx(model.logprobs(prompt + tokens, pictures), abs=1e-3), name


@pytest.mark.parametrize("name", ["qwen2_5_vl", pytest.param("qwen3_vl", marks=pytest.mark.slow)])
def test_pictures_of_any_shape_match_transformers(tiny, name):
    """One that is scaled up, the thinnest both ways, and one that is scaled down, which ends the prompt."""
    pictures = [noise(0, 1, 1), noise(1, 800, 4), noise(2, 4, 300), noise(3, 190, 150)]
    assert_matches(tiny(name), text="<image>a<image>b<image>c<image>", pictures=pictures)


def test_qwen2_5_vl_loads_with_a_flat_config_and_either_layout_of_tensors(tiny, tmp_path):
    model = tiny("qwen2_5_vl")
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    text |= {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    config["vision_config"] |= {"in_chans": 3, "spatial_patch_size": 4}
    del config["vision_config"]["rope_parameters"], config["vision_config"]["in_channels"]
    (tmp_path / "config.json").write_text(json.dumps(text | config))
    assert any(name.startswith("visual.") for name in load_file(model.folder / "model.safetensors"))
    save_file(model.model.state_dict(), tmp_path / "model.safetensors")  # under `model.visual.`

    assert_matches(model, folder=tmp_path)


@pytest.mark.slow
def test_internvl_chats_first_pixel_shuffle_gives_tokens_column_by_column(tmp_path):
    model = save_original_internvl(tmp_path, keys={"ps_version": "v1"})
    model.model.model.multi_modal_projector.register_forward_hook(
        lambda _, __, tokens: tokens.unflatten(1, (4, 4)).transpose(1, 2).flatten(1, 2)
    )
    assert_matches(model)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"use_thumbnail": False}, {"dynamic_image_size": False}], ids=str)
def test_internvl_chat_leaves_out_the_tiles_that_its_config_turns_off(tmp_path, keys):
    model = save_original_internvl(tmp_path, keys=keys)
    kept, inputs = slice(-1) if "use_thumbnail" in keys else slice(-1, None), model.inputs

    def kept_inputs(ids, pictures):
        tiles = [inputs(ids, [picture])["pixel_values"][kept] for picture in pictures]
        return inputs(ids, pictures) | {"pixel_values": torch.cat(tiles)}

    model.inputs = kept_inputs
    assert_matches(model)


def test_a_checkpoint_without_its_encoder_is_told_how_to_serve_text(tiny, tmp_path):
    shutil.copytree(tiny("qwen3_vl").folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(tiny("qwen3_vl").folder / "model.safetensors")
    save_file(
        {name: each for name, each in tensors.items() if "visual" not in name}, tmp_path / "model.safetensors"
    )

    with pytest.raises(LoadError, match=r"no image encoder .* set limit_mm_per_prompt"):
        Rig(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(LoadError, match=r"no preprocessor_config.json .* set limit_mm_per_prompt"):
        Rig(tmp_path)
    rig = Rig(tmp_path, CpuKernels, limit_mm_per_prompt=MediaLimits(image=0))
    assert rig.generate([[5, 6]], max_tokens=2)[0].ending == "length"
