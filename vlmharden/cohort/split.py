"""Training and test rows, with no patient among both."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlmharden.cohort.cohort import Cohort
from vlmharden.cohort.records import Indices
from vlmharden.cohort.settings import CohortSettings
from vlmharden.errors import InputError

DEFAULT_TEST_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class Split:
    train: Indices
    test: Indices
    rule: str
    """How the rows were divided, as a sentence for the report."""


def split_rows(cohort: Cohort, settings: CohortSettings, *, need_training: bool) -> Split:
    if settings.test_fraction is not None:
        split = _by_hash(cohort, settings.test_fraction)
    elif cohort.split is not None:
        split = _as_given(cohort.split)
    elif need_training:
        split = _by_hash(cohort, DEFAULT_TEST_FRACTION)
    else:
        split = Split(np.arange(0), np.arange(len(cohort)), "Every row is in the test set.")
    _check_patients(cohort, split)
    check_sizes(cohort, split, need_training=need_training)
    return split


def _by_hash(cohort: Cohort, fraction: float) -> Split:
    # A threshold, not a quota: under DP, adding one patient must not move another across the split.
    held_out = cohort.patient_hashes[cohort.records.patient] < fraction
    rule = f"About {100 * fraction:g}% of patients are held out for testing, by a stable hash of the id."
    return Split(np.flatnonzero(~held_out), np.flatnonzero(held_out), rule)


def _as_given(sides: NDArray[np.str_]) -> Split:
    train, validation, test = (np.flatnonzero(sides == side) for side in ("train", "validation", "test"))
    rule = "The cohort's own split is used"
    if len(validation) and not len(test):
        return Split(train, validation, f"{rule}, with its validation rows as the test set.")
    if len(validation):
        return Split(train, test, f"{rule}; validation rows ({len(validation):,}) are left out.")
    return Split(train, test, f"{rule}.")


def _check_patients(cohort: Cohort, split: Split) -> None:
    patient = cohort.records.patient
    shared, in_train, in_test = np.intersect1d(patient[split.train], patient[split.test], return_indices=True)
    if len(shared):
        rows = cohort.places.name(split.train[in_train[0]], split.test[in_test[0]])
        raise InputError(
            f"{rows} put one patient in both the training and the test set "
            f"(patients in both: {len(shared):,}). Correct the split, or split again with --test-fraction."
        )


def check_sizes(cohort: Cohort, split: Split, *, need_training: bool) -> None:
    n_studies = len(np.unique(cohort.records.study[split.test]))
    if n_studies < 2:
        raise InputError(
            f"An audit needs at least 2 test studies, and there are {n_studies}. {split.rule} "
            "Add patients, or hold more out with --test-fraction."
        )
    if need_training and not len(split.train):
        raise InputError(
            f"There are no training rows. {split.rule} Add patients, or hold fewer out with --test-fraction."
        )
