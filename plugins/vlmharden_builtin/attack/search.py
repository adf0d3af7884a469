"""Choosing an attack on training rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlmharden import (
    AuditContext,
    NotApplicable,
    Pairs,
    Records,
    count_rivals,
    distinct_rows,
)
from vlmharden_builtin.attack.space import CORRECTIONS, FIRST_GUESS, Hubs, Space

Rows = NDArray[np.int64]
TUNING_STUDIES = 1000
LEAST_STUDIES = 20


@dataclass(frozen=True, eq=False)
class Sample:
    """What an attacker holds of some studies: a vector per image and per distinct report."""

    images: Tensor
    reports: Tensor
    column: Tensor
    """Each study's row in `reports`."""
    records: Records

    @classmethod
    def of(cls, records: Records, images: Tensor, texts: Tensor) -> Self:
        """From one image vector and one text vector per row."""
        reports = texts[records.first_rows]
        first, column = distinct_rows(reports)
        return cls(images, reports[first], torch.from_numpy(column).to(images.device), records)

    @classmethod
    def of_outputs(cls, pairs: Pairs, rows: Rows | None = None) -> Self:
        if rows is None:
            return cls.of(pairs.records, pairs.image.embeddings, pairs.text.embeddings)
        return cls.of(pairs.records.take(rows), pairs.image.embed(rows), pairs.text.embed(rows))


@dataclass(frozen=True, eq=False)
class Recipe:
    describe: str
    project: Callable[[Sample], Space]
    hubs: Hubs = FIRST_GUESS
    score: float = 0.0
    """The mean reciprocal rank on the tuning rows."""


class Tuner:
    """Scores recipes on training rows that none of them was fitted on."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample

    def best(self, recipes: Iterable[Recipe]) -> Recipe:
        """Ties go to the earliest."""
        return max((self._scored(r, r.project(self._sample)) for r in recipes), key=lambda r: r.score)

    def best_correction(self, recipe: Recipe) -> Recipe:
        space = recipe.project(self._sample)
        return max((self._scored(replace(recipe, hubs=h), space) for h in CORRECTIONS), key=lambda r: r.score)

    def _scored(self, recipe: Recipe, space: Space) -> Recipe:
        space = space.with_bias(recipe.hubs.bias(space))
        rivals = count_rivals(space.queries, space.by_study(), self._sample.records.study)
        return replace(recipe, score=float(np.mean(1 / (1 + rivals.above.sum(1) + rivals.tied.sum(1) / 2))))


def divide_training(context: AuditContext) -> tuple[Rows, Rows]:
    """Rows to tune on, and rows that may be known, with no patient among both.

    A third of the studies, up to 1,000, go to tuning with all their images. A known study has one image.
    """
    records = context.train.records
    turn = np.random.default_rng(context.settings.run.seed).permutation(records.n_patients)
    rows = records.first_rows[np.argsort(turn[records.patient[records.first_rows]], kind="stable")]
    tuning = rows[: min(TUNING_STUDIES, len(rows) // 3)]
    rest = rows[~np.isin(records.patient[rows], records.patient[tuning])]
    if min(len(tuning), len(rest)) < LEAST_STUDIES:
        raise NotApplicable(f"it needs at least {3 * LEAST_STUDIES} training studies, of several patients")
    tuning = np.flatnonzero(np.isin(records.study, records.study[tuning]))
    return tuning, np.random.default_rng(context.settings.run.seed).permutation(rest)
