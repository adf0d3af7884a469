"""The contract of cohort plugins: they find the cells, and the core interprets them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vlmharden.cohort.images import ImageSource
from vlmharden.plugin import Plugin

MAX_ROWS = 2_000_000
MAX_REPORT_LENGTH = 100_000


@dataclass(frozen=True, eq=False, repr=False)
class RawCohort:
    """A cohort as its files spell it. Everything is row-aligned, one row per image."""

    columns: Mapping[str, Sequence[str]]
    """Cells as text, '' where empty: `text`, `patient_id` and any optional or label columns."""
    images: Sequence[ImageSource]
    row_numbers: Sequence[int]
    """Where the user would find each row, for messages."""
    notes: Mapping[str, int | str] = field(default_factory=dict)
    """Counts and rules for the report, such as rows left out. Never ids, paths or text."""


class CohortFormat(Plugin):
    """Reads one layout of files."""

    @abstractmethod
    def recognises(self, path: Path) -> bool:
        """Whether this file or folder is in this format. Must be quick."""

    @abstractmethod
    def read(self, path: Path) -> RawCohort:
        """Raise `InputError` for files that cannot be read, and leave no row out without counting it."""
