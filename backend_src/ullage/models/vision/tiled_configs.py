"""The configs of families that cut a picture into squares. The defaults are those of their own code."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ullage.config.vision import DynamicTiles, MergerSpec, VisionSpec
from ullage.models.vision.config_keys import Count, Square, activation_of, side_of

_Ratio = Annotated[float, Meta(gt=0, le=1)]
_TileCount = Annotated[int, Meta(gt=0, le=256)]
_FIXED_QUERY_KEY_EPSILON = 1e-6
_FIXED_PROJECTOR_EPSILON = 1e-5


class _SiglipTower(Struct):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    num_channels: Literal[3] = 3
    image_size: Square = 224
    patch_size: Square = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6


class _InternTower(_SiglipTower):
    hidden_size: Count = 1024
    intermediate_size: Count = 4096
    num_hidden_layers: Count = 24
    image_size: Square = 448
    patch_size: Square = 14
    hidden_act: str = "gelu"
    attention_bias: bool = False
    use_qk_norm: bool = False
    norm_type: Literal["layer_norm", "rms_norm"] = "layer_norm"
    use_absolute_position_embeddings: bool = True
    use_mean_pooling: bool = True


class _OriginalInternTower(_SiglipTower):
    hidden_size: Count = 3200
    intermediate_size: Count = 12800
    num_hidden_layers: Count = 48
    num_attention_heads: Count = 25
    patch_size: Square = 14
    hidden_act: str = "gelu"
    qkv_bias: bool = False
    qk_normalization: bool = True
    norm_type: Literal["layer_norm", "rms_norm"] = "rms_norm"
    use_moe: bool = False


class Idefics3(Struct):
    model_type: Literal["idefics3", "smolvlm"]
    vision_config: _SiglipTower = field(default_factory=_SiglipTower)
    image_token_id: int = 128257
    scale_factor: Count = 2

    def spec(self) -> VisionSpec:
        return _spec(
            self.vision_config,
            self.scale_factor,
            family=self.model_type,
            placeholder_id=self.image_token_id,
            layer_count=self.vision_config.num_hidden_layers,
            merger=MergerSpec(patch_norm="layer"),
        )


class InternVL(Struct):
    vision_config: _InternTower = field(default_factory=_InternTower)
    image_token_id: int = 151667
    downsample_ratio: _Ratio = 0.5
    projector_hidden_act: str = "gelu"
    vision_feature_layer: int = -1
    vision_feature_select_strategy: Literal["default"] = "default"

    def spec(self) -> VisionSpec:
        tower = self.vision_config
        if not tower.use_absolute_position_embeddings:
            raise ValueError(
                "vision_config.use_absolute_position_embeddings is false, which is not supported"
            )
        is_normed = self.vision_feature_layer == -1 and not tower.use_mean_pooling
        return _spec(
            tower,
            int(1 / self.downsample_ratio),
            family="internvl",
            placeholder_id=self.image_token_id,
            layer_count=_layers_up_to("vision_feature_layer", self.vision_feature_layer, tower),
            rms_norms=tower.norm_type == "rms_norm",
            qkv_bias=tower.attention_bias,
            query_key_epsilon=_FIXED_QUERY_KEY_EPSILON if tower.use_qk_norm else None,
            class_token=True,
            layer_scales=True,
            merger=MergerSpec(
                patch_norm="layer" if is_normed else None,
                merged_norm_epsilon=_FIXED_PROJECTOR_EPSILON,
                inner_size="output",
                activation=activation_of("projector_hidden_act", self.projector_hidden_act),
            ),
        )


class OriginalInternVL(Struct):
    """As OpenGVLab publishes it."""

    vision_config: _OriginalInternTower = field(default_factory=_OriginalInternTower)
    downsample_ratio: _Ratio = 0.5
    select_layer: int = -1
    ps_version: Literal["v1", "v2"] = "v1"
    force_image_size: Count | None = None
    dynamic_image_size: bool = False
    min_dynamic_patch: _TileCount = 1
    max_dynamic_patch: _TileCount = 6
    use_thumbnail: bool = False
    pad2square: bool | None = False
    use_backbone_lora: int = 0
    use_llm_lora: int = 0

    def spec(self) -> VisionSpec:
        tower = self.vision_config
        for key, value in {
            "pad2square": self.pad2square,
            "use_backbone_lora": self.use_backbone_lora,
            "use_llm_lora": self.use_llm_lora,
            "vision_config.use_moe": tower.use_moe,
        }.items():
            if value:
                raise ValueError(f"{key} is set, which is not supported")
        if self.force_image_size not in (None, size := side_of("image_size", tower.image_size)):
            raise ValueError(
                f"force_image_size is {self.force_image_size}, but only vision_config.image_size ({size}) is "
                "supported"
            )
        least, most = (self.min_dynamic_patch, self.max_dynamic_patch) if self.dynamic_image_size else (1, 1)
        if least > most:
            raise ValueError(f"min_dynamic_patch ({least}) is more than max_dynamic_patch ({most})")
        return _spec(
            tower,
            int(1 / self.downsample_ratio),
            family="internvl_chat",
            placeholder_id=None,
            dynamic_tiles=DynamicTiles(min_count=least, max_count=most, thumbnail=self.use_thumbnail),
            tokens_by_column=self.ps_version == "v1",
            layer_count=_layers_up_to("select_layer", self.select_layer, tower),
            rms_norms=tower.norm_type == "rms_norm",
            qkv_bias=tower.qkv_bias,
            query_key_epsilon=tower.layer_norm_eps if tower.qk_normalization else None,
            class_token=True,
            layer_scales=True,
            merger=MergerSpec(merged_norm_epsilon=_FIXED_PROJECTOR_EPSILON, inner_size="output"),
        )


def _layers_up_to(key: str, index: int, tower: _SiglipTower) -> int:
    """`index` picks from a list of the embeddings and then each layer's output. Later layers need not run."""
    depth = tower.num_hidden_layers
    if not 0 < abs(index) <= depth:
        raise ValueError(f"{key} is {index}, but only the output of one of the {depth} layers is supported")
    return index % (depth + 1)


def _spec(tower: _SiglipTower, merge_size: int, layer_count: int, **variations: Any) -> VisionSpec:
    tile_size, patch_size = side_of("image_size", tower.image_size), side_of("patch_size", tower.patch_size)
    side = tile_size // patch_size
    if not side or side % merge_size:
        raise ValueError(
            f"vision_config gives {side} patches a side, which cannot be merged in squares of {merge_size}"
        )
    return VisionSpec(
        tile_size=tile_size,
        patch_size=patch_size,
        merge_size=merge_size,
        position_side=side,
        layer_count=layer_count,
        unused_layer_count=tower.num_hidden_layers - layer_count,
        hidden_size=tower.hidden_size,
        head_count=tower.num_attention_heads,
        mlp_size=tower.intermediate_size,
        activation=activation_of("vision_config.hidden_act", tower.hidden_act),
        norm_epsilon=tower.layer_norm_eps,
        **variations,
    )
