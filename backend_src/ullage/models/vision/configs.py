"""From a `config.json` to a `VisionSpec`."""

from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
from msgspec.structs import asdict, replace

from ullage.config.settings import ProcessorOptions
from ullage.config.vision import VisionSpec
from ullage.messages.errors import LoadError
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


def with_processor_options(spec: VisionSpec, options: ProcessorOptions) -> VisionSpec:
    """Raises a LoadError for a key that would do nothing. Areas take effect with the device's limits."""
    tiles = spec.dynamic_tiles
    known: tuple[str, ...] = ("min_dynamic_patch", "max_dynamic_patch") if tiles else ()
    known = known if spec.tile_size else ("min_pixels", "max_pixels")
    for key, value in asdict(options).items():
        if value is not None and key not in known:
            remedy = (
                f"Use {' or '.join(known)}" if known else "Edit a local copy of its preprocessor_config.json"
            )
            raise LoadError(
                f"mm_processor_kwargs sets {key}, which does not apply to {spec.family}. {remedy}."
            )
    if tiles is None:
        return spec
    most = options.max_dynamic_patch or max(tiles.max_count, options.min_dynamic_patch or 0)
    least = options.min_dynamic_patch or min(tiles.min_count, most)
    return replace(spec, dynamic_tiles=replace(tiles, min_count=least, max_count=most))
