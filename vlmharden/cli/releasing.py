"""The commands that make a release and measure a model."""

import sys
from pathlib import Path
from typing import Any, NoReturn

import click

import vlmharden
from vlmharden.cli import options
from vlmharden.cli.exits import EXIT_FAILED, EXIT_INCONCLUSIVE, EXIT_OK


@click.command()
@options.together(options.out, options.push_to, options.mitigations, options.auditing)
def demo(out: Path, **choices: Any) -> None:
    """Run a whole release on synthetic data, with no download."""
    _finish(vlmharden.run_demo(out, **choices), out, choices["push_to"])


@click.command()
@click.argument("model")
@options.together(options.cohort, options.out, options.revision, options.push_to, options.mitigations)
@options.auditing
def release(model: str, cohort: Path, out: Path, **choices: Any) -> None:
    """Audit MODEL, harden it, audit it again and judge it.

    MODEL is a Hub id or a folder.
    """
    _finish(vlmharden.release(model, cohort, out, **choices), out, choices["push_to"])


@click.command()
@click.argument("model", required=False)
@click.option("--cohort", type=options.PATH, help="The images and their reports.")
@click.option("--embeddings", type=options.PATH, metavar="FILE.npz", help="Instead of MODEL and --cohort.")
@options.together(options.out, options.revision, options.auditing)
def audit(model: str | None, cohort: Path | None, out: Path, **choices: Any) -> None:
    """Measure MODEL's linkage and utility, and change nothing."""
    if (model is None, cohort is None) != (choices["embeddings"] is not None,) * 2:
        raise click.UsageError("Give either MODEL with --cohort, or --embeddings alone.")
    _finish(vlmharden.audit(model, cohort, out, **choices), out, None)


def _finish(report: "vlmharden.Report", out: Path, push_to: str | None) -> NoReturn:
    from vlmharden.report.terminal import print_report

    print_report(report)
    click.echo(f"Report: {out / 'report.html'}")
    if push_to is not None:
        click.echo(
            f"Pushed to {push_to}." if report.verdict == "pass" else "Nothing was pushed: only a pass is."
        )
    if report.verdict == "fail":
        sys.exit(EXIT_FAILED)
    sys.exit(EXIT_INCONCLUSIVE if report.verdict == "inconclusive" or report.problems else EXIT_OK)
