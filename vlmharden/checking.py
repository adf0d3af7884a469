"""The `check` verb: what a cohort holds and what is wrong with it, with no model."""

from pathlib import Path
from typing import Unpack

import numpy as np

from vlmharden.cohort.cohort import Cohort
from vlmharden.errors import InputError
from vlmharden.report.schema import Record, Scalars
from vlmharden.stages.inputs import Inputs, Part, load_cohorts, naming, open_images, split_cohorts
from vlmharden.stages.session import Choices, PathLike, Session


class SplitCounts(Record):
    images: int
    studies: int
    patients: int
    opened_images: int
    """How many of the images were decoded."""
    studies_sharing_text: int
    """Studies whose report is word for word another study's."""
    positives: dict[str, int]
    """Images by label."""


class CohortCheck(Record):
    cohorts: dict[str, SplitCounts]
    """`test`, `train` and each external cohort, as `release` would split them."""
    reading: dict[str, Scalars]
    """As in the report: the rules, and the rows excluded or skipped, by reason."""
    audit_only: str | None
    """Why the cohort will do for `audit` but not for `release`, if so."""


def check(cohort: PathLike, *, all_images: bool = False, **choices: Unpack[Choices]) -> CohortCheck:
    """Count what `cohort` holds, or raise `InputError` for what would stop a run.

    Of a large cohort's images a sample is decoded, unless `all_images` is set.
    """
    session = Session(**choices)
    settings = session.settings.cohort
    # Carrying on past unreadable rows lets one message list every kind.
    cohorts = load_cohorts(session, Path(cohort), settings.model_copy(update={"max_skipped": 1}))
    try:
        inputs, audit_only = _split(session, cohorts)
        inputs = open_images(session, inputs, sample=not all_images, decode=True)
    finally:
        for name, loaded in cohorts.items():
            with naming(name):
                loaded.skips.enforce(settings.max_skipped)
    inputs = inputs.without_skipped(need_training=audit_only is None)
    counts = {name: _count(part) for name, part in inputs.parts.items()}
    return CohortCheck(cohorts=counts, reading=inputs.reading, audit_only=audit_only)


def _split(session: Session, cohorts: dict[str, Cohort]) -> tuple[Inputs, str | None]:
    try:
        return split_cohorts(session, cohorts, need_training=True), None
    except InputError as error:
        return split_cohorts(session, cohorts, need_training=False), str(error)


def _count(part: Part) -> SplitCounts:
    records = part.records
    assert records.texts is not None
    copies = np.unique(records.texts[records.first_rows], return_counts=True)[1]
    return SplitCounts(
        images=len(records),
        studies=records.n_studies,
        patients=records.n_patients,
        opened_images=part.n_opened,
        studies_sharing_text=int(copies[copies > 1].sum()),
        positives=dict(zip(records.label_names, (records.labels == 1).sum(axis=0).tolist(), strict=True)),
    )
