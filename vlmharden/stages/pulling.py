"""Collects a checkpoint into a folder from which every later step runs with no network."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from vlmharden.checkpoint.checkpoint import Family, family_of
from vlmharden.checkpoint.side_files import write_side_files
from vlmharden.errors import InputError
from vlmharden.hub.companions import fetch_companion
from vlmharden.hub.files import sha256, side_files, weight_files
from vlmharden.hub.origin import ORIGIN, CompanionOrigin, Origin, read_origin
from vlmharden.hub.pull import Source, fetch_model
from vlmharden.stages.session import Choices, PathLike, Session


def pull(
    model: PathLike, out: PathLike, *, revision: str | None = None, **choices: Unpack[Choices]
) -> Origin:
    """Copy `model`, and whatever it needs from other repositories, into the new folder `out`.

    The folder appears only once the checkpoint has been loaded from it.
    """
    session, out = Session(**choices), Path(out).expanduser()
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Choose another --out.")
    earlier = read_origin(out)
    if earlier is None and out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty. Choose another --out.")
    source = fetch_model(str(model), revision)
    if earlier is not None:
        if source.commit and earlier.commit == source.commit and earlier.describes(out):
            return earlier
        raise InputError(f"{out} holds another model or commit, or has been changed. Choose another --out.")

    family = family_of(source.folder, session.registry.create_all(Family, session.settings))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=out.parent) as staging:
            folder = Path(staging, "model")
            origin = _collect(source, family, folder)
            family.load(folder)
            if out.exists():
                out.rmdir()
            folder.replace(out)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
    return origin


def _collect(source: Source, family: Family, folder: Path) -> Origin:
    fetched = [fetch_companion(each, source.folder) for each in family.companions(source.folder)]
    folder.mkdir()
    names = [path.name for path in source.folder.iterdir() if path.is_file() and path.name != ORIGIN]
    for name in [*weight_files(names), *side_files(names)]:
        shutil.copyfile(source.folder / name, folder / name)
    for each in fetched:
        write_side_files(each.files, folder)
    origin = Origin(
        repo_id=source.repo_id,
        commit=source.commit,
        public=source.public,
        companions=[
            CompanionOrigin(repo_id=e.repo_id, commit=e.commit, files=sorted(e.files)) for e in fetched
        ],
        files={path.name: sha256(path) for path in sorted(folder.iterdir())},
    )
    (folder / ORIGIN).write_text(origin.model_dump_json(indent=1), "utf-8")
    return origin
