"""An average can hide a group that stays exposed."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from vlmharden import Audit, AuditContext, Measurement, NotApplicable, Options, Pool, Records
from vlmharden_builtin.attack.strongest import strongest
from vlmharden_builtin.audits.attributes import age_bands


class SubgroupsOptions(Options):
    min_patients: int = Field(11, ge=11)
    """Smaller groups are neither measured nor named."""


class Subgroups(Audit):
    """The strongest output attacker's Recall@1 by sex, age, view, site, year and finding."""

    name = "subgroups"
    options: SubgroupsOptions

    def run(self, context: AuditContext) -> Iterator[Measurement]:
        records = context.test.records
        groups = list(_groups(records))
        if not groups:
            raise NotApplicable("the cohort has no attributes and no labels")
        hits = Pool.random(strongest(context).rivals, context.gate_pool).recall(1)
        suppressed = 0
        for by, group, rows in groups:
            if len(np.unique(records.patient[rows])) < self.options.min_patients:
                suppressed += 1
                continue
            params: dict[str, int | str] = {"pool": context.gate_pool, "by": by, "group": group}
            yield Measurement.rate(
                "recall@1", hits[rows], records.patient[rows], params=params, chance=1 / context.gate_pool
            )
        if suppressed:
            context.note(
                f"Groups of fewer than {self.options.min_patients} patients were suppressed: {suppressed:,}."
            )


def _groups(records: Records) -> Iterator[tuple[str, str, NDArray[np.int64]]]:
    for name, given in records.attributes.items():
        values = age_bands(given, 20) if name == "age" else given
        order = np.argsort(values, kind="stable")
        distinct, starts = np.unique(values[order], return_index=True)
        for value, rows in zip(distinct, np.split(order, starts[1:]), strict=True):
            if value:
                yield name, str(value), rows
    for name, column in zip(records.label_names, records.labels.T, strict=True):
        yield "finding", name, np.flatnonzero(column == 1)
