"""The commands that send a release and check one. Neither loads a model."""

import sys
from pathlib import Path
from typing import Any

import click

import vlmharden
from vlmharden.cli import options
from vlmharden.cli.exits import EXIT_FAILED


@click.command()
@click.argument("folder", type=options.PATH, metavar="DIR")
@click.argument("repo")
@options.access
@click.option("--dry-run", is_flag=True, help="List every file and send nothing. Needs no network.")
def push(folder: Path, repo: str, **choices: Any) -> None:
    """Send a release that passed to a repository, private by default.

    DIR is a release folder or its model folder.
    """
    pushed = vlmharden.push(folder, repo, **choices)
    if pushed.commit is not None:
        click.echo(f"Pushed to {pushed.url} ({pushed.access}) as commit {pushed.commit}")
        return
    click.echo(f"Would push to {pushed.repo_id} ({pushed.access}), from {pushed.folder}:")
    width = max(map(len, pushed.files))
    for name, digest in pushed.files.items():
        click.echo(f"  {name:<{width}} {(pushed.folder / name).stat().st_size:>14,} bytes  {digest}")
    click.echo("Nothing was sent. The token and the repository were not checked.")


@click.command()
@click.argument("release", metavar="DIR_OR_REPO")
@options.revision
def verify(release: str, revision: str | None) -> None:
    """Check that a card, its figures and the weights still belong together.

    DIR_OR_REPO is a release folder, a model folder or a Hub id. Exits 3, naming each file, if any was
    changed, added or removed. Digests detect change; they are not a signature.
    """
    from vlmharden.hub.manifest import phrases

    found = vlmharden.verify(release, revision=revision)
    place = f"{release} at commit {found.commit}" if found.commit else release
    if found.changes or found.manifest is None:
        click.echo("\n  ".join([f"{place} is not what was audited:", *phrases(found.changes)]))
        sys.exit(EXIT_FAILED)
    click.echo(f"{place} is unchanged: its {len(found.files)} model files match their digests.")
    threats = ", ".join(f"{verdict} under `{threat}`" for threat, verdict in found.manifest.verdicts.items())
    click.echo(f"Verdict: {found.manifest.verdict} ({threats})")
    if found.manifest.outdated:
        click.echo(
            "It was judged by vlmharden 0.1.0, against weaker attackers. Release again before relying on it."
        )
