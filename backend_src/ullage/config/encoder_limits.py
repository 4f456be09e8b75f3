"""The bounds on the image encoder: the largest tile, the tiles that are held at once, and a step's work."""

from math import ceil, sqrt
from typing import NamedTuple

from msgspec import Struct

from ullage.config.settings import ProcessorOptions
from ullage.config.vision import VisionSpec

MAX_ASPECT_RATIO = 200  # of a picture that is not cut into squares, as in Qwen's image processor


class _DeviceDefaults(NamedTuple):
    picture_tokens: int
    band_patches: int
    step_multiply_adds: int
    tiles_per_step: int


_CPU = _DeviceDefaults(picture_tokens=1024, band_patches=256, step_multiply_adds=2**35, tiles_per_step=1)
_GPU = _DeviceDefaults(picture_tokens=4096, band_patches=4096, step_multiply_adds=2**42, tiles_per_step=8)


class EncoderLimits(Struct, frozen=True, kw_only=True):
    slot_tokens: tuple[int, ...]  # the most that each slot for a tile holds, in ascending order
    tile_multiply_adds: int  # of the largest tile
    step_multiply_adds: int
    band_tokens: int  # whose patches go through a layer together
    # The areas between which a whole picture is scaled.
    min_pixels: int = 0
    max_pixels: int = 0

    @property
    def tile_tokens(self) -> int:
        return self.slot_tokens[-1]

    def part_count(self, multiply_adds: int) -> int:
        """The steps that a tile's work is divided among."""
        return -(-multiply_adds // self.step_multiply_adds)


def tiles_per_step(*, on_cpu: bool) -> int:
    return (_CPU if on_cpu else _GPU).tiles_per_step


def resolve_encoder_limits(
    spec: VisionSpec, asked: ProcessorOptions | None, max_model_len: int, *, on_cpu: bool
) -> EncoderLimits:
    defaults = _CPU if on_cpu else _GPU
    min_pixels = max_pixels = 0
    if spec.tile_size:
        largest = others = spec.tokens_per_tile
    else:
        token_pixels = spec.token_side**2
        min_pixels, max_pixels = _pixel_range(spec, asked, defaults.picture_tokens * token_pixels)
        largest = min(_most_tokens(min_pixels / token_pixels, max_pixels / token_pixels), max_model_len)
        others = -(-largest // 4)  # so that a small picture never waits for a large one's slot
    return EncoderLimits(
        slot_tokens=(others,) * max(1, defaults.tiles_per_step - 1) + (largest,),
        tile_multiply_adds=spec.tile_multiply_adds(largest),
        step_multiply_adds=defaults.step_multiply_adds,
        band_tokens=min(
            max(defaults.band_patches // spec.patches_per_token, spec.window_side**2, 1), largest
        ),
        min_pixels=min_pixels,
        max_pixels=max_pixels,
    )


def _pixel_range(spec: VisionSpec, asked: ProcessorOptions | None, default_pixels: int) -> tuple[int, int]:
    """What the operator set wins over the model's own range, whose top is lowered to suit the device."""
    asked = asked or ProcessorOptions()
    own_least, own_most = spec.pixel_range or (1, default_pixels)
    most = asked.max_pixels or max(min(own_most, default_pixels), asked.min_pixels or 0)
    return asked.min_pixels or min(own_least, most), most


def _most_tokens(least: float, most: float) -> int:
    """A scaled picture can pass `most` in two ways, both at their worst for the thinnest one.

    A side that is scaled down still keeps one token. A picture that is scaled up has both sides rounded up.
    """
    thin = sqrt(most * MAX_ASPECT_RATIO)
    enlarged = (sqrt(least * MAX_ASPECT_RATIO) + 1) * (sqrt(least / MAX_ASPECT_RATIO) + 1)
    return ceil(max(most, thin, enlarged))
