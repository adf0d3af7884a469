"""The command that fetches a checkpoint for use with no network."""

from pathlib import Path
from typing import Any

import click

import vlmharden
from vlmharden.cli import options


@click.command()
@click.argument("model")
@click.option("--out", type=options.PATH, required=True, metavar="DIR", help="A new folder for the model.")
@options.together(options.revision, options.settings)
def pull(model: str, out: Path, **choices: Any) -> None:
    """Collect MODEL and the public encoders into a folder that works with no network.

    MODEL is a Hub id, or a folder that still needs files from another repository.
    """
    origin = vlmharden.pull(model, out, **choices)
    for each in (origin, *origin.companions):
        if each.commit:
            click.echo(f"{each.repo_id} at commit {each.commit}")
    click.echo(f"Model: {out}")
