"""How the report's figures and verdict are put into words, once for every view."""

from collections.abc import Iterable
from typing import NamedTuple

from vlmharden.report.schema import Check, Figure, Report


class Row(NamedTuple):
    cohort: str
    audit: str
    figure: str
    queries: str
    chance: str
    before: str
    after: str


class CheckRow(NamedTuple):
    outcome: str
    threat: str
    cohort: str
    name: str
    limit: str
    measured: str


def percent(fraction: float) -> str:
    """Keeps two digits of a small rate, which must never be rounded down to nothing."""
    value = 100 * fraction
    if 0 < abs(value) < 0.1:
        return f"{value:.2g}%"
    return f"{value:.2f}%" if abs(value) < 10 else f"{value:.1f}%"


def verdict_line(report: Report) -> str:
    if report.verdict is None:
        return "UNRELIABLE: these figures cannot be trusted." if report.problems else "Audit finished."
    return {
        "pass": _passed(report),
        "fail": "FAIL: this release broke a limit. Do not publish it.",
        "inconclusive": "INCONCLUSIVE: this release was not shown to meet its limits. Do not publish it.",
    }[report.verdict]


def _passed(report: Report) -> str:
    if report.verdicts["weights"] == "pass":
        return "PASS: fit for serving outputs and for handing out weights."
    figures = [linkage.with_weights for linkage in report.linkage.values() if linkage.with_weights]
    worst = max(figures, key=lambda figure: figure.value, default=None)
    detail = "that attack was not measured"
    if worst:
        detail = (
            f"whoever holds them links {percent(worst.value)} of images in a pool of {worst.params['pool']:,}"
        )
    return f"PASS: fit for serving outputs, not for handing out weights ({detail})."


def figure_rows(figures: Iterable[Figure]) -> list[Row]:
    """One row for each figure, with before beside after."""
    stages: dict[tuple[str, str, str], dict[str, Figure]] = {}
    for figure in figures:
        stages.setdefault((figure.cohort, figure.audit, _title(figure)), {})[figure.stage] = figure
    rows = []
    for key, pair in stages.items():
        first = next(iter(pair.values()))
        queries = "" if first.queries is None else f"{first.queries:,}"
        chance = "" if first.chance is None else percent(first.chance)
        rows.append(Row(*key, queries, chance, _cell(pair.get("before")), _cell(pair.get("after"))))
    return rows


def is_headline(figure: Figure) -> bool:
    """The rest are the same measurements cut more finely."""
    params = figure.params
    finer = (
        figure.metric in ("recall@5", "recall@10", "mrr", "hard-recall@1")
        or params.keys() & {"label", "group"}
        or params.get("attacker") == "cosine"
        or params.get("score") == "cosine"
        or params.get("links", 100) != 100
    )
    return not finer


def check_rows(report: Report) -> list[CheckRow]:
    return [
        CheckRow(check.outcome, check.threat, check.cohort or "", check.name, _limit(check), _measured(check))
        for check in report.checks
    ]


def _title(figure: Figure) -> str:
    params = (
        f"{key} {value:,}" if type(value) is int else f"{key} {value}" for key, value in figure.params.items()
    )
    return ", ".join([figure.metric, *params])


def _cell(figure: Figure | None) -> str:
    if figure is None:
        return "not measured"
    if figure.low is None or figure.high is None:
        return f"{figure.value:.4g}"
    cell = f"{percent(figure.value)} ({percent(figure.low)} to {percent(figure.high)})"
    if figure.ties_as_hits is not None and percent(figure.ties_as_hits) != percent(figure.value):
        cell += f"; {percent(figure.ties_as_hits)} if ties count"
    return cell


def _limit(check: Check) -> str:
    if check.limit is None:
        return "never passes" if check.kind == "control" else "must be measured"
    return {
        "min_reduction": f"excess over chance falls by at least {100 * check.limit:g}%",
        "max": f"at most {100 * check.limit:g}%",
        "min": f"at least {100 * check.limit:g}%",
        "max_loss": f"loss in points at most {100 * check.limit:g}",
        "max_gain": "no gain in points over an outside text encoder",
    }.get(check.kind, f"at most {check.limit:g}")


def _measured(check: Check) -> str:
    def number(value: float) -> str:
        if check.kind == "budget":
            return f"{value:.3g}"
        return f"{100 * value:.2f}" if check.kind in ("max_loss", "max_gain") else percent(value)

    text = "" if check.value is None else number(check.value)
    if check.low is not None and check.high is not None:
        text += f" ({number(check.low)} to {number(check.high)})"
    return "; ".join(part for part in (text, check.reason) if part)
