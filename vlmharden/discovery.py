"""Imports the modules that hold hooks: installed ones, and single files."""

import hashlib
import os
import sys
import traceback
from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from vlmharden.errors import InputError, PluginError

OWN_PACKAGE = "vlmharden"


class Provider(NamedTuple):
    hooks: object
    origin: str
    """Where it comes from, fit for a report: never a path."""
    label: str
    """How messages on this machine name it."""
    package: str | None = None


def installed() -> Iterator[Provider]:
    """vlmharden's own come first, so that a clash of names is laid at the newcomer's door."""
    entries = [(entry.dist.name if entry.dist else "", entry) for entry in entry_points(group="vlmharden")]
    for package, entry in sorted(entries, key=lambda each: (each[0] != OWN_PACKAGE, each[0], each[1].name)):
        origin = f"{entry.name} ({package} {entry.dist.version})" if entry.dist else entry.name
        try:
            hooks = entry.load()
        except (Exception, SystemExit) as error:
            raise PluginError(
                f"The plugin {origin} cannot be imported: {described(error)}. Mend or uninstall it."
            ) from error
        yield Provider(hooks, origin, origin, package)


def given(plugin: object) -> Provider:
    """From the path of a Python file, or from a module or object with hooks."""
    if isinstance(plugin, str | os.PathLike):
        return _from_file(Path(plugin).expanduser())
    name = plugin.__name__ if isinstance(plugin, ModuleType | type) else type(plugin).__name__
    return Provider(plugin, name, name)


def described(error: BaseException) -> str:
    """The error, and the innermost line of Python source that led to it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith("<")]
    told = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) or len(frames) < 2:
        return told
    return f"{told} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"


def _from_file(path: Path) -> Provider:
    if path.suffix != ".py":
        raise InputError(f"The plugin {path} is not a .py file. Give one, or install the plugin's package.")
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the plugin {path}: {error.strerror}. Check the path.") from None
    digest = hashlib.sha256(source).hexdigest()
    # Named by content: a file runs once however often it is given, again if edited, and shadows no module.
    name = f"_vlmharden_file_{digest}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path.absolute())
        try:
            exec(compile(source, module.__file__, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise PluginError(f"The plugin {path} cannot be imported: {described(error)}.") from error
    return Provider(sys.modules[name], f"a file with SHA-256 {digest}", str(path))
