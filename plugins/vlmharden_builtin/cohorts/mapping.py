"""From a table's own column names to the cohort's. A name is never guessed, and a near miss never ignored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import Field, field_validator

from vlmharden import COLUMN_NAMES, InputError, Options, column_key, resembles
from vlmharden_builtin.cohorts.sheets import Wanted

_TEXTS = ("text", "findings", "impression")


class MappingOptions(Options):
    columns: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The table's name for each column, as in `patient_id = "MRN"`. Of a list, the first that it has.
    "" says that the table has no such column."""
    encoding: str = "utf-8-sig"
    """The table's text encoding, such as "cp1252" or "utf-16". By default UTF-8, with or without a BOM."""

    @field_validator("columns", mode="before")
    @classmethod
    def _lists_of_names(cls, columns: object) -> object:
        if not isinstance(columns, Mapping):
            return columns
        if unknown := [name for name in columns if name not in COLUMN_NAMES]:
            raise ValueError(f"{unknown[0]!r} is not one of {', '.join(COLUMN_NAMES)}")
        return {name: [own] if isinstance(own, str) else own for name, own in columns.items()}


@dataclass(frozen=True)
class ColumnMap:
    section: str
    given: Mapping[str, Sequence[str]]

    @property
    def wanted(self) -> Wanted:
        required = {
            "image": self._names("image"),
            "text": [own for name in _TEXTS for own in self._names(name)],
            "patient_id": self._names("patient_id"),
        }
        return Wanted(
            {name: list(filter(None, own)) or [name] for name, own in required.items()}, self.section
        )

    def resolve(self, header: Sequence[str], supplied: Sequence[str] = ()) -> dict[str, str]:
        """The table's column for each of the cohort's. `supplied` are those that come from elsewhere."""
        found: dict[str, str] = {}
        for name in COLUMN_NAMES:
            for own in filter(None, self._names(name)):
                matches = [column for column in header if column_key(column) == column_key(own)]
                if len(matches) > 1:
                    raise InputError(
                        f"Columns {matches[0]!r} and {matches[1]!r} both mean {name!r}. Rename one."
                    )
                if matches:
                    found[name] = matches[0]
                    break
            if name in self.given and name not in found and "" not in self.given[name]:
                raise InputError(
                    f"{self.section}.columns.{name} names no column of the table. "
                    f"Its columns are: {', '.join(header)}."
                )
        if "image" not in found:
            raise InputError(f"{self.section}.columns.image is empty. Name the column of the images.")
        self._refuse_near_misses(header, found, supplied)
        return found

    def _names(self, name: str) -> list[str]:
        """The usual name comes last, for an external cohort's table, unless the column is turned off."""
        given = self.given.get(name, ())
        return list(given) if "" in given else [*given, name]

    def _refuse_near_misses(
        self, header: Sequence[str], found: dict[str, str], supplied: Sequence[str]
    ) -> None:
        settled = {None, "findings", "impression", *found, *self.given, *supplied}
        alike = {resembles(own): own for own in reversed(header) if own not in found.values()}
        doubts = [
            f"Column {own!r} looks like {name!r}. Use it with --set '{self.section}.columns.{name}={own}', "
            f"or ignore it with --set {self.section}.columns.{name}="
            for name, own in alike.items()
            if name not in settled
        ]
        if doubts:
            raise InputError("\n".join(doubts))
