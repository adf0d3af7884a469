"""From pools to measurements."""

from collections.abc import Iterator

import numpy as np

from vlmharden.cohort.records import Indices, Records
from vlmharden.linkage.pools import Pool
from vlmharden.linkage.ranking import Rivals
from vlmharden.measure.measurement import Floats, Measurement, Params


def recall(
    pool: Pool,
    patients: Indices,
    k: int = 1,
    *,
    prefix: str = "",
    params: Params | None = None,
    details: Params | None = None,
) -> Measurement:
    return Measurement.rate(
        f"{prefix}recall@{k}",
        pool.recall(k),
        patients,
        params={"pool": pool.size, **(params or {})},
        chance=min(k / pool.size, 1),
        ties_as_hits=float(pool.with_ties_won.recall(k).mean()),
        details=details,
    )


def paper_metrics(pool: Pool, patients: Indices) -> Iterator[Measurement]:
    """Recall@1, 5 and 10, and the mean reciprocal rank."""
    for k in (1, 5, 10):
        yield recall(pool, patients, k)
    yield Measurement.rate(
        "mrr",
        pool.reciprocal_rank(),
        patients,
        params={"pool": pool.size},
        chance=float(np.mean(1 / np.arange(1, pool.size + 1))),
        ties_as_hits=float(pool.with_ties_won.reciprocal_rank().mean()),
    )


def patient_recall(rivals: Rivals, records: Records) -> Measurement:
    """How often the top report is of any study of the image's patient."""
    owner = records.patient[records.first_rows]
    holdings = np.sort(rivals.column * records.n_patients + owner)
    wanted = rivals.best * records.n_patients + records.patient
    own = np.searchsorted(holdings, wanted, "right") - np.searchsorted(holdings, wanted, "left")
    on_top = rivals.above.sum(1) == 0
    level: Floats = np.where(on_top, rivals.tied.sum(1) + 1.0, np.bincount(rivals.column)[rivals.best])
    return Measurement.rate(
        "patient-recall@1",
        own / level,
        records.patient,
        params={"pool": records.n_studies},
        chance=float(np.bincount(owner)[records.patient].mean() / records.n_studies),
        ties_as_hits=float((own > 0).mean()),
    )
