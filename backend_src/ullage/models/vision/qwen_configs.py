"""The configs of Qwen's families, which take a picture whole. The defaults are those of transformers."""

from math import isqrt
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ullage.config.vision import MergerSpec, VisionSpec
from ullage.models.vision.config_keys import Count, Square, activation_of, side_of

_Positive = Annotated[float, Meta(gt=0)]
_FIXED_EPSILON = 1e-6


class _Rope(Struct, forbid_unknown_fields=True):
    rope_type: Literal["axial", "default"] = "axial"
    type: Literal["axial", "default"] = "axial"
    rope_theta: _Positive | None = None


class _Tower(Struct):
    depth: Count = 32
    num_hidden_layers: Count | None = None  # another name for `depth`
    num_heads: Count = 16
    num_attention_heads: Count | None = None  # and for `num_heads`
    head_dim: Count | None = None
    hidden_act: str = "quick_gelu"
    in_channels: Literal[3] = 3
    in_chans: Literal[3] = 3
    patch_size: Square = 14
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    rope_theta: _Positive = 10_000.0
    rope_parameters: _Rope | None = None
    rope_scaling: _Rope | None = None

    @property
    def layer_count(self) -> int:
        return self.num_hidden_layers or self.depth


class _Qwen2Tower(_Tower):
    embed_dim: Count = 1280
    mlp_ratio: _Positive = 4


class _Qwen25Tower(_Tower):
    hidden_size: Count = 3584
    intermediate_size: Count = 3420
    hidden_act: str = "silu"
    window_size: Count = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)


class _Qwen35Tower(_Tower):
    depth: Count = 27
    hidden_size: Count = 1152
    intermediate_size: Count = 4304
    hidden_act: str = "gelu_pytorch_tanh"
    patch_size: Square = 16
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: tuple[int, ...] = ()


class _Qwen3Tower(_Qwen35Tower):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class _Model(Struct):
    image_token_id: int = 151655
    video_token_id: int | None = 151656

    def _spec(self, tower: _Tower, **variations: Any) -> VisionSpec:
        rope = tower.rope_scaling or tower.rope_parameters or _Rope()
        spec = VisionSpec(
            placeholder_id=self.image_token_id,
            video_placeholder_id=self.video_token_id,
            patch_size=side_of("patch_size", tower.patch_size),
            merge_size=tower.spatial_merge_size,
            frame_count=tower.temporal_patch_size,
            rope_theta=rope.rope_theta or tower.rope_theta,
            layer_count=tower.layer_count,
            head_count=tower.num_attention_heads or tower.num_heads,
            activation="quick_gelu"
            if tower.hidden_act == "quick_gelu" and not variations.get("gated_mlp")
            else activation_of("vision_config.hidden_act", tower.hidden_act),
            norm_epsilon=_FIXED_EPSILON,
            **variations,
        )
        if tower.head_dim not in (None, spec.head_size):
            raise ValueError(
                f"vision_config.head_dim is {tower.head_dim}, but only {spec.head_size} is supported"
            )
        return spec


class Qwen2VL(_Model):
    vision_config: _Qwen2Tower = field(default_factory=_Qwen2Tower)

    def spec(self) -> VisionSpec:
        tower = self.vision_config
        return self._spec(
            tower,
            family="qwen2_vl",
            patch_bias=False,
            hidden_size=tower.embed_dim,
            mlp_size=int(tower.embed_dim * tower.mlp_ratio),
            merger=MergerSpec(patch_norm="layer", inner_size="merged"),
        )


class Qwen25VL(_Model):
    vision_config: _Qwen25Tower = field(default_factory=_Qwen25Tower)

    def spec(self) -> VisionSpec:
        tower = self.vision_config
        token_side = tower.spatial_merge_size * side_of("patch_size", tower.patch_size)
        if tower.window_size < token_side:
            raise ValueError(
                f"vision_config.window_size is {tower.window_size}, but a token is {token_side} pixels a side"
            )
        return self._spec(
            tower,
            family="qwen2_5_vl",
            patch_bias=False,
            hidden_size=tower.hidden_size,
            mlp_size=tower.intermediate_size,
            gated_mlp=True,
            rms_norms=True,
            window_side=tower.window_size // token_side,
            windowed_layers=tuple(
                layer for layer in range(tower.layer_count) if layer not in tower.fullatt_block_indexes
            ),
            merger=MergerSpec(patch_norm="rms", inner_size="merged"),
        )


class _Qwen3Model(_Model):
    def _qwen3_spec(self, tower: _Qwen35Tower) -> VisionSpec:
        taps, side = tower.deepstack_visual_indexes, isqrt(tower.num_position_embeddings)
        if len(set(taps) & set(range(tower.layer_count))) != len(taps):
            raise ValueError(
                f"vision_config.deepstack_visual_indexes is {list(taps)}, but must be distinct layers below "
                f"{tower.layer_count}"
            )
        if side**2 != tower.num_position_embeddings:
            raise ValueError(
                f"vision_config.num_position_embeddings is {tower.num_position_embeddings}, but only squares "
                "are supported"
            )
        return self._spec(
            tower,
            family="qwen3_vl",
            position_side=side,
            hidden_size=tower.hidden_size,
            mlp_size=tower.intermediate_size,
            merger=MergerSpec(patch_norm="layer", inner_size="merged"),
            deepstack_layers=taps,
        )


class Qwen3VL(_Qwen3Model):
    vision_config: _Qwen3Tower = field(default_factory=_Qwen3Tower)

    def spec(self) -> VisionSpec:
        return self._qwen3_spec(self.vision_config)


class Qwen35(_Qwen3Model):
    """Qwen3-VL's encoder, without DeepStack."""

    vision_config: _Qwen35Tower = field(default_factory=_Qwen35Tower)
    image_token_id: int = 248056
    video_token_id: int | None = 248057

    def spec(self) -> VisionSpec:
        if self.vision_config.deepstack_visual_indexes:
            raise ValueError("vision_config.deepstack_visual_indexes is set, but Qwen3.5 has no DeepStack")
        return self._qwen3_spec(self.vision_config)
