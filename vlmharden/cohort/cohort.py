"""A cohort that has been read and checked."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlmharden.cohort.images import ImageSource
from vlmharden.cohort.records import Indices, Records


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """Row-aligned, one row per image. It holds no id."""

    records: Records
    images: Sequence[ImageSource]
    """Empty for an embeddings file."""
    row_numbers: Indices
    """Where the user would find each row, for messages."""
    notes: dict[str, int | str]
    """Counts and rules for the report. Never ids, paths or text."""
    patient_hashes: NDArray[np.float64]
    """By patient code: a number in [0, 1) that depends on the id alone."""
    split: NDArray[np.str_] | None = None
    """The cohort's own split: "train", "validation" or "test" for each row."""

    def __len__(self) -> int:
        return len(self.records)
