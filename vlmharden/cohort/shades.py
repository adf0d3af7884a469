"""Pixels of any depth to 256 shades, by one rule for every file format."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlmharden.errors import InputError

MAX_PIXELS = 80_000_000
TOO_LARGE = f"the image has more than {MAX_PIXELS:,} pixels; scale it down"
SEVERAL_FRAMES = "the file holds several frames; save each as an image of its own"

FLAT_SHARE = 0.99
"""An image with this share of its pixels within four grey levels shows nothing."""

Values = NDArray[np.floating[Any]]


def extremes(values: Values) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise InputError("the image has pixels that are not finite numbers; replace the file")
    return low, high


def guess_range(values: Values) -> tuple[float, float]:
    """For files that do not say how many of their bits are used: the fewest that hold the brightest pixel."""
    low, high = extremes(values)
    if low < 0:
        return low, high
    return (0, 1) if high <= 1 else (0, 2 ** max(8, int(high).bit_length()) - 1)


def fitting_range(values: Values, black: float, white: float) -> tuple[float, float]:
    """The range given, unless the picture fills so little of it that it would come out as a grey haze."""
    low, high = extremes(values)
    return (black, white) if 3 * (high - low) >= white - black else (low, high)


def to_shades(values: Values, black: float, white: float) -> Image.Image:
    # Equal bins recover an 8-bit picture exactly, whether it was widened by a shift or by a factor.
    scaled = (values - black) * (256 / ((white - black) or 1))
    return Image.fromarray(scaled.clip(0, 255, out=scaled).astype(np.uint8))


def flat_share(image: Image.Image) -> float:
    """The share of pixels in the fullest run of four levels, in the channel that shows the most."""
    channels = np.reshape(image.histogram(), (-1, 256))
    runs = np.lib.stride_tricks.sliding_window_view(channels, 4, axis=1).sum(axis=2)
    return float(runs.max(axis=1).min() / channels[0].sum())
