"""Any table with one row per image."""

from collections.abc import Sequence
from pathlib import Path

from vlmharden import COLUMN_NAMES, CohortFormat, InputError, RawCohort, column_key
from vlmharden_builtin.cohorts.mapping import ColumnMap, MappingOptions
from vlmharden_builtin.cohorts.sheets import NoHeader, Sheet, read_sheet, table_kind

_STANDARD = set(map(column_key, COLUMN_NAMES))


class TableOptions(MappingOptions):
    sheet: str | None = None
    """The sheet of a workbook. By default, the only one that has the columns."""
    images: Path | None = None
    """The folder from which image paths start. By default, the table's."""


class Table(CohortFormat):
    """A CSV, TSV, JSON Lines, Parquet or Excel table, or the folder that holds one."""

    name = "table"
    priority = -2
    options: TableOptions

    def recognises(self, path: Path) -> bool:
        return bool(tables_in(path) if path.is_dir() else table_kind(path))

    def read(self, path: Path) -> RawCohort:
        options, mapping = self.options, ColumnMap(self.name, self.options.columns)
        sheets: dict[Path, Sheet] = {}
        others: list[str] = []
        for table in tables_in(path) if path.is_dir() else [path]:
            try:
                sheets[table] = read_sheet(
                    table, mapping.wanted, encoding=options.encoding, sheet=options.sheet
                )
            except NoHeader as error:
                others.append(str(error))
            if len(sheets) > 1:
                names = ", ".join(found.name for found in sheets)
                raise InputError(f"{path} holds several tables ({names}). Give the one to use as the cohort.")
        if not sheets:
            raise InputError("\n".join(others[:5]))
        table, sheet = sheets.popitem()
        return cohort_of(sheet, mapping, (options.images or table.parent).expanduser())


def cohort_of(sheet: Sheet, mapping: ColumnMap, folder: Path, supplied: Sequence[str] = ()) -> RawCohort:
    found = mapping.resolve(list(sheet.columns), supplied)
    own = found.pop("image")
    folder = folder.absolute()
    images = sheet.embedded.get(own) or [
        folder / cell.strip().replace("\\", "/") for cell in sheet.columns[own]
    ]
    columns = {name: cells for name, cells in sheet.columns.items() if column_key(name) not in _STANDARD}
    columns |= {name: sheet.columns[own] for name, own in found.items()}
    renamed = [f"{name} = {own}" for name, own in found.items() if column_key(name) != column_key(own)]
    return RawCohort(columns, images, sheet.numbers, {"columns": ", ".join(renamed)} if renamed else {})


def tables_in(folder: Path) -> list[Path]:
    """Notes, settings, hidden files and Excel's lock files are not candidates."""
    return sorted(
        path
        for path in folder.iterdir()
        if table_kind(path) and path.suffix.lower() not in (".txt", ".json") and path.name[0] not in ".~"
    )
