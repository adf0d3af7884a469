"""The plain cohort table: delimited text with one row per image."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from vlmharden import MAX_ROWS, CohortFormat, InputError, Options, RawCohort, column_key

_REQUIRED = ("image", "text", "patient_id")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50


class TableOptions(Options):
    encoding: str = "utf-8-sig"
    """The table's text encoding, such as "cp1252" or "utf-16". By default UTF-8, with or without a BOM."""


class Table(CohortFormat):
    """A CSV or TSV file with the columns `image`, `text` and `patient_id`."""

    name = "table"
    options: TableOptions

    def recognises(self, path: Path) -> bool:
        return path.suffix.lower() in (".csv", ".tsv", ".tab", ".txt") and not path.is_dir()

    def read(self, path: Path) -> RawCohort:
        try:
            with path.open(encoding=self.options.encoding) as file:
                columns, row_numbers = _read_columns(file)
        except UnicodeError:
            raise InputError(
                f"{path} is not in the encoding {self.options.encoding}. Save it as CSV UTF-8, or name its "
                "encoding: for example, --set table.encoding=cp1252 (Western Windows) or utf-16."
            ) from None
        except LookupError:
            raise InputError("table.encoding is not a known text encoding. Try cp1252 or utf-16.") from None
        folder = path.absolute().parent
        paths = next(cells for name, cells in columns.items() if column_key(name) == "image")
        images = [folder / cell.strip().replace("\\", "/") for cell in paths]
        return RawCohort(columns=columns, images=images, row_numbers=row_numbers)


def _read_columns(lines: Iterator[str]) -> tuple[dict[str, Sequence[str]], list[int]]:
    top = list(islice(lines, _HEADER_WITHIN))
    title_rows, separator = _find_header(top)
    rows = _rows(chain(top[title_rows:], lines), separator, first_number=title_rows + 1)
    header = [name.strip() for name in next(rows)[1]]
    while not header[-1]:
        header.pop()
    _check_distinct(header)
    width = len(header)
    cells: list[str] = []
    row_numbers: list[int] = []
    for number, row in rows:
        if len(row) < width or "".join(row[width:]).strip():
            raise InputError(
                f"Row {number}: there are {len(row)} cells, and the header has {width}. Give every row "
                f"all its cells, and put double quotes around any that holds {separator!r} or a line break."
            )
        if len(row_numbers) == MAX_ROWS:
            raise InputError(f"The table has more than {MAX_ROWS:,} rows. Use a sample of its patients.")
        cells += row[:width]
        row_numbers.append(number)
    return {name: cells[index::width] for index, name in enumerate(header) if name}, row_numbers


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """The number of lines above the header, and its separator.

    Only the required names decide. A sniffer that goes by the data takes one ragged row for the start of
    the table, and drops every row above it.
    """
    fewest_missing: Sequence[str] = _REQUIRED
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            keys = {column_key(name).strip('"') for name in line.split(separator)}
            missing = [name for name in _REQUIRED if column_key(name) not in keys]
            if not missing:
                return index, separator
            fewest_missing = min(fewest_missing, missing, key=len)
    raise InputError(
        f"The table has no column {' or '.join(map(repr, fewest_missing))}. It needs a header that names "
        f"image, text and patient_id, separated by commas, semicolons, tabs or bars, in its first "
        f"{_HEADER_WITHIN} lines."
    )


def _rows(lines: Iterable[str], separator: str, first_number: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, numbered as a spreadsheet shows them."""
    number = first_number
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True):
            if any(map(str.strip, row)):
                yield number, row
            number += 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(f"Row {number}: a cell is too long. Shorten it, or close its quote.") from None
        raise InputError(
            f"Row {number}: a quoted cell is not closed, or goes on after its closing quote. "
            'Put the whole cell in double quotes, and write a quote inside it as "".'
        ) from None


def _check_distinct(header: Sequence[str]) -> None:
    seen: set[str] = set()
    for name in filter(None, header):
        if name in seen or (column_key(name) == "image" and "image" in map(column_key, seen)):
            raise InputError(f"The table has two columns called {name!r}. Rename one.")
        seen.add(name)
