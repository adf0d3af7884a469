"""A deep picture as the few thousand values that occur in it, so that arithmetic is done once for each."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_BLOCK = 2**16  # numpy widens indices to 64 bits. This many stay in the processor's cache.


class Levels:
    def __init__(self, pixels: NDArray[Any]) -> None:
        self.values = self._pixels = pixels
        """One row of the distinct values. For floats and wide integers, the picture itself."""
        if pixels.dtype.kind in "iu" and pixels.itemsize <= 2:
            native = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("="))
            self._codes = native.reshape(-1).view(f"u{pixels.itemsize}")
            self._present = np.zeros(256**pixels.itemsize, bool)
            for block in self._blocks():
                self._present[self._codes[block].astype(np.intp)] = True
            self.values = np.flatnonzero(self._present).astype(self._codes.dtype).view(native.dtype)[None]

    def paint(self, shades: Image.Image) -> Image.Image:
        """The picture, given an 8-bit grey image of `values`."""
        if self.values is self._pixels:
            return shades
        table, painted = np.zeros(len(self._present), np.uint8), np.empty(len(self._codes), np.uint8)
        table[self._present] = np.asarray(shades)[0]
        for block in self._blocks():
            table.take(self._codes[block], out=painted[block], mode="wrap")
        return Image.fromarray(painted.reshape(self._pixels.shape))

    def _blocks(self) -> Iterator[slice]:
        return (slice(start, start + _BLOCK) for start in range(0, len(self._codes), _BLOCK))
