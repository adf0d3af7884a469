"""The command that checks a cohort."""

from pathlib import Path
from typing import Any

import click

import vlmharden
from vlmharden.cli import options


@click.command()
@options.together(options.cohort, options.cohorts)
@click.option("--all-images", is_flag=True, help="Decode every image, however large the cohort.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@options.settings
def check(cohort: Path, as_json: bool, **choices: Any) -> None:
    """Count a cohort's images, studies and patients, and find its faults, with no model."""
    result = vlmharden.check(cohort, **choices)
    if as_json:
        click.echo(result.model_dump_json(indent=1))
    else:
        _print(result)


def _print(result: "vlmharden.CohortCheck") -> None:
    from rich.console import Console

    from vlmharden.report.terminal import table

    console = Console(markup=False, highlight=False, emoji=False)
    splits = result.cohorts.values()
    rows = [
        [_words(name), *(_value(getattr(split, name)) for split in splits)]
        for name in ("images", "studies", "patients", "studies_sharing_text")
    ]
    for label in dict.fromkeys(label for split in splits for label in split.positives):
        rows.append([f"Images with {label}", *(_value(split.positives.get(label, "")) for split in splits)])
    console.print(table("Counts", ["", *result.cohorts], rows))
    for name, notes in result.reading.items():
        rows = [[_words(key), _value(value)] for key, value in notes.items()]
        console.print(table(f"How {'the cohort' if name == 'test' else name} was read", ["", ""], rows))

    lines = [f"{name} has no labels." for name, split in result.cohorts.items() if not split.positives]
    if lines:
        lines.append("Hard negatives and utility need labels: name the columns in cohort.labels.")
    if result.audit_only:
        lines.append(f"This cohort will do for audit, but not for release. {result.audit_only}")
    opened, images = sum(split.opened_images for split in splits), sum(split.images for split in splits)
    sample = "; --all-images decodes the rest" if opened < images else ""
    lines.append(f"The cohort can be read. Decoded {opened:,} of {images:,} images{sample}.")
    for line in lines:
        console.print(line, soft_wrap=True)


def _words(key: str) -> str:
    return key[0].upper() + key[1:].replace("_", " ")


def _value(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)
