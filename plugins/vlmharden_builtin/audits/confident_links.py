"""An attacker need not link everyone: a few sure links are harm enough."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from vlmharden import Audit, AuditContext, Evidence, Links, Measurement, Options, Records, top_links
from vlmharden_builtin.attack.strongest import attackers


class ConfidentLinksOptions(Options):
    links: tuple[Annotated[int, Field(ge=1)], ...] = Field((10, 100, 1000), min_length=1)
    """How many links the attacker claims."""


class ConfidentLinks(Audit):
    """How many of the attacker's surest links are right, also when half the true reports are absent."""

    name = "confident-links"
    options: ConfidentLinksOptions

    def run(self, context: AuditContext) -> Iterator[Measurement]:
        records = context.test.records
        if too_many := [f"{count:,}" for count in self.options.links if count > len(records)]:
            context.note(
                f"Claims of {', '.join(too_many)} links were left out: there are {len(records):,} images."
            )
        shuffled = np.random.default_rng(context.settings.run.seed).permutation(records.n_studies)
        for name, attack in attackers(context).items():
            space = attack.space()
            for metric, present in (("precision", shuffled), ("open-precision", shuffled[::2])):
                place = np.full(records.n_studies, -1)
                place[present] = np.arange(len(present))
                links = top_links(space.queries, space.by_study()[present], place[records.study])
                chance = float((place[records.study] >= 0).mean()) / len(present)
                params: dict[str, int | str] = {"attacker": name, "pool": len(present)}
                yield from precisions(metric, links, self.options.links, records, params, chance)


def precisions(
    metric: str,
    links: Links,
    counts: Sequence[int],
    records: Records,
    params: Mapping[str, int | str],
    chance: float,
) -> Iterator[Measurement]:
    """Links level with the last one claimed share its place, so that row order changes nothing."""
    for count in sorted({count for count in counts if count <= len(records)}):
        last = np.sort(links.margin)[-count]
        ahead, level = links.margin > last, links.margin == last
        claimed = ahead + level * (count - ahead.sum()) / level.sum()
        totals, weights = (
            np.bincount(records.patient, v).astype(float) for v in (claimed * links.correct, claimed)
        )
        evidence = Evidence(totals, weights, floor=0, ceiling=1, bounds=(0, 1))
        yield Measurement(metric, evidence.mean, {**params, "links": count}, chance, evidence)
