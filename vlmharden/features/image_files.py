"""The images of a cohort's rows: read, identified and decoded, with errors that name the row."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlmharden.cohort.cohort import Cohort
from vlmharden.cohort.images import check_image, decode_image, is_dicom
from vlmharden.cohort.records import Indices
from vlmharden.cohort.shades import FLAT_SHARE, flat_share
from vlmharden.cohort.skips import Fault
from vlmharden.errors import InputError
from vlmharden.features.cache import KEY, key_of
from vlmharden.features.team import ALONE, Team

SAMPLE_BYTES = 128 * 2**20
"""About as much of one cohort's images as can be decoded in seconds."""
_READERS = 4
_CHUNK = 64
_FLAT = Fault("flat image", "the image is flat, of one shade; export it again or remove the row")


def sample_rows(cohort: Cohort, rows: Indices) -> Indices:
    """All the rows of a small cohort, and evenly spaced ones of a large cohort."""
    sizes = []
    for row in rows[:: len(rows) // 8 + 1].tolist():
        with suppress(OSError, InputError):  # Reported when the row is opened.
            sizes.append(len(cohort.images[row].read_bytes()))
    return rows[:: int(len(rows) * np.median(sizes or 0) / SAMPLE_BYTES) + 1]


class ImageFiles:
    def __init__(self, cohort: Cohort, rows: Indices, *, decode: bool = False, team: Team = ALONE) -> None:
        """Reads every file once, so that a damaged one is found before the slow work, and skipped if allowed.

        `rows` are in order. `decode` also finds the faults that otherwise show only during embedding.
        Each member of `team` reads a share of the files, and learns of the rest from the others.
        """
        team.agree(key_of(rows.tobytes()), "cohort")
        mine = range(len(rows))[share := team.share(len(rows))]
        self._cohort = cohort
        self._lock = threading.Lock()
        self._skipping = False
        self._faults: dict[int, Fault] = {}
        self.rows = rows
        self.keys = np.zeros(len(rows), KEY)
        self.is_dicom = np.zeros(len(rows), bool)

        def identify(start: int) -> dict[int, Fault]:
            positions = range(start, min(start + _CHUNK, mine.stop))
            return {int(rows[p]): fault for p in positions if (fault := self._identify(p, decode))}

        with ThreadPoolExecutor(_READERS) as pool:
            try:
                for faults in pool.map(identify, mine[::_CHUNK]):
                    self._skip(faults)
            finally:
                pool.shutdown(cancel_futures=True)
        self.keys = np.concatenate(team.gather(self.keys[share]))
        self.is_dicom = np.concatenate(team.gather(self.is_dicom[share]))
        self.share_faults(team)

    @property
    def skipped(self) -> NDArray[np.bool_]:
        return np.isin(self.rows, list(self._cohort.skipped))

    def share_faults(self, team: Team) -> None:
        """Has the cohort skip what any member of the team has found faulty."""
        for faults in team.gather(self._faults):
            self._cohort.skip(faults)

    def take(self, rows: Indices) -> "ImageFiles":
        """Some of these rows, with no file read again."""
        positions = np.searchsorted(self.rows, rows)
        files = copy(self)
        files.rows, files.keys, files.is_dicom = rows, self.keys[positions], self.is_dicom[positions]
        return files

    def skipping(self) -> "ImageFiles":
        """The same files, but `decode` has the cohort skip an unusable image, and gives None."""
        files = copy(self)
        files._skipping = True
        return files

    def decode(self, position: int) -> tuple[Image.Image, float] | None:
        """The picture, and the share of it that is one shade."""
        found = self._decode(position)
        if not isinstance(found, Fault):
            return found
        # Copies of one file are decoded only once, and share its fate.
        self._skip(dict.fromkeys(self.rows[self.keys == self.keys[position]].tolist(), found))
        if not self._skipping:
            raise InputError(f"{self._cohort.places.name(self.rows[position])}: {found.message}.")
        return None

    def _skip(self, faults: dict[int, Fault]) -> None:
        with self._lock:
            self._faults.update(faults)
            self._cohort.skip(faults)

    def _identify(self, position: int, decode: bool) -> Fault | None:
        try:
            content = self._read(position)
            self.keys[position], self.is_dicom[position] = self._key(content), is_dicom(content)
            if not decode:
                check_image(content)
            elif flat_share(decode_image(content, self._cohort.dicom)) >= FLAT_SHARE:
                return _FLAT
        except InputError as error:
            return Fault("unreadable image", str(error))
        return None

    def _decode(self, position: int) -> tuple[Image.Image, float] | Fault:
        # A file that could be read a moment ago is never skipped: the fault is the disk's, not the cohort's.
        try:
            content = self._read(position)
            if self._key(content) != self.keys[position]:
                raise InputError("the image changed during the run; run again")
        except InputError as error:
            raise InputError(f"{self._cohort.places.name(self.rows[position])}: {error}.") from None
        try:
            image = decode_image(content, self._cohort.dicom)
        except InputError as error:
            return Fault("unreadable image", str(error))
        return _FLAT if (flat := flat_share(image)) >= FLAT_SHARE else (image, flat)

    def _read(self, position: int) -> bytes:
        try:
            return self._cohort.images[int(self.rows[position])].read_bytes()
        except OSError as error:
            raise InputError(f"the image cannot be read ({error.strerror})") from None

    def _key(self, content: bytes) -> bytes:
        """The digest of the file, and of any setting that changes its pixels."""
        if self._cohort.dicom != "window" and is_dicom(content):
            return key_of(key_of(content) + self._cohort.dicom.encode())
        return key_of(content)
