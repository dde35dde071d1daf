"""Images come out as a viewer shows them."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from packtrain.data.images.loading import ImageError
from packtrain.data.images.viewing import as_png, checked_size, decoded
from tests.support.seeing import bytes_of, picture


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = bytes_of(picture(size=(40, 24)), format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert upright.size == checked_size(content) == ((24, 40) if orientation > 4 else (40, 24))
    assert np.array_equal(decoded(content), upright)
    assert np.array_equal(decoded(as_png(Image.open(io.BytesIO(content)))), upright)


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 200, 10, 10])
    return image


@pytest.mark.parametrize(
    ("image", "format", "options", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (Image.new("LA", (4, 4), (0, 51)), "PNG", {}, (204, 204, 204)),
        (Image.new("RGB", (4, 4), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (palette(), "PNG", {}, (200, 10, 10)),
        (palette(), "GIF", {"transparency": 1}, (255, 255, 255)),
        (palette(), "GIF", {"save_all": True, "append_images": [Image.new("P", (4, 4))]}, (200, 10, 10)),
        (Image.new("L", (4, 4), 90), "JPEG", {}, (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "BMP", {}, (255, 255, 255)),
        (Image.new("I;16", (4, 4), 100 * 257), "PNG", {}, (100, 100, 100)),
        (Image.new("F", (4, 4), 0.4), "TIFF", {}, (102, 102, 102)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("CMYK", (4, 4), (0, 0, 0, 255)), "TIFF", {"icc_profile": b"damaged"}, (0, 0, 0)),
        (Image.new("RGB", (4, 4), (9, 9, 9)), "JPEG", {"exif": b"Exif\0\0damaged"}, (9, 9, 9)),
    ],
)
def test_colours_are_those_on_a_white_page(image, format, options, colour):
    content = bytes_of(image, format, **options)
    for viewed in (decoded(content), decoded(as_png(Image.open(io.BytesIO(content))))):
        assert viewed.mode == "RGB"
        assert viewed.getpixel((1, 1)) == colour


def press_profile():
    """An ICC profile in which some of the inks together print as the grey of half the lightness, sRGB's 119."""
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    ramp = bytes(range(256))
    corners = bytes([255, 128, 128, *[128] * 42, 0, 128, 128])  # in Lab, from no ink to all four
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI4s4s4s12x4s", 144 + len(table), 0x02100000, b"prtr", b"CMYK", b"Lab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_cmyk_goes_through_its_profile():
    content = bytes_of(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", icc_profile=press_profile())
    assert decoded(content).getpixel((1, 1)) == pytest.approx((119, 119, 119), abs=1)


@pytest.mark.filterwarnings("ignore")  # Pillow's, about damaged tags
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_what_passes_the_check_decodes_at_that_size(format):
    whole = bytes_of(picture(size=(40, 24)), format)
    random = np.random.default_rng(0)
    refused = 0
    for trial in range(60):
        content = bytearray(whole[: random.integers(len(whole))] if trial % 2 else whole)
        for at in random.integers(len(content), size=2) if content else ():
            content[at] = random.integers(256)
        try:
            size = checked_size(bytes(content))
        except ImageError:
            refused += 1
        else:
            assert decoded(bytes(content)).size == size
    assert refused >= 25
