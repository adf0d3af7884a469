"""The measurements with before beside after, and which of them lead.

Figures are chosen by metric and parameters, so a third party's audit is treated like a built-in one.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from vlmharden.gate.threats import ON_OUTPUTS, summarise
from vlmharden.report import glossary, wording
from vlmharden.report.schema import Figure, Linkage, Report

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_BESIDE_RECALL = ("recall@5", "recall@10", "mrr", "hard-recall@1")


@dataclass(frozen=True)
class Pair:
    before: Figure | None
    after: Figure | None

    @property
    def stages(self) -> list[Figure]:
        return [figure for figure in (self.before, self.after) if figure]

    @property
    def last(self) -> Figure:
        return self.stages[-1]

    @property
    def is_rate(self) -> bool:
        """Without an interval nothing says that a number is a share, so it is shown as it came."""
        return all(
            f.low is not None and f.high is not None and 0 <= f.low <= f.high <= 1 for f in self.stages
        )

    @property
    def chance(self) -> str:
        return "" if self.last.chance is None else self.show(self.last.chance)

    def show(self, value: float) -> str:
        return wording.percent(value) if self.is_rate else wording.number(value)

    def title(self, without: tuple[str, ...] = ()) -> str:
        return ", ".join([self.last.metric, *glossary.parameters(self.last, without)])

    def value(self, figure: Figure | None) -> str:
        return self.show(figure.value) if figure else "not measured"

    def interval(self, figure: Figure | None) -> str:
        if figure is None:
            return ""
        if figure.low is None or figure.high is None:
            return "no interval"
        return f"{self.show(figure.low).rstrip('%')} to {self.show(figure.high)}"

    def ties(self, figure: Figure | None) -> str:
        if (
            figure
            and figure.ties_as_hits is not None
            and self.show(figure.ties_as_hits) != self.value(figure)
        ):
            return f"{self.show(figure.ties_as_hits)} if ties count"
        return ""


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def pairs(report: Report, cohort: str) -> list[Pair]:
    own = (figure for figure in report.measurements if figure.cohort == cohort)
    same = grouped(own, lambda figure: (figure.audit, figure.metric, frozenset(figure.params.items())))
    by_stage = ({figure.stage: figure for figure in figures} for figures in same.values())
    return [Pair(stages.get("before"), stages.get("after")) for stages in by_stage]


def main_pairs(report: Report, cohort: str) -> list[Pair]:
    """A figure is left out only where another of its audit stands for it."""
    metrics = grouped(pairs(report, cohort), lambda pair: (pair.last.audit, pair.last.metric))
    main, pool = [], headline_pool(report, cohort)
    for (audit, metric), chosen in metrics.items():
        if metric in _BESIDE_RECALL and (audit, "recall@1") in metrics:
            continue
        chosen = [p for p in chosen if not p.last.params.keys() & {"label", "group"}] or chosen
        chosen = [
            p for p in chosen if "cosine" not in map(p.last.params.get, ("attacker", "score"))
        ] or chosen
        chosen = [p for p in chosen if p.last.params.get("links") == 100] or chosen
        main += _most_linked(chosen, pool) if metric == "recall@1" else chosen
    return main


def _most_linked(chosen: list[Pair], pool: int | None) -> list[Pair]:
    """Among subgroups, or numbers of known pairs. A series of pools is kept, and a mere second one is not."""
    if len({pair.last.params.get("pool") for pair in chosen}) == 2:
        chosen = [pair for pair in chosen if pair.last.params.get("pool") == pool] or chosen

    def rest(pair: Pair) -> Hashable:
        return frozenset(item for item in pair.last.params.items() if item[0] not in ("by", "group", "known"))

    return [max(rivals, key=lambda pair: pair.last.value) for rivals in grouped(chosen, rest).values()]


def headline(report: Report, cohort: str) -> Linkage:
    """The gate's figures or, for an audit that left out the gate's pool, those of its smallest."""
    linkage = report.linkage[cohort]
    pools = [
        pool
        for figure in report.measurements
        if figure.cohort == cohort and type(pool := figure.params.get("pool")) is int
        if any(attacker.made(figure, pool) for attacker in ON_OUTPUTS)
    ]
    return linkage if linkage.before or not pools else summarise(report.measurements, cohort, min(pools))


def headline_pool(report: Report, cohort: str) -> int | None:
    linkage = headline(report, cohort)
    figure = linkage.before or linkage.after
    return int(figure.params["pool"]) if figure else None


def headline_sentence(report: Report, cohort: str) -> str:
    linkage = headline(report, cohort)
    before, after = linkage.before, linkage.after
    if before is None:
        return (
            f"Linkage was not measured on {wording.cohort_name(cohort)}. That does not mean that it is low."
        )
    sentence = f"Of 1,000 X-rays, {wording.linked(before)} were linked to their report"
    if report.verdict:
        sentence += (
            f" before and {wording.linked(after)} after" if after else " before (after was not measured)"
        )
    return f"{sentence}, against {wording.per_thousand(before.chance or 0)} by guessing."


def headline_basis(report: Report, cohort: str) -> str:
    counts, linkage = report.cohorts[cohort], headline(report, cohort)
    sentence = (
        f"Measured on {wording.cohort_name(cohort)}: {wording.plural(counts.images, 'image')} of "
        f"{wording.plural(counts.patients, 'patient')}."
    )
    if last := linkage.after or linkage.before:
        sentence += (
            f" Strongest attacker with only the outputs, choosing among {last.params['pool']:,} reports."
        )
        ties = wording.per_thousand(last.ties_as_hits or last.value)
        if ties != wording.per_thousand(last.value):
            sentence += f" If tied reports count as linked: {ties}{' after' if linkage.after else ''}."
    return sentence
