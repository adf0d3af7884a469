"""The cache folder as a whole: where it is, who may read it, what it holds, and clearing it."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from vlmharden.errors import InputError

PARTIAL = ".partial-"
"""The start of the name of every file that is still being written."""

# The cache may share its folder with anything, so only files of these names are ever listed or deleted.
_TOWER = re.compile(r"(image-\w+|text)-[0-9a-f]{32}(-b?float16)?")
_OWN_FILE = re.compile(rf"[0-9a-f]{{32}}\.(npy|index)|inexact|{re.escape(PARTIAL)}\w+")


@dataclass(frozen=True)
class CachedTower:
    name: str
    inputs: int
    bytes: int
    changed: datetime


def cache_folder(given: str | Path | None = None) -> Path:
    return Path(given or os.environ.get("VLMHARDEN_CACHE") or user_cache_path("vlmharden")).expanduser()


@contextmanager
def using(root: Path, verb: str = "written") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The feature cache {root} cannot be {verb} ({error.strerror or error}). Free some space, or "
            "choose another place with --cache; what is already cached is kept."
        ) from error


def make_private(folder: Path) -> None:
    """Makes one tower's folder, or closes it to others if it exists. Features derive from patient data."""
    root = folder.parent
    with using(root):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        if not _is_mine(folder):
            raise InputError(
                f"{folder} belongs to another user, who could read or alter the features in it. "
                "Choose a place of your own with --cache."
            )
        _close(folder)
        # A folder that serves other ends too, such as /tmp, keeps its permissions.
        dedicated = all(_TOWER.fullmatch(path.name) for path in root.iterdir())
        if dedicated and _is_mine(root) and not root.stat().st_mode & stat.S_ISVTX:
            _close(root)


def list_cache(cache: str | Path | None = None) -> list[CachedTower]:
    """What the feature cache holds, by backbone."""
    root = cache_folder(cache)
    with using(root, "read"):
        return [_describe(folder) for folder in _towers(root)]


def clear_cache(cache: str | Path | None = None) -> list[CachedTower]:
    """Delete every cached feature, and nothing else. Returns what was there."""
    root, cleared = cache_folder(cache), list_cache(cache)
    with using(root, "cleared"):
        for folder in _towers(root):
            for path in _own_files(folder):
                path.unlink(missing_ok=True)
            with suppress(OSError):  # Succeeds only if nothing else lies in it.
                folder.rmdir()
    return cleared


def _towers(root: Path) -> list[Path]:
    paths = sorted(root.iterdir()) if root.exists() else []
    return [path for path in paths if _TOWER.fullmatch(path.name) and path.is_dir() and _is_mine(path)]


def _own_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _OWN_FILE.fullmatch(path.name) and path.is_file()]


def _describe(folder: Path) -> CachedTower:
    inputs = size = 0
    for path in _own_files(folder):
        with suppress(OSError, ValueError, EOFError):  # Damaged, or just deleted by another run.
            size += path.stat().st_size
            inputs += len(np.load(path, mmap_mode="r")) if path.suffix == ".npy" else 0
    return CachedTower(folder.name, inputs, size, datetime.fromtimestamp(folder.stat().st_mtime))


def _is_mine(path: Path) -> bool:
    return not hasattr(os, "geteuid") or path.stat().st_uid == os.geteuid()


def _close(folder: Path) -> None:
    if (mode := stat.S_IMODE(folder.stat().st_mode)) & 0o077:
        folder.chmod(mode & ~0o077)
