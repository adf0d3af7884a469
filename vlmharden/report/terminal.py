"""The summary that a command prints."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vlmharden.report import wording
from vlmharden.report.schema import Report

_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}


def print_report(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    rows = wording.figure_rows(filter(wording.is_headline, report.measurements))
    for cohort in dict.fromkeys(row.cohort for row in rows):
        counts = report.cohorts[cohort]
        header = ["Audit", "Figure", "Chance", *(["Before", "After"] if report.verdict else ["Measured"])]
        cells = [
            (r.audit, r.figure, r.chance, r.before, r.after)[: len(header)]
            for r in rows
            if r.cohort == cohort
        ]
        title = f"Cohort {cohort}: {counts.images:,} images, {counts.patients:,} patients; 95% intervals"
        console.print(table(title, header, cells))
    if report.checks:
        header = ["Outcome", "Threat", "Cohort", "Figure", "Limit", "Measured"]
        console.print(table("Limits", header, wording.check_rows(report)))

    lines = [
        *(f"Not run on {note.cohort}: {note.audit}, because {note.text}." for note in report.not_run),
        *(f"{note.audit} on {note.cohort}: {note.text}" for note in report.notes),
        *_composed(report),
        *report.problems,
        *(["Synthetic data: these figures describe no real patient or model."] if report.synthetic else []),
    ]
    for line in lines:
        console.print(line, soft_wrap=True)
    colour = _COLOURS.get(report.verdict or ("inconclusive" if report.problems else ""), "")
    console.print(wording.verdict_line(report), style=f"bold {colour}", soft_wrap=True)


def _composed(report: Report) -> Iterator[str]:
    if report.privacy and (composed := report.privacy.composed):
        yield f"Epsilon of the ledger's {composed.runs:,} run(s) on these patients: {composed.epsilon:.3g}."


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    result = Table(title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD)
    for name in header:
        result.add_column(name, overflow="fold")
    for row in rows:
        result.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in row))
    return result
