"""Image files to 8-bit pixels. A misread image looks like good privacy, so doubt is an error."""

import io
from typing import Protocol

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vlmharden.errors import InputError

RENDERING = "1"
"""Version of the decoding rule, part of every feature-cache key. Change it when pixels would change."""

MAX_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")
_GREY_MODES = ("1", "L", "LA")
_TOO_LARGE = f"the image has more than {MAX_PIXELS:,} pixels; scale it down"


class ImageSource(Protocol):
    """Where one image's encoded bytes come from. A `pathlib.Path` is one."""

    def read_bytes(self) -> bytes: ...


def decode_image(data: bytes) -> Image.Image:
    """The picture, upright and fully decoded, in mode "L" or "RGB". Errors name no path or row."""
    image = _open(data)
    if image.mode == "F" or image.mode.startswith("I"):
        return _stretch(image)
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        # What lies under transparent pixels is no part of the picture. Black is a radiograph's background.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert(mode)


def _open(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise InputError(_TOO_LARGE)
        image.load()
        return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        raise InputError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise InputError(f"the file is not an image in a supported format ({', '.join(_FORMATS)})") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"the image is truncated or damaged ({error}); replace the file") from None


def _stretch(image: Image.Image) -> Image.Image:
    """Darkest pixel to 0 and brightest to 255, since files do not say how many of their bits are used."""
    pixels = np.array(image, dtype=np.float32)
    if not np.isfinite(pixels).all():
        raise InputError("the image has pixels that are not finite numbers; replace the file")
    pixels -= pixels.min()
    pixels *= 255 / (float(pixels.max()) or 1)
    return Image.fromarray(np.rint(pixels).astype(np.uint8))
