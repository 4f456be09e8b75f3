"""What a quantised checkpoint's config says, and what is refused before any weight is read."""

import json

import pytest

from ullage.config import quantization
from ullage.config.parsing import parse_settings
from ullage.messages.errors import LoadError
from ullage.models.checkpoints.opening import open_checkpoint
from ullage.models.checkpoints.quantized.presets import PRESETS

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = AWQ | {"quant_method": "gptq"}
ROUNDED = AWQ | {"quant_method": "auto-round"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
UP = "model.layers.1.mlp.up_proj"
EXPERT = "model.layers.1.mlp.experts.{}.up_proj"


def compressed(targets=("Linear",), **weights):
    group = {"targets": targets, "weights": {"num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.fixture
def opened(tmp_path):
    def open_config(described, *, files=None, **settings):
        config = {"model_type": "llama", "quantization_config": described}
        for name, content in {"config.json": config, **(files or {})}.items():
            (tmp_path / name).write_text(json.dumps(content))
        settings = parse_settings({"model": str(tmp_path), **settings}, "The test")
        return open_checkpoint(settings, with_weights=False)

    return open_config


@pytest.mark.parametrize(
    ("described", "named"),
    [
        ({"quant_method": "quark"}, 'quant_method is "quark"'),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "mlx"),
        (AWQ | {"version": "GEMV"}, 'version is "GEMV"'),
        (AWQ | {"backend": "llm-awq"}, "backend"),
        (AWQ | {"bits": 8}, "bits is 8"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"group_size": 24}, "group_size is 24"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 2}}}, "bits is 2"),
        (ROUNDED | {"data_type": "mx_fp"}, "mx_fp"),
        (ROUNDED | {"packing_format": "auto_round:llm_compressor"}, "packing_format"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"weight_block_size": [128, 8]}, "weight_block_size"),
        ({"quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size is 32"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {UP: {"quant_algo": "NVFP4_SVD"}}},
            "NVFP4_SVD",
        ),
        (compressed(num_bits=3), "num_bits is 3"),
        (compressed() | {"config_groups": {"W3A16": ["Linear"]}}, 'preset in config_groups is "W3A16"'),
        (compressed() | {"format": "marlin-24"}, "marlin-24"),
        (compressed() | {"format": "dense"}, 'format is "dense"'),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name_with_a_remedy(opened, described, named):
    with pytest.raises(LoadError, match=rf"In config\.json: .*{named}.* original"):
        opened(described)


@pytest.mark.parametrize(
    ("described", "named"),
    [
        ({"something": 1}, "quant_method is null"),
        (AWQ | {"quant_method": None}, "quant_method is null"),
        ("awq", "not a JSON object"),
        (AWQ | {"modules_to_not_convert": "gate"}, "modules_to_not_convert"),
        (AWQ | {"bits": 4.5}, "bits is 4.5"),
        (AWQ | {"group_size": "large"}, 'group_size is "large"'),
        (GPTQ | {"dynamic": {"-:(": {}}}, "pattern .* is not valid"),
    ],
)
def test_a_malformed_value_is_to_be_corrected(opened, described, named):
    with pytest.raises(LoadError, match=rf"{named}.* Correct it in config\.json\.$"):
        opened(described)


def test_numbers_and_truth_may_be_spelt_loosely(opened):
    loose = {"bits": 4.0, "group_size": "64", "zero_point": "false"}
    assert opened(AWQ | loose) == opened(AWQ | {"group_size": 64, "zero_point": False})


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_means_what_the_library_expands_it_to(opened, name):
    from compressed_tensors.quantization import preset_name_to_scheme

    expanded = preset_name_to_scheme(name, ["Linear"]).model_dump(mode="json")
    short, full = (compressed() | {"config_groups": {name: group}} for group in (["Linear"], expanded))
    assert opened(short) == opened(full)


def test_a_pattern_that_never_ends_is_given_up(opened, monkeypatch):
    monkeypatch.setattr(quantization, "MATCH_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(LoadError, match="to match a name"):
        opened(compressed() | {"ignore": [r"re:(.|..|(.))*(?=\1\2!)"]})


def test_modelopts_own_file_is_read(opened):
    def with_file(algorithm):
        return opened(None, files={"hf_quant_config.json": {"quantization": {"quant_algo": algorithm}}})

    assert with_file("NVFP4").quantization.scheme_of([f"{UP}.weight"]).codes == "e2m1"
    assert with_file(None).quantization is None
    with pytest.raises(LoadError, match=r"In hf_quant_config\.json: .*W4A8_AWQ"):
        with_file("W4A8_AWQ")


@pytest.mark.parametrize(
    ("described", "module", "role", "codes"),
    [
        (FP8 | {"modules_to_not_convert": ["up", "mlp.up", "layers.11"]}, UP, "layer", "e4m3"),
        (FP8 | {"modules_to_not_convert": ["model.layers.1."]}, UP, "layer", None),
        (FP8 | {"ignored_layers": ["up_proj"]}, UP, "layer", None),
        (FP8, "lm_head", "head", None),
        ({"quant_algo": "FP8", "ignore": ["model.layers.*.mlp*"]}, UP, "layer", None),
        ({"quant_algo": "FP8", "ignore": [EXPERT.format(7)]}, EXPERT, "layer", None),
        ({"quant_method": "mxfp4"}, UP, "layer", None),
        ({"quant_method": "mxfp4"}, EXPERT, "layer", "e2m1"),
        (GPTQ | {"lm_head": True}, "lm_head", "head", "uint4"),
        (GPTQ | {"dynamic": {r"+:.*\.1\..*": {"bits": 8}, "-:.*mlp.*": {}}}, UP, "layer", "uint8"),
        (GPTQ | {"dynamic": {"lm_head": {}}}, "lm_head", "head", None),
        (GPTQ | {"dynamic": {"-:.*mlp.*": {}}}, UP, "layer", None),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, UP, "layer", None),
        (compressed(), "lm_head", "head", "uint4"),
        (compressed(), "model.embed_tokens", "embedding", None),
        (compressed() | {"ignore": ["re:mlp"]}, UP, "layer", "uint4"),
        (compressed() | {"ignore": ["re:.*mlp"]}, UP, "layer", None),
        (compressed(["re:.*self_attn.*"]), UP, "layer", None),
    ],
)
def test_lists_of_modules_are_read_in_each_methods_dialect(opened, described, module, role, codes):
    scheme = opened(described).quantization.scheme_of([f"{module}.weight"], role)
    assert (scheme and scheme.codes) == codes


@pytest.mark.parametrize(
    ("described", "setting"),
    [(AWQ, "awq_marlin"), (GPTQ, "moe_wna16"), (ROUNDED, "inc"), (FP8, "fp8"), (None, "fp8")],
)
def test_the_setting_may_name_the_checkpoints_method(opened, described, setting):
    assert (opened(described, quantization=setting).quantization is None) == (described is None)


@pytest.mark.parametrize(
    ("described", "setting", "message"),
    [
        (AWQ, "gptq", "already quantised, with awq. Remove"),
        (AWQ, "int8", "already quantised, with awq. Remove"),
        (FP8, "moe_wna16", "already quantised, with fp8. Remove"),
        (None, "awq", "is not quantised.*int8, int4, fp8"),
    ],
)
def test_a_setting_that_is_not_the_checkpoints_method_is_refused(opened, described, setting, message):
    with pytest.raises(LoadError, match=message):
        opened(described, quantization=setting)


def test_a_quantised_model_that_names_no_dtype_is_planned_in_16_bits(opened):
    assert opened(FP8).stored_dtype == "bfloat16"
