"""The commands that fill, list and clear the feature cache."""

import os
from pathlib import Path
from typing import Any

import click

import vlmharden
from vlmharden.cli import options


@click.command()
@click.argument("model")
@options.together(options.cohort, options.revision, options.cohorts, options.compute, options.settings)
def embed(model: str, cohort: Path, **choices: Any) -> None:
    """Fill the feature cache, so that an audit or a release runs no backbone on the cohort.

    MODEL is a Hub id or a folder. Under `torchrun ... -m vlmharden embed`, the processes share the work.
    """
    done = vlmharden.embed(model, cohort, **choices)
    if os.environ.get("RANK", "0") == "0":
        skipped = f", {done.skipped:,} skipped" if done.skipped else ""
        click.echo(
            f"{done.pairs:,} pairs are cached ({done.new_images:,} images and {done.new_texts:,} reports "
            f"are new{skipped})."
        )
        click.echo(f"Cache: {done.cache}")


@click.command()
@click.option("--clear", is_flag=True, help="Delete the features. The privacy ledger is kept.")
@click.option("--cache", "folder", type=options.PATH, metavar="DIR", help="Where backbone features are kept.")
@click.option("--config", type=options.PATH, metavar="FILE", help="A TOML file of settings, for run.cache.")
@options.plugins
def cache(clear: bool, folder: Path | None, config: Path | None, plugins: tuple[Path, ...]) -> None:
    """List the feature cache, or clear it."""
    from vlmharden.features.folders import cache_folder

    if config is not None:  # Only then are the plugins needed, which take seconds to load.
        from vlmharden.stages.session import Session

        folder = Session(config=config, cache=folder, device="cpu", plugins=plugins).cache
    towers = vlmharden.clear_cache(folder) if clear else vlmharden.list_cache(folder)
    for tower in towers:
        size = f"{tower.bytes / 1e6:,.1f} MB"
        click.echo(f"{tower.name:<50}{tower.inputs:>11,} inputs{size:>13}  {tower.changed:%Y-%m-%d %H:%M}")
    total = f"{sum(tower.inputs for tower in towers):,} inputs, {sum(t.bytes for t in towers) / 1e6:,.1f} MB"
    click.echo(f"{'Cleared' if clear else 'Cache'}: {cache_folder(folder)} ({total})")
