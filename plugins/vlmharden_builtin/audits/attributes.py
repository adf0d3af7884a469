"""De-identified data often keep sex, age and view, which narrow the search."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from vlmharden import Audit, AuditContext, Links, Measurement, NotApplicable, Records, top_links
from vlmharden_builtin.attack.space import Space
from vlmharden_builtin.attack.strongest import attackers
from vlmharden_builtin.audits.confident_links import ConfidentLinks, ConfidentLinksOptions, precisions

Codes = NDArray[np.int64]


class Attributes(Audit):
    """An attacker who also knows sex, five-year age band and view searches only reports that match."""

    name = "attributes"

    def run(self, context: AuditContext) -> Iterator[Measurement]:
        records = context.test.records
        cell = _cells(records)
        sizes = np.bincount(cell)[cell[records.study]]
        found = {"attributes alone": Links(1 / sizes, -sizes.astype(float))}
        for name, attack in attackers(context).items():
            found[name] = _within_cells(attack.space(), cell, records)

        claims = context.settings.plugins[ConfidentLinks.name]
        assert isinstance(claims, ConfidentLinksOptions)
        chance = 1 / records.n_studies
        for name, links in found.items():
            params: dict[str, int | str] = {"attacker": name, "pool": records.n_studies}
            yield Measurement.rate("recall@1", links.correct, records.patient, params=params, chance=chance)
            yield from precisions("precision", links, claims.links, records, params, chance)

        members = np.unique(np.c_[cell, records.patient[records.first_rows]], axis=0)
        alone = members[np.bincount(members[:, 0])[members[:, 0]] == 1, 1]
        singled_out = np.isin(everyone := np.arange(records.n_patients), alone)
        yield Measurement.rate(
            "singled-out", singled_out, everyone, details={"patients": int(singled_out.sum())}
        )


def age_bands(ages: NDArray[np.str_], years: int) -> NDArray[np.str_]:
    distinct, place = np.unique(ages, return_inverse=True)
    starts = [int(age) // years * years if age else None for age in distinct]
    return np.array(["" if start is None else f"{start} to {start + years - 1}" for start in starts])[place]


def _cells(records: Records) -> Codes:
    """By study. A missing value is a value like any other: the attacker sees that it is missing."""
    known = {name: values for name, values in records.attributes.items() if (values != "").any()}
    columns = []
    if "sex" in known:
        columns.append(known["sex"][records.first_rows])
    if "age" in known:
        columns.append(age_bands(known["age"], 5)[records.first_rows])
    if "view" in known:
        views: list[set[str]] = [set() for _ in range(records.n_studies)]
        for study, view in zip(records.study, known["view"], strict=True):
            views[study].add(view)
        columns.append(np.array(["|".join(sorted(each)) for each in views]))
    if not columns:
        raise NotApplicable("the cohort has none of the columns sex, age and view")
    codes = [np.unique(column, return_inverse=True)[1] for column in columns]
    return np.unique(np.stack(codes, 1), axis=0, return_inverse=True)[1]


def _within_cells(space: Space, cell: Codes, records: Records) -> Links:
    links = Links(np.empty(len(records)), np.empty(len(records)))
    cell_of_row = cell[records.study]
    for code in range(cell.max() + 1):
        studies, rows = np.flatnonzero(cell == code), np.flatnonzero(cell_of_row == code)
        truth = np.searchsorted(studies, records.study[rows])
        reports = space.reports[space.column[studies]]
        links.correct[rows], links.margin[rows] = top_links(space.queries[rows], reports, truth)
    return links
