"""The commands that help with writing settings and plugins."""

import shlex
from pathlib import Path
from textwrap import fill
from typing import Literal

import click

import vlmharden
from vlmharden.cli import options
from vlmharden.errors import InputError, suggestion


@click.command("plugins")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@options.plugins
def list_plugins(names: tuple[str, ...], plugins: tuple[Path, ...]) -> None:
    """List the plugins with their options, defaults and origins."""
    sections = {section.name: section for section in vlmharden.list_plugins(plugins)}
    for name in names:
        if name not in sections:
            raise InputError(f"There is no plugin {name!r}.{suggestion(name, sections)}")
    for section in (sections[name] for name in names or sections):
        click.echo(f"{click.style(section.name, bold=True)}: {section.role}; from {section.origin}")
        _say(section.summary, 2)
        for option in section.options:
            default = f"= {option.default}" if option.default else "is unset"
            click.echo(f"    {section.name}.{option.key} {default}  ({option.takes})")
            _say(option.meaning, 8)
        click.echo()


@click.command()
@click.argument("file", type=options.PATH, default="vlmharden.toml")
@options.plugins
def init(file: Path, plugins: tuple[Path, ...]) -> None:
    """Write a commented settings FILE, by default vlmharden.toml. Nothing is overwritten."""
    path = vlmharden.init(file, plugins=plugins)
    click.echo(f"Wrote {path}. Use it with --config {shlex.quote(str(path))}")


@click.command()
@click.argument("name")
@click.option(
    "--kind", type=click.Choice(["audit", "attacker", "mitigation"]), default="audit", show_default=True
)
@click.option("--out", type=options.PATH, metavar="DIR", help="A new folder. By default vlmharden-NAME.")
def new_plugin(name: str, kind: Literal["audit", "attacker", "mitigation"], out: Path | None) -> None:
    """Write an installable package with a working plugin NAME and its tests."""
    folder = vlmharden.new_plugin(name, out, kind=kind)
    click.echo(f"Wrote {folder}. Next:\n  cd {shlex.quote(str(folder))}")
    click.echo(f'  pip install -e ".[test]" && pytest\n  vlmharden plugins {name}')


def _say(text: str, indent: int) -> None:
    if text:
        click.echo(fill(text, 100, initial_indent=" " * indent, subsequent_indent=" " * indent))
