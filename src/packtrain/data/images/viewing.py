"""Decodes an image into the RGB pixels that a viewer shows: upright, on white, and with 8 bits for each channel."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from packtrain.data.images.loading import ImageError
from packtrain.errors import first_line

MOST_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # of the others, EPS is a program that is run

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}  # by EXIF's orientation; from 5 on, width and height change places
_TOO_LARGE = f"has more than the limit of {MOST_PIXELS // 10**6} million pixels. Scale it down"


def decoded(content: bytes) -> Image.Image:
    with _faults():
        return _as_viewed(_opened(content))


def decoded_on_demand(content: bytes) -> Image.Image:
    """As `decoded`. A JPEG file that needs no change is decoded only if its pixels are read."""
    with _faults():
        image = _opened(content)
        if image.format == "JPEG" and image.mode == "RGB" and _orientation(image) == 1:
            return image
    return _decoded_lately(content).copy()


_decoded_lately = lru_cache(4)(decoded)  # each completion of a group asks for its row's images


def checked_size(content: bytes) -> tuple[int, int]:
    """The width and height as viewed. All of the image is decoded, since damage may lie anywhere."""
    with _faults():
        image = _opened(content)
        if image.format != "JPEG":
            return _as_viewed(image).size
        width, height = image.size
        image.draft(None, (1, 1))  # at an eighth of the size, which still reads every byte
        image.load()
        return (height, width) if _orientation(image) >= 5 else (width, height)


def as_png(image: Any) -> bytes:
    """The lossless bytes of a PIL image."""
    with _faults():
        _check_size(image)
        file = io.BytesIO()
        _as_viewed(image).save(file, "PNG", compress_level=1, icc_profile=None)
        return file.getvalue()


def blank(size: tuple[int, int]) -> Image.Image:
    return Image.new("RGB", size)


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"is not an image in one of the formats {', '.join(FORMATS)}. Convert or replace it") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(_TOO_LARGE) from None
    except Exception as error:  # Pillow has no one type for a damaged file
        reason = first_line(error) if isinstance(error, OSError) else "it cannot be decoded"  # others may quote it
        raise ImageError(f"is damaged: {reason}. Copy it again, or replace it") from None


def _opened(content: bytes) -> Image.Image:
    Image.init()
    image = Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])
    _check_size(image)
    return image


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MOST_PIXELS:
        raise ImageError(_TOO_LARGE)


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # a viewer shows an image whose EXIF is damaged
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
            return int(orientation)
    return 1


def _as_viewed(image: Image.Image) -> Image.Image:
    image.load()  # which turns a TIFF upright by itself
    orientation = _orientation(image)
    image = _in_rgb(image)
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        white = 1 if image.mode == "F" else 65535
        levels = np.nan_to_num(np.asarray(image, np.float32)) * (255 / white)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # a viewer ignores a profile that it cannot read
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
