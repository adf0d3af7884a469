"""Finding a column by name and reading all of its cells."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from vlmharden.cohort.cells import BadCell, column_key
from vlmharden.errors import InputError

T = TypeVar("T")


class Columns:
    """Text columns whose errors name the row and the column."""

    def __init__(self, cells: Mapping[str, Sequence[str]], row_numbers: Sequence[int]) -> None:
        self._cells = cells
        self.row_numbers = row_numbers

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name))

    def read(self, name: str, reader: Callable[[str], T]) -> list[T]:
        """The meaning of each cell. `reader` runs once per distinct cell."""
        cells = self._find(name)
        meanings: dict[str, T] = {}
        for cell in dict.fromkeys(cells):
            try:
                meanings[cell] = reader(cell)
            except BadCell as error:
                raise InputError(f"Row {self.row_numbers[cells.index(cell)]}: {name!r} {error}.") from None
        return [meanings[cell] for cell in cells]

    def _matches(self, name: str) -> list[str]:
        return [found for found in self._cells if column_key(found) == column_key(name)]

    def _find(self, name: str) -> Sequence[str]:
        matches = self._matches(name)
        if not matches:
            raise InputError(
                f"The cohort has no column {name!r}. Its columns are: {', '.join(self._cells)}. "
                "Rename one or, for a label, correct cohort.labels."
            )
        if len(matches) > 1:
            raise InputError(f"Columns {matches[0]!r} and {matches[1]!r} both mean {name!r}. Rename one.")
        return self._cells[matches[0]]
