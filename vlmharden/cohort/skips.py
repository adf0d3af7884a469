"""The account of unreadable rows: each is counted, and more than the user allows stop the run."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from vlmharden.cohort.places import Places
from vlmharden.errors import InputError


class Fault(NamedTuple):
    reason: str
    """A few fixed words, under which the report counts the row."""
    message: str
    """Completes "Row 3: ..." with the cause and the remedy."""


class Skips:
    def __init__(self, n_rows: int, max_share: float) -> None:
        self._n_rows = n_rows
        self._max_share = max_share
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    @property
    def notes(self) -> dict[str, int]:
        by_reason = {f"skipped: {reason}": count for reason, count in self._counts.items()}
        return {"skipped_rows": self._counts.total(), **by_reason}

    def add(self, faults: Mapping[int, Fault], places: Places) -> None:
        for row, (reason, message) in sorted(faults.items()):
            self._counts[reason] += 1
            if reason not in self._first:
                self._first[reason] = f"{places.name(row)}: {message}"
        self.enforce(self._max_share)

    def enforce(self, max_share: float) -> None:
        total = self._counts.total()
        if total <= self._allowed(max_share):
            return
        lines = [
            f"{first} (found in {self._counts[reason]:,} of {self._n_rows:,} rows)."
            for reason, first in self._first.items()
        ]
        if total < self._n_rows:
            needed = math.ceil(100 * total / self._n_rows) / 100
            lines.append(
                f"cohort.max_skipped is {max_share:g}. To leave unreadable rows out and count them in the "
                f"report, raise it: --set cohort.max_skipped={needed:g}."
            )
        raise InputError("\n".join(lines))

    def _allowed(self, share: float) -> int:
        """Never every row. The rounding keeps 0.29 of 100 rows from being 28."""
        return min(math.floor(round(share * self._n_rows, 6)), self._n_rows - 1)
