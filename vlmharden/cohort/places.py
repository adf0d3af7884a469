"""Where the user would find a row, for messages."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, eq=False, repr=False)
class Places:
    numbers: Sequence[int]
    tables: Sequence[str] = ()
    """The file that each row came from. Empty if the user named the only one."""

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Sequence[int]) -> "Places":
        tables = [self.tables[row] for row in rows] if self.tables else ()
        return Places([self.numbers[row] for row in rows], tables)

    def name(self, *rows: int) -> str:
        """The start of a sentence: "Row 3", "Rows 2 and 5" or "Row 3 of test/metadata.csv"."""
        names = (f"{self.numbers[row]}{f' of {self.tables[row]}' if self.tables else ''}" for row in rows)
        return f"{'Rows' if len(rows) > 1 else 'Row'} {' and '.join(names)}"
