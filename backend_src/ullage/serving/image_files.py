"""Image files to upright RGB pictures. A file's size and pixel count are checked before it is decoded."""

import warnings
from io import BytesIO

from PIL import Image, ImageOps

from ullage.config.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from ullage.messages.errors import InvalidRequestError
from ullage.serving.validation import check_range

_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "GIF",
    "BMP",
)  # Pillow's other readers may run programs, or are rarely audited


def check_file_size(index: int, file: bytes) -> None:
    check_range(f"the size in bytes of image[{index}]", len(file), 1, MAX_IMAGE_BYTES)


def open_image(index: int, file: bytes) -> Image.Image:
    """Read the header only."""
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
        if image.mode.startswith("I;16"):  # `convert` would clip these rather than scale them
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
