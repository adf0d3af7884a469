"""Pairs that trained the backbone teach an attacker little: on them, everything seems to work."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vlmharden import AuditContext, NotApplicable, Pairs, Pool
from vlmharden_builtin.attack.running import Attack, Pools
from vlmharden_builtin.attack.search import Rows, divide_training

_DEVIATIONS = 3


def training_is_memorised(context: AuditContext) -> bool:
    """Whether cosine search does clearly better on training rows. Decided once, on the original model."""
    return context.once("memorised", lambda: _training_gap(context)) > _DEVIATIONS


def _training_gap(context: AuditContext) -> float:
    """In standard errors over patients, at equal pool size."""
    tuning = context.train.take(divide_training(context)[0])
    size = min(tuning.records.n_studies, context.test.records.n_studies)

    def by_patient(pairs: Pairs) -> np.ndarray:
        patient = pairs.records.patient
        return np.bincount(patient, Pool.random(pairs.rivals, size).reciprocal_rank()) / np.bincount(patient)

    seen, unseen = by_patient(tuning), by_patient(context.test)
    error = np.sqrt(seen.var() / len(seen) + unseen.var() / len(unseen))
    chance = np.mean(1 / np.arange(1, size + 1))
    return float((seen.mean() - max(unseen.mean(), chance)) / max(error, 1e-9))


def folds(context: AuditContext) -> list[tuple[AuditContext, Rows]]:
    """For each half of the audited patients: a context that trains on the other half, and its own rows."""
    records = context.test.records
    first = (
        np.random.default_rng(context.settings.run.seed).permutation(records.n_patients)[records.patient] % 2
        == 0
    )
    if first.all():
        raise NotApplicable("it needs several test patients")
    return [
        (
            replace(
                context,
                training=context.test.take(np.flatnonzero(~own)),
                memory=context.once(("fold", i), dict),
            ),
            np.flatnonzero(own),
        )
        for i, own in enumerate((first, ~first))
    ]


def cross_fitted(halves: list[tuple[AuditContext, Rows]], attack: Callable[[AuditContext], Attack]) -> Pools:
    """Each query is scored by the fit that did not see its patient."""
    (one, _), (other, rows) = halves
    first, second = attack(one).pools(one), attack(other).pools(other)
    return {key: pool.with_rows_of(second[key], rows) for key, pool in first.items()}
