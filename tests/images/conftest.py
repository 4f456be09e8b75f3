from functools import cache

import pytest

from tests.support.tiny_vision import QWEN_FAMILIES, in_small_parts, save_original_internvl, save_tiny_vision

_LARGE_INTERN = {"use_qk_norm": True, "norm_type": "rms_norm", "attention_bias": False}
# By name: a `model_type`, and what differs from its tiny model.
CASES = {
    "idefics3": ("idefics3", {}),
    "smolvlm with heads that need padding": ("smolvlm", {"hidden_size": 48}),
    "internvl": ("internvl", {"attention_bias": True}),
    "internvl's large tower": ("internvl", _LARGE_INTERN | {"use_mean_pooling": False}),
    "internvl's last layer but one": (
        "internvl",
        {"use_mean_pooling": False, "outer": {"vision_feature_layer": -2}},
    ),
    "internvl_chat": ("internvl_chat", {}),
    "internvl_chat's large tower": ("internvl_chat", _LARGE_INTERN | {"decoder": "qwen2"}),
    "internvl_chat's last layer but one": (
        "internvl_chat",
        {"decoder": "qwen3", "keys": {"select_layer": -2}},
    ),
    "internvl_chat's first layer": ("internvl_chat", {"decoder": "llama", "keys": {"select_layer": 1}}),
    **{family: (family, {}) for family in QWEN_FAMILIES},
    "qwen2_5_vl's real heads and MLP": ("qwen2_5_vl", {"hidden_size": 160, "intermediate_size": 3420}),
    "qwen3_vl's real heads and MLP": ("qwen3_vl", {"hidden_size": 144, "intermediate_size": 4304}),
    "qwen2_vl with another theta and GELU": (
        "qwen2_vl",
        {"hidden_act": "gelu", "rope_parameters": {"rope_type": "axial", "rope_theta": 50.0}},
    ),
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    @cache
    def save(name):
        (family, variation), folder = CASES[name], tmp_path_factory.mktemp("vision")
        if family == "internvl_chat":
            return save_original_internvl(folder, **variation)
        return save_tiny_vision(folder, family, **variation)

    return save


@pytest.fixture
def small_parts(monkeypatch):
    in_small_parts(monkeypatch)
