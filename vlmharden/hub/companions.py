"""Files that a checkpoint needs from a second repository, such as BiomedCLIP's text configuration."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import is_offline_mode, try_to_load_from_cache

from vlmharden.errors import InputError
from vlmharden.hub import client


@dataclass(frozen=True)
class Companion:
    source: str
    """A Hub id, or a folder, as the checkpoint's configuration names it."""
    files: Mapping[str, str]
    """Each wanted file's name there, and the name that it takes beside the checkpoint."""
    essential: tuple[str, ...]
    """At least one of these must be there. The others are taken if they are."""


@dataclass(frozen=True)
class Fetched:
    repo_id: str | None
    """None for a folder, like `commit`."""
    commit: str | None
    files: dict[str, bytes]
    """By their names beside the checkpoint."""


def fetch_companion(companion: Companion, checkpoint: Path) -> Fetched:
    """From one commit of the repository; offline, from the Hub's cache."""
    source, repo_id, commit = companion.source, None, None
    remedy = "Copy it into the checkpoint's folder under that name."
    try:
        if (local := checkpoint / source).is_dir() or not client.is_repo_id(source):
            folder: Path | None = local
        else:
            if is_offline_mode():
                remedy = f"HF_HUB_OFFLINE is set. Run `vlmharden pull` where there is a network. Or: {remedy}"
                folder = _cached(companion)
            else:
                folder = _download(companion)
            repo_id, commit = source, folder.name if folder else None
    except InputError as error:
        folder, remedy = None, f"{error} Or: {remedy}"
    found = [name for name in companion.files if folder and (folder / name).is_file()]
    if folder is None or not set(found) & set(companion.essential):
        name = companion.essential[0]
        raise InputError(
            f"The checkpoint lacks {companion.files[name]}, which is the {name} of {source}. {remedy}"
        )
    return Fetched(repo_id, commit, {companion.files[name]: (folder / name).read_bytes() for name in found})


def _download(companion: Companion) -> Path:
    with client.hub_errors(f"download {companion.essential[0]} of {companion.source}"):
        api = client.connect()
        # Asked first because the calls below answer from the cache, without an error, when the Hub fails.
        api.model_info(companion.source, timeout=client.TIMEOUT_SECONDS)
        commit = api.resolve_revision(companion.source).resolved
        patterns = list(companion.files)
        return Path(api.snapshot_download(companion.source, revision=commit, allow_patterns=patterns))


def _cached(companion: Companion) -> Path | None:
    paths = (try_to_load_from_cache(companion.source, name) for name in companion.essential)
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)
