"""Quantised checkpoints against transformers on the same weights, which their own libraries unpacked."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from tests.images.test_encoders import assert_matches as assert_matches_with_images
from tests.models.test_sharding import ThreadRank
from tests.support.bare_decoder import load_decoder, oracle_logits, random_ids, run_decoder
from tests.support.families import edit_json
from tests.support.quantized_checkpoints import (
    ROUTERS,
    WEIGHTS,
    compressed_group,
    edit_tensors,
    reorder_compressed,
    save_beside,
    save_floats,
    unpacked_model,
    write_compressed,
    write_fp8,
    write_mxfp4,
)
from tests.support.quantized_exports import export
from tests.support.tiny import TINY_VOCAB_SIZE
from tests.support.tiny_vision import in_small_parts, save_tiny_vision
from ullage.config.settings import Settings
from ullage.messages.errors import LoadError
from ullage.models.checkpoints import loader
from ullage.models.checkpoints.opening import open_checkpoint
from ullage_kernels.cpu.kernels import CpuKernels
from ullage_kernels.formats import QuantizedFormat
from ullage_kernels.operands import Experts, Matrix
from ullage_kernels.reference.kernels import ReferenceKernels

IDS = random_ids(40, TINY_VOCAB_SIZE)
BLOCKS = {"block_structure": [32, 64]}  # which divide neither 96 columns nor every count of rows


def compressed(preset, ignore=("lm_head", *ROUTERS), targets=("Linear",), **weights):
    return lambda source, folder: write_compressed(
        source, folder, compressed_group(preset, targets, **weights), ignore=ignore
    )


def reordered(source, folder):
    compressed("W4A16_ASYM", group_size=32)(source, folder)
    reorder_compressed(folder)


def mixed(source, folder):
    """The first two have tensors of the same shapes for matrices of different widths."""
    groups = (
        compressed_group("W4A16", [r"re:.*(q|gate|up)_proj$"], group_size=32),
        compressed_group("W8A16", [r"re:.*(k|down)_proj$"], strategy="group", group_size=16),
        compressed_group("FP8", [r"re:.*o_proj$"]),
    )
    write_compressed(source, folder, *groups)


def fbgemm(source, folder):
    """fbgemm packs only on a GPU. Its tensors are those of compressed-tensors' FP8 by channel."""
    compressed("FP8_DYNAMIC")(source, folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fbgemm_fp8"})


def one_expert_in_floats(source, folder):
    compressed("W4A16", ("lm_head", *ROUTERS, r"re:.*experts\.2\.down_proj"), group_size=32)(source, folder)


# Name: the float model, its writer, and the codes of the matrices that are then held.
WRITTEN = {
    "w4a16": ("llama-biases", compressed("W4A16", group_size=32), {"uint4"}),
    "w4a16-zeros": ("phi3", compressed("W4A16_ASYM", group_size=32), {"uint4"}),
    "w4a16-order": ("llama", reordered, {"uint4"}),
    "w4a16-order-experts": ("qwen3_moe", reordered, {"uint4"}),
    "w4a16-vocabulary": ("llama", compressed("W4A16", (), ("Linear", "Embedding"), group_size=32), {"uint4"}),
    "w4a16-latent": ("deepseek_v3", compressed("W4A16_ASYM", group_size=32), {"uint4"}),
    "w4a16-one-float-expert": ("qwen3_moe", one_expert_in_floats, {"uint4"}),
    "w8a16": ("llama", compressed("W8A16", strategy="channel", group_size=None, symmetric=False), {"uint8"}),
    "w8a8": ("mixtral", compressed("W8A8"), {"uint8"}),
    "w8a8-zeros": ("llama", compressed("W8A8", symmetric=False), {"uint8"}),
    "fp8-tensor": ("qwen3_next", compressed("FP8"), {"e4m3"}),
    "fp8-channel": ("nemotron_h", compressed("FP8_DYNAMIC"), {"e4m3"}),
    "fp8-short-blocks": ("deepseek_v3", compressed("FP8_BLOCK", **BLOCKS), {"e4m3"}),
    "mxfp8": ("llama", compressed("MXFP8"), {"e4m3"}),
    "nvfp4": ("qwen2_moe", compressed("NVFP4"), {"e2m1"}),
    "mxfp4": ("llama", compressed("MXFP4A16"), {"e2m1"}),
    "mixed": ("llama", mixed, {"uint4", "uint8", "e4m3"}),
    "fbgemm": ("llama", fbgemm, {"e4m3"}),
    "transformers-fp8": ("minimax_m2", write_fp8, {"e4m3"}),
    "transformers-fp8-tensor": ("ministral3", lambda *folders: write_fp8(*folders, None), {"e4m3"}),
    "transformers-fp8-stacked": (
        "gemma4_moe",
        lambda *folders: write_fp8(*folders, (32, 32), "ue8m0"),
        {"e4m3"},
    ),
    "transformers-fp8-transposed": ("gpt_oss", write_fp8, {"e4m3"}),
    "gpt-oss": ("gpt_oss", write_mxfp4, {"e2m1"}),
}
QUICK = ("w4a16-zeros", "w4a16-order", "fp8-short-blocks", "nvfp4", "mixed", "gpt-oss")

GROUPS = {"scheme": "W4A16", "group_size": 32}
OVERRIDES = {"k_proj": {"bits": 8}, "down_proj": {"group_size": 16}, "o_proj": {"bits": 16}}
# Name: the float model, the library, its options, and the codes.
EXPORTED = {
    "awq": ("qwen2", "auto_round", GROUPS | {"format": "auto_awq", "sym": False}, {"uint4"}),
    "awq-symmetric": ("llama", "auto_round", GROUPS | {"format": "auto_awq"}, {"uint4"}),
    "awq-experts": ("qwen3_moe", "auto_round", GROUPS | {"format": "auto_awq", "sym": False}, {"uint4"}),
    "gptq": ("llama", "auto_round", GROUPS | {"format": "auto_gptq"}, {"uint4"}),
    "gptq-zeros": ("phi3", "auto_round", GROUPS | {"format": "auto_gptq", "sym": False}, {"uint4"}),
    "gptq-short-group": (
        "llama",
        "auto_round",
        GROUPS | {"format": "auto_gptq", "group_size": 64},
        {"uint4"},
    ),
    "gptq-8-bit-rows": (
        "llama",
        "auto_round",
        {"scheme": "W8A16", "group_size": -1, "sym": False, "format": "auto_gptq"},
        {"uint8"},
    ),
    "gptq-order": ("llama", "auto_round", GROUPS | {"format": "auto_gptq", "reordered": True}, {"uint4"}),
    "gptq-dynamic": (
        "llama",
        "auto_round",
        GROUPS | {"format": "auto_gptq", "layer_config": OVERRIDES},
        {"uint4", "uint8"},
    ),
    "auto-round": (
        "llama",
        "auto_round",
        GROUPS | {"format": "auto_round", "layer_config": OVERRIDES},
        {"uint4", "uint8"},
    ),
    "auto-round-awq": (
        "llama",
        "auto_round",
        GROUPS | {"format": "auto_round", "sym": False},
        {"uint4"},
    ),
    "auto-round-gptq-v2": (
        "llama",
        "auto_round",
        GROUPS | {"format": "auto_round:gptqmodel", "sym": False},
        {"uint4"},
    ),
    "modelopt-fp8": ("llama", "modelopt", {"preset": "FP8_DEFAULT_CFG"}, {"e4m3"}),
    "modelopt-fp8-channel": ("llama", "modelopt", {"preset": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}, {"e4m3"}),
    "modelopt-nvfp4": ("qwen3_moe", "modelopt", {"preset": "NVFP4_DEFAULT_CFG"}, {"e2m1"}),
    "modelopt-mixed": (
        "llama",
        "modelopt",
        {"preset": "NVFP4_DEFAULT_CFG", "others": {"*self_attn": "FP8_DEFAULT_CFG"}},
        {"e2m1", "e4m3"},
    ),
}
CODES = {name: case[-1] for name, case in (WRITTEN | EXPORTED).items()}
EVERY_CASE = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CODES]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("quantized")


def floats(root, case):
    if not (folder := root / "floats" / case).exists():
        save_floats(folder, case)
    return folder


def export_all(root, library):
    cases = {name: case for name, case in EXPORTED.items() if case[1] == library}
    export(*((library, floats(root, case[0]), root / name, case[2]) for name, case in cases.items()))


# Fixtures, so that an export that fails is not tried again by each test.
@pytest.fixture(scope="module")
def auto_round(root):
    export_all(root, "auto_round")


@pytest.fixture(scope="module")
def modelopt(root):
    export_all(root, "modelopt")


@pytest.fixture(scope="module")
def quantized(root, request):
    """By name, a checkpoint's folder, and transformers' logits for `IDS`."""

    @cache
    def write(name):
        if name in EXPORTED:
            request.getfixturevalue(EXPORTED[name][1])
        else:
            case, writer, _ = WRITTEN[name]
            writer(floats(root, case), root / name)
        return root / name, oracle_logits(unpacked_model(root / name), IDS)

    return write


@pytest.fixture(autouse=True)
def slabs_that_cut_words_and_blocks(monkeypatch):
    monkeypatch.setattr(loader, "SLAB_ELEMENTS", 43 * 64)


def held_formats(decoder):
    matrices = [
        matrix
        for operand in decoder.operands
        for matrix in ((operand.gate_up, operand.down) if isinstance(operand, Experts) else [operand])
    ]
    return [matrix.format for matrix in matrices if isinstance(matrix, Matrix)]


def held_codes(decoder):
    return {format.codes for format in held_formats(decoder) if isinstance(format, QuantizedFormat)}


def assert_matches(decoder, expected):
    torch.testing.assert_close(run_decoder(decoder, IDS, (30, 1, 9)), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", EVERY_CASE)
def test_logits_match_with_the_weights_held_as_they_are_stored(quantized, name):
    folder, expected = quantized(name)
    decoder = load_decoder(folder, kernels_type=ReferenceKernels)
    assert held_codes(decoder) == CODES[name]
    assert_matches(decoder, expected)


@pytest.mark.parametrize("name", EVERY_CASE)
def test_logits_match_on_two_ranks(quantized, name):
    folder, expected = quantized(name)
    board, barrier = [None] * 2, threading.Barrier(2, timeout=60)
    decoders = [load_decoder(folder, group=ThreadRank(rank, board, barrier)) for rank in range(2)]
    assert [held_codes(decoder) for decoder in decoders] == [CODES[name]] * 2
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(assert_matches, decoders, [expected] * 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["awq-experts", "gptq-order", "w4a16-order-experts", "fp8-short-blocks", "modelopt-mixed", "gpt-oss"],
)
def test_logits_match_on_the_cpu_kernels(quantized, name):
    folder, expected = quantized(name)
    assert_matches(load_decoder(folder, kernels_type=CpuKernels), expected)


@pytest.mark.parametrize("name", [case for case in EVERY_CASE if case.values != ("w4a16-one-float-expert",)])
def test_the_config_alone_gives_the_codes_and_groups_that_the_files_have(quantized, name):
    def outline(decoder):
        return [
            (each.codes, each.scales[0].columns, each.indexed_groups, type(each.zero))
            for each in held_formats(decoder)
            if isinstance(each, QuantizedFormat)
        ]

    folder, _ = quantized(name)
    dummy = load_decoder(folder, {"load_format": "dummy"})
    assert outline(dummy) == outline(load_decoder(folder))
    assert run_decoder(dummy, IDS).isfinite().all()


def test_the_files_overrule_the_configs_list_of_what_is_left_out(quantized, tmp_path):
    folder, expected = quantized("nvfp4")
    described = json.loads((folder / "config.json").read_text())["quantization_config"]
    wrong = described | {"ignore": ["re:.*self_attn.*"]}
    save_beside(folder, tmp_path, load_file(folder / WEIGHTS), quantization_config=wrong)
    assert_matches(load_decoder(tmp_path), expected)
    planned = open_checkpoint(Settings(model=str(tmp_path)), with_weights=False).quantization
    assert planned.scheme_of(["model.layers.0.self_attn.q_proj.weight"]).codes == "e2m1"


def test_quantised_weights_in_a_pickle_are_refused(quantized, tmp_path):
    folder = shutil.copytree(quantized("nvfp4")[0], tmp_path / "pickled")
    torch.save(load_file(folder / WEIGHTS), folder / "pytorch_model.bin")
    (folder / WEIGHTS).unlink()
    with pytest.raises(LoadError, match="must be in safetensors"):
        load_decoder(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("base_name", "stem"), [(None, "gptq_model-4bit-32g"), ("own.name", "own.name")])
def test_an_early_autogptq_folder_loads_though_its_sym_is_wrong(quantized, tmp_path, base_name, stem):
    source, expected = quantized("gptq-zeros")
    folder = shutil.copytree(source, tmp_path / "early")
    edit_json(folder / "config.json", ["quantization_config"])
    described = {"bits": 4, "group_size": 32, "sym": True, "model_file_base_name": base_name}
    (folder / "quantize_config.json").write_text(json.dumps(described))
    (folder / WEIGHTS).rename(folder / f"{stem}.safetensors")
    assert_matches(load_decoder(folder), expected)


def test_experts_that_agree_share_an_entry(quantized):
    names = open_checkpoint(Settings(model=str(quantized("nvfp4")[0]))).quantization.schemes
    assert [name for name in names if "0.mlp.experts" in name and "down" in name] == [
        "model.layers.0.mlp.experts.{}.down_proj.weight"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file_name", "described"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
        ("auto-round-gptq-v2", "quantize_config.json", {"group_size": 32, "sym": False, "format": "gptq_v2"}),
    ],
)
def test_a_file_beside_the_config_is_enough(quantized, tmp_path, name, file_name, described):
    """And an activation order that the files do not have is not held."""
    source, expected = quantized(name)
    folder = shutil.copytree(source, tmp_path / name)
    edit_json(folder / "config.json", ["quantization_config"])
    (folder / file_name).write_text(json.dumps(described))
    decoder = load_decoder(folder)
    assert not any(getattr(format, "indexed_groups", 0) for format in held_formats(decoder))
    assert_matches(decoder, expected)


@pytest.mark.slow
def test_autogptqs_biases_of_zeros_are_left_unread(quantized, tmp_path):
    source, expected = quantized("gptq")
    folder = shutil.copytree(source, tmp_path / "gptq")
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.bias": torch.zeros(96)}))
    assert_matches(load_decoder(folder), expected)


def test_scales_of_the_kv_cache_are_left_unread(quantized, tmp_path):
    source, expected = quantized("mixed")
    folder = shutil.copytree(source, tmp_path / "mixed")
    names = ("k_scale", "v_proj.v_scale", "attn.q_scale")
    scales = {f"model.layers.1.self_attn.{name}": torch.tensor(0.5) for name in names}
    edit_tensors(folder, lambda tensors: tensors.update(scales))
    assert_matches(load_decoder(folder), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "internvl"])
def test_an_image_model_matches_with_its_tower_quantised_too(tmp_path, monkeypatch, family):
    in_small_parts(monkeypatch)
    tiny, folder = save_tiny_vision(tmp_path / "floats", family), tmp_path / "fp8"
    compressed("FP8", ["re:.*lm_head"])(tiny.folder, folder)
    oracle = replace(tiny, model=unpacked_model(folder, AutoModelForImageTextToText))
    assert_matches_with_images(oracle, ReferenceKernels, folder=folder)


def test_the_models_dtype_is_not_that_of_its_scales(quantized, tmp_path):
    folder = shutil.copytree(quantized("w4a16-zeros")[0], tmp_path / "mixed")

    def convert(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.is_floating_point()]:
            tensors[name] = tensors[name].to(torch.float16 if "scale" in name else torch.bfloat16)

    edit_tensors(folder, convert)
    assert open_checkpoint(Settings(model=str(folder))).stored_dtype == "bfloat16"


def with_first(value):
    def change(tensor):
        tensor = tensor.clone()
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[0] = value
        return tensor

    return change


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("w4a16-zeros", "weight_scale", None, "lack .*down_proj.weight_scale"),
        ("w4a16-zeros", "weight_zero_point", None, "lack .*down_proj.weight_zero_point"),
        ("w4a16-zeros", "weight_packed", None, "lack .*down_proj.weight'"),
        ("w4a16-zeros", "weight_scale", lambda old: old[:, :1], r"shape \[64, 1\].*implies \[64, 3\]"),
        ("w4a16-zeros", "weight_packed", lambda old: old[:, :6], r"shape \[64, 6\].*implies \[64, 12\]"),
        ("w4a16-zeros", "weight_packed", torch.Tensor.long, "is I64"),
        ("w4a16-zeros", "weight_zero_point", torch.Tensor.char, "not 32-bit words"),
        (
            "w4a16-zeros",
            "weight_scale",
            with_first(torch.nan),
            "down_proj.weight.* a scale is infinite or not",
        ),
        ("w4a16-zeros", "pre_quant_scale", lambda _: torch.ones(96), "hold .*pre_quant_scale"),
        ("w4a16-order", "weight_g_idx", with_first(3), "32 columns in each of the groups 0 to 2"),
        ("w4a16-order", "weight_g_idx", with_first(-1), "32 columns in each"),
        ("w4a16-order", "weight_g_idx", lambda old: old.clamp(max=1), "32 columns in each"),
        ("w4a16-zeros", "weight_g_idx", lambda _: torch.arange(96).int() % 3, "reorders the columns"),
        ("fp8-short-blocks", "weight", with_first(0xFF), "a weight is not a number"),
        ("fp8-short-blocks", "weight_scale", None, "lack .*down_proj.weight_scale"),
        ("fp8-short-blocks", "weight_scale", lambda old: old[:1], r"shape \[1, 2\].*implies \[2, 2\]"),
        slow("mxfp4", "weight_scale", with_first(0xFF), "a scale is infinite or not"),
        slow("modelopt-mixed", "weight_scale", with_first(0x7F), "a scale is infinite or not"),
        slow("modelopt-mixed", "weight_scale_2", None, "lack .*down_proj.weight_scale_2"),
        slow("gptq", "qzeros", lambda old: old + 0x11111111, "symmetric, but .*checkpoint_format"),
        slow("gptq", "scales", lambda old: old[:1], r"shape \[1, 64\].*implies \[3, 64\]"),
        slow("gptq-order", "g_idx", None, "lack .*down_proj.g_idx"),
        slow("awq", "qzeros", None, "lack .*down_proj.qzeros"),
    ],
)
def test_a_damaged_matrix_is_refused_by_name(quantized, tmp_path, name, part, change, message):
    folder = shutil.copytree(quantized(name)[0], tmp_path / name)
    damaged = f"model.layers.0.mlp.down_proj.{part}"

    def damage(tensors):
        old = tensors.pop(damaged, None)
        tensors.update({damaged: change(old)} if change else {})

    edit_tensors(folder, damage)
    with pytest.raises(LoadError, match=message):
        load_decoder(folder)
