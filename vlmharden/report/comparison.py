"""`comparison.json`, and its table and plot."""

import base64
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from jinja2 import Environment, PackageLoader
from pydantic import Field

from vlmharden.report.schema import TEST, Figure, Record, Report, Stage
from vlmharden.report.wording import percent

FILES = ("comparison.json", "comparison.html", "comparison.png")
HEADER = (
    "Candidate",
    "Epsilon",
    "Cosine",
    "Strongest",
    "With weights",
    "Probe",
    "Zero-shot",
    "Text",
    "Outputs",
    "Weights",
)
LEGEND = (
    "Cosine, Strongest and With weights: Recall@1 of that attacker on the test cohort. "
    "Probe, Zero-shot and Text: AUROC. Outputs and Weights: the verdict under that threat."
)
_UTILITY = {"probe-auroc": "Probe", "zero-shot-auroc": "Zero-shot", "text-auroc": "Text"}


class Entry(Record):
    name: str
    report: Report


class Comparison(Record):
    schema_version: Literal[1] = Field(1, alias="schema")
    candidates: list[Entry]

    @classmethod
    def read(cls, path: str | Path) -> Self:
        return cls.model_validate_json(Path(path).read_bytes())

    def rows(self) -> list[list[str]]:
        """The original, then each candidate, under `HEADER`."""
        rows = [["original", "", *_cells(self.candidates[0].report, "before"), "", ""]]
        for entry in self.candidates:
            privacy, verdicts = entry.report.privacy, entry.report.verdicts
            epsilon = "none" if privacy is None or privacy.epsilon is None else f"{privacy.epsilon:.3g}"
            rows.append(
                [
                    entry.name,
                    epsilon,
                    *_cells(entry.report, "after"),
                    verdicts["outputs"],
                    verdicts["weights"],
                ]
            )
        return rows

    def notes(self) -> list[str]:
        last = self.candidates[-1].report
        notes = [
            LEGEND,
            *dict.fromkeys(problem for entry in self.candidates for problem in entry.report.problems),
        ]
        if before := last.linkage[TEST].before:
            notes.append(
                f"The pool holds {before.params['pool']:,} reports; chance is {percent(before.chance or 0)}."
            )
        if last.privacy and (composed := last.privacy.composed):
            notes.append(f"The {composed.runs:,} DP runs so far compose to epsilon {composed.epsilon:.3g}.")
        return [*notes, *(["Synthetic data."] if last.synthetic else [])]


def write_comparison(comparison: Comparison, folder: Path) -> None:
    record, page, plot = (folder / name for name in FILES)
    _plot(comparison, plot)
    template = Environment(loader=PackageLoader("vlmharden.report"), autoescape=True).get_template(
        "comparison.html"
    )
    picture = base64.b64encode(plot.read_bytes()).decode()
    page.write_text(template.render(header=HEADER, comparison=comparison, picture=picture), "utf-8")
    record.write_text(comparison.model_dump_json(indent=1), "utf-8")


def _find(report: Report, audit: str, metric: str, stage: Stage, **params: object) -> Figure | None:
    with suppress(KeyError):
        return report.find(audit, metric, stage, TEST, **params)
    return None


def _cells(report: Report, stage: Stage) -> list[str]:
    linkage = report.linkage[TEST]
    strongest = getattr(linkage, stage)
    figures = [
        _find(report, "retrieval", "recall@1", stage, pool=strongest and strongest.params["pool"]),
        strongest,
        linkage.with_weights if stage == "after" else None,
        *(_find(report, "utility", metric, stage) for metric in _UTILITY),
    ]
    return [percent(figure.value) if figure else "" for figure in figures]


def _plot(comparison: Comparison, path: Path) -> None:
    from matplotlib.figure import Figure as Plot
    from matplotlib.ticker import PercentFormatter

    plot = Plot(figsize=(11, 4.2 + 0.1 * len(comparison.candidates)), layout="constrained")
    points: list[tuple[str, Report, Stage]] = [("original", comparison.candidates[0].report, "before")]
    points += [(entry.name, entry.report, "after") for entry in comparison.candidates]
    handles = {}
    panels = plot.subplots(1, len(_UTILITY), sharey=True)
    for axes, (metric, title) in zip(panels, _UTILITY.items(), strict=True):
        for number, (name, report, stage) in enumerate(points):
            x, y = _find(report, "utility", metric, stage), getattr(report.linkage[TEST], stage)
            if x and y:
                xerr, yerr = ([[f.value - (f.low or 0)], [(f.high or 1) - f.value]] for f in (x, y))
                style = {
                    "color": f"C{(number - 1) % 10}" if number else "black",
                    "marker": "osD^vP*X"[number % 8],
                }
                handles[f"{number}. {name}".replace("$", r"\$")] = axes.errorbar(
                    x.value, y.value, yerr, xerr, **style
                )
        axes.set_xlabel(
            f"{title} AUROC (higher is better)" if axes.has_data() else f"{title} AUROC: not measured"
        )
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Strongest output attacker's Recall@1")
    panels[0].set_ylim(bottom=0)
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    plot.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=3, frameon=False)
    plot.savefig(path, dpi=130)
