"""Image files to 8-bit pixels. A misread image looks like good privacy, so doubt is an error."""

import io
import struct
from typing import Protocol

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, TiffImageFile

from vlmharden.errors import InputError

RENDERING = "1"
"""Version of the decoding rule, part of every feature-cache key. Change it when pixels would change."""

MAX_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")
_END_MARKERS: dict[str | None, bytes] = {"JPEG": b"\xff\xd9", "PNG": b"IEND"}
_GREY_MODES = ("1", "L", "LA")
_TOO_LARGE = f"the image has more than {MAX_PIXELS:,} pixels; scale it down"


class ImageSource(Protocol):
    """Where one image's encoded bytes come from. A `pathlib.Path` is one."""

    def read_bytes(self) -> bytes: ...


def decode_image(data: bytes) -> Image.Image:
    """The picture, upright and fully decoded, in mode "L" or "RGB". Errors name no path or row."""
    image, deep_channels = _open(data)
    if image.mode == "F" or image.mode.startswith("I"):
        return ImageOps.invert(_stretch(image)) if _white_is_zero(image) else _stretch(image)
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        # What lies under transparent pixels is no part of the picture. Black is a radiograph's background.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    image = image.convert(mode)
    if not deep_channels:
        return image
    # Pillow keeps only the high byte of these, which leaves 16 shades of a 12-bit picture.
    if np.asarray(image).max() < 128:
        raise InputError("the image has 16-bit colour or alpha and is too dark to read; save it as greyscale")
    return _stretch(image)


def check_image(data: bytes) -> None:
    """Raises for most files that `decode_image` would refuse, at next to no cost for a sound one."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Exception:
        decode_image(data)  # Says what is wrong.
        return
    if image.width * image.height > MAX_PIXELS or _END_MARKERS.get(image.format, b"") not in data[-64:]:
        decode_image(data)


def _open(data: bytes) -> tuple[Image.Image, bool]:
    """The upright image, and whether it was stored with 16 bits a channel."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise InputError(_TOO_LARGE)
        # A camera's JPEG (MPO) may carry previews after the picture.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise InputError("the file holds several frames; save each as an image of its own")
        deep_channels = image.format in ("PNG", "TIFF") and any(";16" in str(t.args) for t in image.tile)
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
    except Image.DecompressionBombError:
        raise InputError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise InputError(f"the file is not an image in a supported format ({', '.join(_FORMATS)})") from None
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, struct.error) as error:
        raise InputError(f"the image is truncated or damaged ({error}); replace the file") from None
    return image, deep_channels


def _white_is_zero(image: Image.Image) -> bool:
    """Pillow inverts such a TIFF only up to 8 bits."""
    return isinstance(image, TiffImageFile) and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 0


def _stretch(image: Image.Image) -> Image.Image:
    """Darkest pixel to 0 and brightest to 255, since files do not say how many of their bits are used."""
    pixels = np.array(image, dtype=np.float32)
    if not np.isfinite(pixels).all():
        raise InputError("the image has pixels that are not finite numbers; replace the file")
    pixels -= pixels.min()
    pixels *= 255 / (float(pixels.max()) or 1)
    return Image.fromarray(np.rint(pixels).astype(np.uint8))
