"""An average can hide the patients whom an unusual mix of findings singles out."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from vlmharden import Audit, AuditContext, Measurement, NotApplicable, Options, Pool, Register, hookimpl

MIN_PATIENTS = 11  # A published figure about fewer could point to them.


class RareFindingsOptions(Options):
    max_share: float = Field(0.05, gt=0, le=1)
    """A mix of findings is rare if at most this share of studies has it."""


class RareFindings(Audit):
    """Cosine search's Recall@1 for images with a rare mix of findings."""

    name = "rare-findings"
    options: RareFindingsOptions

    def run(self, context: AuditContext) -> Iterator[Measurement]:
        records, pool = context.test.records, context.gate_pool
        if not records.label_names:
            raise NotApplicable("the cohort has no labels")
        _, mix = np.unique(records.labels[records.first_rows] == 1, axis=0, return_inverse=True)
        share = np.bincount(mix)[mix] / records.n_studies
        rare = share[records.study] <= self.options.max_share
        if len(np.unique(records.patient[rare])) < MIN_PATIENTS:
            raise NotApplicable(f"fewer than {MIN_PATIENTS} patients have a rare mix of findings")

        hits = Pool.random(context.test.rivals, pool).recall(1)
        yield Measurement.rate(
            "recall@1", hits[rare], records.patient[rare], params={"pool": pool}, chance=1 / pool
        )


@hookimpl
def register_audits(register: Register) -> None:
    register(RareFindings)
