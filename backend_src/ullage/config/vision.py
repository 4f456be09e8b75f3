"""A model's image encoder, as its config describes it.

A tile is what the encoder sees at once. Some families cut a picture into square tiles of one size, and for
the others a picture of any shape is one tile.
"""

from typing import Literal

from msgspec import Struct

from ullage.config.layers import Activation

VisionFamily = Literal[
    "idefics3", "smolvlm", "internvl", "internvl_chat", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"
]
TEXT_ONLY_REMEDY = 'To serve its text alone, set limit_mm_per_prompt to {"image": 0}.'


class MergerSpec(Struct, frozen=True, kw_only=True):
    """Makes one token's embedding from a square of patches, laid side by side."""

    patch_norm: Literal["layer", "rms"] | None = None  # of each patch, before they are merged
    merged_norm_epsilon: float | None = None  # of a LayerNorm over the whole square, if there is one
    inner_size: Literal["merged", "output"] | None = None  # between two linear layers; None for one layer
    activation: Activation = "gelu"


class DynamicTiles(Struct, frozen=True, kw_only=True):
    """How InternVL's original code cuts a picture. Only its `config.json` says so."""

    min_count: int
    max_count: int
    thumbnail: bool


class VisionSpec(Struct, frozen=True, kw_only=True):
    """A vision transformer over the patches of a tile, which are then merged in squares into tokens."""

    family: VisionFamily
    placeholder_id: int | None  # stands for an image, then for its tokens; None if the config omits it
    video_placeholder_id: int | None = None
    tile_size: int = 0  # pixels a side; 0 if a tile is a whole picture
    dynamic_tiles: DynamicTiles | None = None
    patch_size: int
    merge_size: int  # patches a side that make one token
    tokens_by_column: bool = False

    frame_count: int = 1  # a patch embedding made for video sees the picture this many times
    patch_bias: bool = True
    class_token: bool = False
    position_side: int = 0  # of the square table of learned positions, which is stretched over a tile
    rope_theta: float = 0.0  # of rotation by a patch's row and column; 0 for none

    layer_count: int
    unused_layer_count: int = 0  # stored after those, and never run
    hidden_size: int
    head_count: int
    mlp_size: int
    gated_mlp: bool = False
    activation: Activation | Literal["quick_gelu"]
    norm_epsilon: float
    rms_norms: bool = False
    qkv_bias: bool = True
    query_key_epsilon: float | None = None  # of RMSNorms over all heads together, if there are any
    layer_scales: bool = False
    window_side: int = 0  # in tokens
    windowed_layers: tuple[int, ...] = ()  # where a patch sees only its own window

    merger: MergerSpec
    # DeepStack: each of these layers' output has a merger too, and is added after one of the decoder's first.
    deepstack_layers: tuple[int, ...] = ()

    # From the image processor's file. For each channel, the encoder sees byte * scale + shift.
    pixel_scales: tuple[float, ...] = (1 / 255,) * 3
    pixel_shifts: tuple[float, ...] = (0.0,) * 3
    pixel_range: tuple[int, int] | None = None  # the areas between which a whole picture is scaled

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.merge_size * self.patch_size

    @property
    def token_bytes(self) -> int:
        return 3 * self.token_side**2

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def tokens_per_tile(self) -> int:
        """0 if a tile is a whole picture."""
        return (self.tile_size // self.token_side) ** 2

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.head_count

    @property
    def window_patches(self) -> int:
        return self.window_side**2 * self.patches_per_token

    def patch_multiply_adds(self, layer: int, patch_count: int) -> int:
        """What one layer does for each patch of a tile of that many."""
        seen_count = min(patch_count, self.window_patches) if layer in self.windowed_layers else patch_count
        mlp_width = (3 if self.gated_mlp else 2) * self.mlp_size
        return self.hidden_size * (4 * self.hidden_size + mlp_width + 2 * seen_count)

    def tile_multiply_adds(self, token_count: int) -> int:
        patch_count = token_count * self.patches_per_token
        return patch_count * sum(self.patch_multiply_adds(at, patch_count) for at in range(self.layer_count))
