"""The splits of a run: the training rows, the held-out rows and each external cohort."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from vlmharden.cohort.cohort import Cohort
from vlmharden.cohort.duplicates import shared_images
from vlmharden.cohort.format import CohortFormat
from vlmharden.cohort.load import load_cohort
from vlmharden.cohort.records import Indices, Records
from vlmharden.cohort.settings import CohortSettings
from vlmharden.cohort.split import Split, check_sizes, split_rows
from vlmharden.errors import InputError
from vlmharden.features.image_files import ImageFiles, sample_rows
from vlmharden.report.schema import TEST, Scalars
from vlmharden.stages.session import Session

TRAIN = "train"


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    cohort: Cohort
    rows: Indices
    opened: ImageFiles | None = None
    """The files of this part's cohort that have been read so far."""

    @cached_property
    def records(self) -> Records:
        return self.cohort.records.take(self.rows)

    @property
    def n_opened(self) -> int:
        return 0 if self.opened is None else int(np.isin(self.rows, self.opened.rows).sum())

    @cached_property
    def files(self) -> ImageFiles:
        if self.opened is not None and self.n_opened == len(self.rows):
            return self.opened.take(self.rows)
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

    def without_skipped(self, *, need_training: bool) -> "Inputs":
        """Takes out the rows that the cohorts have skipped, and brings their counts up to date."""
        parts = {
            name: replace(part, rows=np.setdiff1d(part.rows, list(part.cohort.skipped)))
            for name, part in self.parts.items()
        }
        train = parts[TRAIN].rows if TRAIN in parts else np.arange(0)
        split = Split(train, parts[TEST].rows, str(self.reading[TEST]["split"]))
        check_sizes(parts[TEST].cohort, split, need_training=need_training)
        for name in parts.keys() - {TRAIN, TEST}:
            if parts[name].records.n_studies < 2:
                with naming(name):
                    raise InputError("An audit needs at least 2 studies. Add some, or leave the cohort out.")
        reading = {name: {**notes, **parts[name].cohort.skips.notes} for name, notes in self.reading.items()}
        return Inputs({name: part for name, part in parts.items() if len(part.rows)}, reading)


def read_inputs(session: Session, path: Path, *, need_training: bool) -> Inputs:
    """The checks that take seconds. Of a large cohort's images, `settle_images` opens the rest."""
    cohorts = load_cohorts(session, path, session.settings.cohort)
    inputs = open_images(session, split_cohorts(session, cohorts, need_training=need_training), sample=True)
    return inputs.without_skipped(need_training=need_training)


def load_cohorts(session: Session, path: Path, settings: CohortSettings) -> dict[str, Cohort]:
    """The main cohort under the name of the test split, and the external ones."""
    formats = session.registry.create_all(CohortFormat, session.settings)
    cohorts = {TEST: load_cohort(path, formats, settings)}
    for name, external in session.settings.run.external.items():
        if name in (TRAIN, TEST) or re.search(r"[/\\]|^\s*$", name):
            raise InputError(
                f"An external cohort cannot be named {name!r}. Use a short name, as in NAME=PATH."
            )
        with naming(name):
            cohorts[name] = load_cohort(external, formats, settings, external=True)
    return cohorts


def split_cohorts(session: Session, cohorts: dict[str, Cohort], *, need_training: bool) -> Inputs:
    inputs = split_cohort(session, cohorts[TEST], need_training=need_training)
    for name, cohort in cohorts.items():
        if name != TEST:
            inputs.parts[name] = Part(name, cohort, np.arange(len(cohort)))
            inputs.reading[name] = dict(cohort.notes)
    return inputs


def split_cohort(session: Session, cohort: Cohort, *, need_training: bool) -> Inputs:
    split = split_rows(cohort, session.settings.cohort, need_training=need_training)
    sides = ((TEST, split.test), (TRAIN, split.train))
    parts = {name: Part(name, cohort, rows) for name, rows in sides if len(rows)}
    return Inputs(parts, {TEST: {**cohort.notes, "split": split.rule}})


def open_images(session: Session, inputs: Inputs, *, sample: bool, decode: bool = False) -> Inputs:
    """Reads the image files, and has each cohort skip the faulty ones."""
    parts, reading = dict(inputs.parts), {}
    main_keys = np.array([], np.bytes_)
    for name, notes in inputs.reading.items():
        cohort = parts[name].cohort
        own = [part for part in parts.values() if part.cohort is cohort]
        rows = np.sort(np.concatenate([part.rows for part in own]))
        with naming(name):
            paths = ((row, cohort.images[row]) for row in rows.tolist())
            by_path = ((row, os.path.normpath(path)) for row, path in paths if isinstance(path, Path))
            faults, repeated_paths = shared_images(cohort, by_path)
            cohort.skip(faults)
            session.progress.say(f"Checking the images of {'the cohort' if name == TEST else name}")
            rows = np.setdiff1d(rows, list(cohort.skipped))
            rows = sample_rows(cohort, rows) if sample else rows
            files = ImageFiles(cohort, rows, decode=decode, team=session.team)
            sound = files.take(np.setdiff1d(files.rows, list(cohort.skipped)))
            faults, repeats = shared_images(
                cohort, zip(sound.rows.tolist(), sound.keys.tolist(), strict=True)
            )
            cohort.skip(faults)
        parts |= {part.name: replace(part, opened=files) for part in own}
        reading[name] = {**notes, "repeated_images": max(repeats, repeated_paths)}
        if n_dicom := int(sound.is_dicom.sum()):
            reading[name] |= {"dicom_images": n_dicom, "dicom_rule": cohort.dicom}
        if name == TEST:
            main_keys = sound.keys
        else:
            reading[name]["images_also_in_main_cohort"] = int(np.isin(sound.keys, main_keys).sum())
    return Inputs(parts, reading)


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Says which external cohort a message's row number belongs to."""
    try:
        yield
    except InputError as error:
        if part in (TRAIN, TEST):
            raise
        raise InputError(f"External cohort {part}: {error}") from error
