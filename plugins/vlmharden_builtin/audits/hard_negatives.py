"""The paper's setting B."""

from collections.abc import Iterator
from dataclasses import replace

from pydantic import Field

from vlmharden import Audit, AuditContext, Measurement, NotApplicable, Options, Pool, Records, paper_metrics

PAPERS_POOL = 10_000


class HardNegativesOptions(Options):
    pool: int | None = Field(None, ge=2)
    """Pool size. By default 10,000 or a quarter of the reports, whichever is smaller."""

    def pool_for(self, records: Records) -> int:
        if not records.label_names:
            raise NotApplicable("the cohort has no labels: name its label columns in cohort.labels")
        size = self.pool or max(min(PAPERS_POOL, records.n_studies // 4), 2)
        if size > records.n_studies:
            raise NotApplicable(f"a pool of {size:,} cannot be filled from {records.n_studies:,} reports")
        return size


class HardNegatives(Audit):
    """Cosine search among the reports whose labels are nearest to the image's own."""

    name = "hard-negatives"
    options: HardNegativesOptions

    def run(self, context: AuditContext) -> Iterator[Measurement]:
        size = self.options.pool_for(context.test.records)
        found = paper_metrics(Pool.nearest(context.test.rivals, size), context.test.records.patient)
        return (replace(each, details={"negatives": "hard"}) for each in found)
