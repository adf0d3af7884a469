"""A cohort that has been read and checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vlmharden.cohort.format import Notes
from vlmharden.cohort.images import ImageSource
from vlmharden.cohort.places import Places
from vlmharden.cohort.records import Records
from vlmharden.cohort.settings import DicomRule
from vlmharden.cohort.skips import Fault, Skips


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """Row-aligned, one row per image. It holds no id."""

    records: Records
    images: Sequence[ImageSource]
    """Empty for an embeddings file."""
    places: Places
    notes: Notes
    """Counts and rules for the report. Never ids, paths or text."""
    patient_hashes: NDArray[np.float64]
    """By patient code: a number in [0, 1) that depends on the id alone."""
    skips: Skips
    dicom: DicomRule
    split: NDArray[np.str_] | None = None
    """The cohort's own split: "train", "validation" or "test" for each row."""
    skipped: set[int] = field(default_factory=set)
    """Rows whose image turned out to be unusable. They keep their place, so that row indices hold."""

    def __len__(self) -> int:
        return len(self.records)

    def skip(self, faults: Mapping[int, Fault]) -> None:
        """Raises if that is more than the user allows."""
        new = {row: fault for row, fault in faults.items() if row not in self.skipped}
        self.skipped.update(new)
        self.skips.add(new, self.places)
