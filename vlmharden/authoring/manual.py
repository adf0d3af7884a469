"""Rewrites the reference at the end of the settings manual: `python -m vlmharden.authoring.manual FILE`."""

import sys
from collections.abc import Iterator
from pathlib import Path

from vlmharden.authoring.sections import Section, core_sections, list_plugins
from vlmharden.discovery import OWN_PACKAGE

_MARKER = "<!-- Generated from here on by: python -m vlmharden.authoring.manual docs/settings.md -->"


def with_reference(page: str) -> str:
    own = [section for section in list_plugins() if section.package == OWN_PACKAGE]
    lines = [line for section in (*core_sections(), *own) if section.options for line in _lines(section)]
    bare = ", ".join(f"`{section.name}`" for section in own if not section.options)
    return "\n".join(
        [page[: page.index(_MARKER)] + _MARKER, *lines, "", f"These have no options: {bare}.", ""]
    )


def _lines(section: Section) -> Iterator[str]:
    role = f" ({section.role})" if section.role else ""
    yield from ("", f"### `[{section.name}]`{role}", "", section.summary, "")
    yield from ("| Option | Default | Takes | Meaning |", "|---|---|---|---|")
    for option in section.options:
        default = f"`{option.default}`" if option.default else "unset"
        cells = (f"`{option.key}`", default, option.takes, option.meaning)
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    manual = Path(sys.argv[1])
    manual.write_text(with_reference(manual.read_text("utf-8")), "utf-8")
