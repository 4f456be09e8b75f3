"""Image files to tiles and placeholder tokens."""

import warnings
from collections.abc import Sequence
from hashlib import sha256
from io import BytesIO

import numpy as np
from msgspec.structs import replace
from PIL import Image, ImageOps

from ullage.config.encoder_limits import EncoderLimits, resolve_encoder_limits
from ullage.config.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from ullage.config.vision import VisionSpec
from ullage.messages.engine import Tile
from ullage.messages.errors import InvalidRequestError, LoadError
from ullage.serving.admission.tiling import tiling_for
from ullage.serving.tokenizer import Tokenizer
from ullage_protocol.value_types import check_range

_COMMON_SIZES = ((4096, 4096), (3072, 4096), (2048, 4096))
# Pillow's other readers may run programs, or are rarely audited.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
# InternVL's original code replaces the first, which is no token, with runs of the second.
_ORIGINAL_PLACEHOLDER, _ORIGINAL_TOKEN = "<image>", "<IMG_CONTEXT>"


class ImageProcessor:
    def __init__(self, spec: VisionSpec, folder: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._is_original = spec.placeholder_id is None
        # What stands for an image part, for a template that takes a message's content only as one string.
        self.chat_marker = f"{_ORIGINAL_TOKEN}\n" if self._is_original else None
        self.placeholder_id = _placeholder_id(spec, folder, tokenizer)
        try:
            self._tiling = tiling_for(spec, folder, tokenizer)
            processor = self._tiling.processor
            scale = processor.rescale_factor if processor.do_rescale else 1.0
            mean, deviation = (
                (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
            )
            mean, deviation = np.broadcast_to(mean, 3), np.broadcast_to(deviation, 3)
            self.spec = replace(
                spec,
                pixel_scales=tuple((scale / deviation).tolist()),
                pixel_shifts=tuple((-mean / deviation).tolist()),
                pixel_range=self._tiling.pixel_range,
            )
            trial = resolve_encoder_limits(self.spec, None, 1, on_cpu=True)
            self._tiles_of(Image.new("RGB", (8, 8)), trial, [])
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise LoadError(
                f"The image processor in {folder} is unusable: {error} Check its file."
            ) from error

    def most_bytes(self, limits: EncoderLimits) -> int:
        """Of the tiles of one picture."""
        counts = (
            [self._tiling.token_count(*size, limits) for size in _COMMON_SIZES] if self.spec.tile_size else []
        )
        return max([limits.tile_tokens, *counts]) * self.spec.token_bytes

    def count_tokens(self, files: Sequence[bytes], limits: EncoderLimits) -> int:
        """Count the tiles' tokens from the files' headers, decoding nothing."""
        total = 0
        for index, file in enumerate(files):
            width, height = open_image(index, file).size
            try:
                total += self._tiling.token_count(width, height, limits)
            except ValueError as error:
                raise InvalidRequestError(
                    f"image[{index}] is {width} × {height}, but {error}. Crop it or pad it."
                ) from None
        return total

    def with_placeholder_tokens(self, text: str) -> str:
        """For a prompt that comes with images, and is not made of messages."""
        return text.replace(_ORIGINAL_PLACEHOLDER, _ORIGINAL_TOKEN) if self._is_original else text

    def check_placeholders(self, prompt: list[int], image_count: int) -> None:
        if (video := self.spec.video_placeholder_id) is not None and video in prompt:
            raise InvalidRequestError(
                f"The prompt has the video placeholder {self._tokenizer.decode([video])}, but video is not "
                "supported. Send frames as images."
            )
        if (found := prompt.count(self.placeholder_id)) != image_count:
            spelling = (
                _ORIGINAL_PLACEHOLDER if self._is_original else self._tokenizer.decode([self.placeholder_id])
            )
            raise InvalidRequestError(
                f"The prompt has {found} image placeholders, but the request has {image_count} images. "
                f'For each, write {spelling} in the prompt, or put a part {{"type": "image"}} in a message.'
            )

    def expand(
        self, prompt: list[int], files: Sequence[bytes], limits: EncoderLimits
    ) -> tuple[list[int], tuple[Tile, ...]]:
        """Replace each placeholder with its image's tokens, and say which of those each tile fills."""
        expanded: list[int] = []
        tiles: list[Tile] = []
        images = enumerate(files)
        for token in prompt:
            if token == self.placeholder_id:
                tiles += self._tiles_of(decode_image(*next(images)), limits, expanded)
            else:
                expanded.append(token)
        return expanded, tuple(tiles)

    def _tiles_of(self, image: Image.Image, limits: EncoderLimits, prompt: list[int]) -> list[Tile]:
        """Append the image's tokens to `prompt`."""
        arrays, labels = self._tiling.cut(image, limits)
        tiles = [self._tile(array) for array in arrays]
        # All in one text, as the model's own processor has it: a tokenizer may treat a text's start apart.
        spelling = self._tokenizer.decode([self.placeholder_id])
        waiting, placed = iter(tiles), []
        for token in self._tokenizer.encode(spelling.join(labels), add_special_tokens=False):
            if token == self.placeholder_id:
                placed.append(replace(next(waiting), position=len(prompt)))
                prompt += [token] * placed[-1].token_count
            else:
                prompt.append(token)
        return placed

    def _tile(self, array: np.ndarray) -> Tile:
        spec = self.spec
        if spec.tile_size and array.shape != (3, spec.tile_size, spec.tile_size):
            raise ValueError(
                f"it makes tiles of {array.shape[1:]}, and the encoder takes {spec.tile_size} a side."
            )
        side, merge, patch = spec.token_side, spec.merge_size, spec.patch_size
        rows, columns = array.shape[1] // side, array.shape[2] // side
        patches = array[:, : rows * side, : columns * side].reshape(
            3, rows, merge, patch, columns, merge, patch
        )
        pixels = patches.transpose(1, 4, 2, 5, 0, 3, 6).astype(np.uint8, copy=False).tobytes()
        digest = sha256(f"{rows}x{columns};".encode())
        digest.update(pixels)
        return Tile(0, rows, columns, spec.tile_multiply_adds(rows * columns), digest.digest(), pixels)


def _placeholder_id(spec: VisionSpec, folder: str, tokenizer: Tokenizer) -> int:
    """It must be a token that its own spelling gives back."""
    wanted = spec.placeholder_id
    spelling = (
        _ORIGINAL_TOKEN
        if wanted is None
        else tokenizer.decode([wanted] if 0 <= wanted < tokenizer.size else [])
    )
    ids = tokenizer.encode(spelling, add_special_tokens=False)
    if wanted is None and len(ids) == 1 and ids[0] < tokenizer.size:
        return ids[0]
    if wanted is None or wanted not in ids:
        name = _ORIGINAL_TOKEN if wanted is None else f"image_token_id {wanted}"
        raise LoadError(f"The tokenizer in {folder} has no token for {name}.")
    return wanted


def check_file_size(index: int, file: bytes) -> None:
    check_range(f"the size in bytes of image[{index}]", len(file), 1, MAX_IMAGE_BYTES)


def open_image(index: int, file: bytes) -> Image.Image:
    """Read an image's header and check its size, decoding nothing."""
    too_large = f"at most {MAX_IMAGE_PIXELS} pixels are allowed, and {MAX_IMAGE_SIDE} a side. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(BytesIO(file), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"image[{index}] is vast, and {too_large}") from None
    except Exception:  # each reader has its own ways to fail
        raise InvalidRequestError(
            f"image[{index}] is not a {', '.join(_FORMATS)} file, or is damaged. Send a whole image file."
        ) from None
    if image.width * image.height > MAX_IMAGE_PIXELS or max(image.size) > MAX_IMAGE_SIDE:
        raise InvalidRequestError(f"image[{index}] is {image.width} × {image.height}, but {too_large}")
    return image


def decode_image(index: int, file: bytes) -> Image.Image:
    """The first frame, turned as its EXIF data says, with anything transparent laid on white."""
    image = open_image(index, file)
    try:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # `convert` would clip 16-bit values rather than scale them
            image = image.point(lambda value: value / 257)
        if not image.has_transparency_data:
            return image.convert("RGB")
        image, flat = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        flat.paste(image, mask=image)
    except Exception as error:
        raise InvalidRequestError(
            f"image[{index}] is damaged ({error!s:.200}). Send a whole image file."
        ) from None
    return flat
