"""The splits of a run: the training rows, the held-out rows and each external cohort."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from vlmharden.cohort.cohort import Cohort
from vlmharden.cohort.format import CohortFormat
from vlmharden.cohort.load import load_cohort
from vlmharden.cohort.records import Indices, Records
from vlmharden.cohort.split import split_rows
from vlmharden.errors import InputError
from vlmharden.features.image_files import ImageFiles
from vlmharden.report.schema import TEST, Scalars
from vlmharden.stages.session import Session

TRAIN = "train"


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    cohort: Cohort
    rows: Indices

    @cached_property
    def records(self) -> Records:
        return self.cohort.records.take(self.rows)

    @cached_property
    def files(self) -> ImageFiles:
        with naming(self.name):
            return ImageFiles(self.cohort, self.rows)


@dataclass(frozen=True, eq=False)
class Inputs:
    parts: dict[str, Part]
    """The test rows first. `train` is absent if there are no training rows."""
    reading: dict[str, Scalars]

    @property
    def audited(self) -> list[Part]:
        return [part for name, part in self.parts.items() if name != TRAIN]


def read_inputs(session: Session, path: Path, *, need_training: bool) -> Inputs:
    formats = session.registry.create_all(CohortFormat, session.settings)
    inputs = split_cohort(
        session, load_cohort(path, formats, session.settings.cohort), need_training=need_training
    )
    for name, external in session.settings.run.external.items():
        if name in (TRAIN, TEST) or re.search(r"[/\\]|^\s*$", name):
            raise InputError(
                f"An external cohort cannot be named {name!r}. Use a short name, as in NAME=PATH."
            )
        with naming(name):
            cohort = load_cohort(external, formats, session.settings.cohort, external=True)
            if cohort.records.n_studies < 2:
                raise InputError("An audit needs at least 2 studies. Add some, or leave the cohort out.")
        inputs.parts[name] = Part(name, cohort, np.arange(len(cohort)))
        inputs.reading[name] = dict(cohort.notes)
    return inputs


def split_cohort(session: Session, cohort: Cohort, *, need_training: bool) -> Inputs:
    split = split_rows(cohort, session.settings.cohort, need_training=need_training)
    sides = ((TEST, split.test), (TRAIN, split.train))
    parts = {name: Part(name, cohort, rows) for name, rows in sides if len(rows)}
    return Inputs(parts, {TEST: {**cohort.notes, "split": split.rule}})


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Says which external cohort a message's row number belongs to."""
    try:
        yield
    except InputError as error:
        if part in (TRAIN, TEST):
            raise
        raise InputError(f"External cohort {part}: {error}") from error
