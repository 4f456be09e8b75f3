"""From a `config.json` to a `VisionSpec`."""

from collections.abc import Mapping
from typing import Any, Protocol

import msgspec

from ullage.config.vision import VisionSpec
from ullage.models.vision.qwen_configs import Qwen2VL, Qwen3VL, Qwen25VL, Qwen35
from ullage.models.vision.tiled_configs import Idefics3, InternVL, OriginalInternVL


class _Config(Protocol):
    def spec(self) -> VisionSpec: ...


# By `model_type`.
_FAMILIES: Mapping[str, type[_Config]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "internvl": InternVL,
    "internvl_chat": OriginalInternVL,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
}


def describe_vision(config: Mapping[str, Any]) -> VisionSpec | None:
    """None for a model that takes no images. Raises a ValueError that names the key at fault."""
    family = _FAMILIES.get(str(config.get("model_type")))
    if family is None or config.get("language_model_only") is True:
        return None
    spec = msgspec.convert(config, family).spec()
    head_multiple = 16 if spec.query_key_epsilon is not None else 4 if spec.rope_theta else 1
    if spec.hidden_size % (spec.head_count * head_multiple) or spec.head_size > 256:
        raise ValueError(
            f"vision_config has heads of {spec.hidden_size / spec.head_count:g}, which is not supported"
        )
    return spec
