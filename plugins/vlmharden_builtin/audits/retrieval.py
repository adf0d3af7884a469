"""The paper's setting A."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from vlmharden import Audit, AuditContext, Measurement, Options, Pool, paper_metrics, patient_recall


class RetrievalOptions(Options):
    pools: tuple[Annotated[int, Field(ge=2)], ...] = (100, 1000, 10000)
    """Pool sizes. The full pool is always added, and in a release the gate's."""


class Retrieval(Audit):
    """Cosine search for each image's report among reports drawn at random."""

    name = "retrieval"
    options: RetrievalOptions

    def run(self, context: AuditContext) -> Iterator[Measurement]:
        records, rivals = context.test.records, context.test.rivals
        sizes = {*self.options.pools, records.n_studies, *([context.gate_pool] if context.gated else [])}
        for size in sorted(sizes):
            if size > records.n_studies:
                context.note(f"The pool of {size:,} was left out: there are {records.n_studies:,} reports.")
            else:
                found = paper_metrics(Pool.random(rivals, size), records.patient)
                yield from (replace(each, details={"search": "cosine"}) for each in found)
        yield patient_recall(rivals, records)
