"""`vlmharden compare`."""

import sys
from pathlib import Path
from typing import Any

import click

import vlmharden
from vlmharden.cli import options
from vlmharden.cli.exits import EXIT_INCONCLUSIVE


def _candidates(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list["vlmharden.Candidate"]:
    candidates = []
    for text in given:
        chain, *assignments = text.split() or [""]
        names = chain.split("+")
        settings = {}
        for assignment in assignments:
            key, equals, value = assignment.partition("=")
            if not equals:
                raise click.BadParameter(f"expected KEY=VALUE after the name, got {assignment!r}")
            settings[key if "." in key else f"{names[0]}.{key}"] = options.toml_value(value)
        candidates.append(vlmharden.Candidate(names, settings))
    return candidates


@click.command()
@click.argument("model")
@options.together(options.cohort, options.out, options.revision)
@click.option(
    "--try",
    "candidates",
    multiple=True,
    metavar="'NAME[+NAME] [KEY=VALUE]...'",
    callback=_candidates,
    help="A mitigation or a chain, with options of its own. Repeatable.",
)
@click.option("--mitigation", "mitigations", multiple=True, metavar="NAME", help="The same as --try NAME.")
@options.auditing
def compare(model: str, cohort: Path, out: Path, mitigations: tuple[str, ...], **choices: Any) -> None:
    """Try several mitigations on one set of features: by default, every installed one.

    Every DP run spends privacy, and is entered in the ledger.
    """
    from rich.console import Console

    from vlmharden.report.comparison import HEADER
    from vlmharden.report.terminal import table

    comparison = vlmharden.compare(model, cohort, out, mitigations=mitigations or None, **choices)
    Console().print(table("Mitigations compared", HEADER, comparison.rows()))
    click.echo("\n".join([*comparison.notes(), f"Table and plot: {out / 'comparison.html'}"]))
    if any(entry.report.problems for entry in comparison.candidates):
        sys.exit(EXIT_INCONCLUSIVE)
