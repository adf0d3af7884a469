"""The images of one split: read, identified and decoded, with errors that name the row."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from PIL.Image import Image

from vlmharden.cohort.cohort import Cohort
from vlmharden.cohort.images import check_image, decode_image
from vlmharden.cohort.records import Indices
from vlmharden.errors import InputError
from vlmharden.features.cache import KEY, key_of

FLAT_SHARE = 0.99
"""An image with this share of its pixels within four grey levels shows nothing."""
_READERS = 4


class ImageFiles:
    def __init__(self, cohort: Cohort, rows: Indices) -> None:
        """Reads every file once, so that a damaged one is found before the slow work."""
        self._cohort = cohort
        self._rows: list[int] = rows.tolist()
        chunks = np.array_split(np.arange(len(rows)), len(rows) // 64 + 1)
        with ThreadPoolExecutor(_READERS) as pool:
            found = pool.map(lambda chunk: [self._identify(position) for position in chunk], chunks)
            self.keys = np.array([key for keys in found for key in keys], KEY)

    def decode(self, position: int) -> tuple[Image, float]:
        """The picture, and the share of it that is one shade."""
        with self._content(position) as content:
            if key_of(content) != self.keys[position]:
                raise InputError("the image changed during the run; run again")
            image = decode_image(content)
            if (flat := _flat_share(image)) >= FLAT_SHARE:
                raise InputError("the image is flat, of one shade; export it again or remove the row")
        return image, flat

    def _identify(self, position: int) -> bytes:
        with self._content(position) as content:
            check_image(content)
            return key_of(content)

    @contextmanager
    def _content(self, position: int) -> Iterator[bytes]:
        row = self._rows[position]
        number = self._cohort.row_numbers[row]
        try:
            yield self._cohort.images[row].read_bytes()
        except OSError as error:
            raise InputError(f"Row {number}: the image cannot be read ({error.strerror}).") from None
        except InputError as error:
            raise InputError(f"Row {number}: {error}.") from None


def _flat_share(image: Image) -> float:
    """The share of pixels in the fullest run of four levels, in the channel that shows the most."""
    channels = np.reshape(image.histogram(), (-1, 256))
    runs = np.lib.stride_tricks.sliding_window_view(channels, 4, axis=1).sum(axis=2)
    return float(runs.max(axis=1).min() / channels[0].sum())
