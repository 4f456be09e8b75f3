"""How each family scales a picture and cuts it into tiles, by transformers' PIL image processors."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from PIL import Image

from ullage.config.encoder_limits import MAX_ASPECT_RATIO, EncoderLimits
from ullage.config.vision import VisionSpec
from ullage.serving.tokenizer import Tokenizer

_RAW = {"do_rescale": False, "do_normalize": False}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


class Tiling(ABC):
    """Tiles stay in bytes, a quarter of their normalised size, until the device takes them."""

    processor: Any
    pixel_range: tuple[int, int] | None = None

    def __init__(self, spec: VisionSpec) -> None:
        self._spec = spec

    @abstractmethod
    def token_count(self, width: int, height: int, limits: EncoderLimits) -> int:
        """Of all the tiles of a picture of that size. Raises a ValueError if it cannot be taken."""

    @abstractmethod
    def cut(self, image: Image.Image, limits: EncoderLimits) -> tuple[list[np.ndarray], list[str]]:
        """The tiles, as `[channel, row, column]`, and the text before, between and after them."""


class _Grid(Tiling):
    """Idefics3 labels each tile with its place, and ends with the whole picture at low resolution."""

    def __init__(self, spec: VisionSpec, folder: str) -> None:
        super().__init__(spec)
        name = "SmolVLMImageProcessorPil" if spec.family == "smolvlm" else "Idefics3ImageProcessorPil"
        self.processor = _read_processor(name, folder)

    def token_count(self, width: int, height: int, limits: EncoderLimits) -> int:
        counted = self.processor.get_number_of_image_patches(height, width, {})
        return max(1, counted if isinstance(counted, int) else counted[0]) * self._spec.tokens_per_tile

    def cut(self, image: Image.Image, limits: EncoderLimits) -> tuple[list[np.ndarray], list[str]]:
        result = self.processor(image, do_pad=False, return_row_col_info=True, **_RAW)
        row_count, column_count, fence = (
            result["rows"][0][0],
            result["cols"][0][0],
            "<fake_token_around_image>",
        )
        labels = [
            "\n" * (row > 0 and column == 0) + f"{fence}<row_{row + 1}_col_{column + 1}>"
            for row in range(row_count)
            for column in range(column_count)
        ]
        last_label = "\n\n" * bool(labels) + f"{fence}<global-img>"
        return list(result["pixel_values"][0]), [*labels, last_label, fence]


class _NearestRatio(Tiling):
    """InternVL stretches a picture over the grid of tiles that is nearest in shape, and adds a thumbnail."""

    def __init__(self, spec: VisionSpec, folder: str, tokenizer: Tokenizer) -> None:
        import transformers

        super().__init__(spec)
        if dynamic := spec.dynamic_tiles:  # its preprocessor_config.json describes a crop that is never made
            self.processor = transformers.GotOcr2ImageProcessorPil(
                size={"height": spec.tile_size, "width": spec.tile_size},
                min_patches=dynamic.min_count,
                max_patches=dynamic.max_count,
                **_IMAGENET,
            )
        else:
            self.processor = _read_processor("GotOcr2ImageProcessorPil", folder)
        self._start = getattr(tokenizer.pretrained, "start_image_token", "<img>")
        self._end = getattr(tokenizer.pretrained, "end_image_token", "</img>")

    def token_count(self, width: int, height: int, limits: EncoderLimits) -> int:
        count = self.processor.get_number_of_image_patches(height, width, {"crop_to_patches": True})
        return self._kept_count(count) * self._spec.tokens_per_tile

    def cut(self, image: Image.Image, limits: EncoderLimits) -> tuple[list[np.ndarray], list[str]]:
        tiles = list(self.processor(image, crop_to_patches=True, **_RAW)["pixel_values"])
        count = self._kept_count(len(tiles))
        return tiles[:count], [self._start, *[""] * (count - 1), self._end]

    def _kept_count(self, count: int) -> int:
        """The processor always ends several tiles with a thumbnail."""
        dynamic = self._spec.dynamic_tiles
        return count - 1 if count > 1 and dynamic and not dynamic.thumbnail else count


class _Whole(Tiling):
    """Qwen keeps a picture's shape, in whole tokens. Its templates write the tokens around an image."""

    def __init__(self, spec: VisionSpec, folder: str) -> None:
        super().__init__(spec)
        self.processor = processor = _read_processor("Qwen2VLImageProcessorPil", folder)
        self.pixel_range = (int(processor.size.shortest_edge), int(processor.size.longest_edge))
        if min(self.pixel_range) < 1:
            raise ValueError(f"it scales pictures to {self.pixel_range} pixels.")
        if (processor.patch_size, processor.merge_size) != (spec.patch_size, spec.merge_size):
            raise ValueError(
                f"its patch_size and merge_size are {processor.patch_size} and {processor.merge_size}, and "
                f"the encoder's are {spec.patch_size} and {spec.merge_size}."
            )

    def token_count(self, width: int, height: int, limits: EncoderLimits) -> int:
        width, height = self._scaled(width, height, limits)
        return width * height // self._spec.token_side**2

    def cut(self, image: Image.Image, limits: EncoderLimits) -> tuple[list[np.ndarray], list[str]]:
        """Not by the processor, which would hold 24 bytes for each pixel."""
        scaled = image.resize(self._scaled(*image.size, limits), self.processor.resample)
        return [np.asarray(scaled).transpose(2, 0, 1)], ["", ""]

    def _scaled(self, width: int, height: int, limits: EncoderLimits) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(f"one side may be at most {MAX_ASPECT_RATIO} times the other")
        height, width = smart_resize(
            height, width, self._spec.token_side, limits.min_pixels, limits.max_pixels
        )
        return width, height


def tiling_for(spec: VisionSpec, folder: str, tokenizer: Tokenizer) -> Tiling:
    if spec.family in ("idefics3", "smolvlm"):
        return _Grid(spec, folder)
    if spec.family in ("internvl", "internvl_chat"):
        return _NearestRatio(spec, folder, tokenizer)
    return _Whole(spec, folder)


def _read_processor(name: str, folder: str) -> Any:
    import transformers

    return getattr(transformers, name).from_pretrained(folder, local_files_only=True)
