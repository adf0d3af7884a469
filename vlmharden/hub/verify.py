"""Checks that a card, a report and the weights beside them are still those of one release."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from huggingface_hub import is_offline_mode
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

from vlmharden.errors import InputError
from vlmharden.hub import client
from vlmharden.hub.files import sha256
from vlmharden.hub.manifest import CARD, REPORT, Manifest, differences, digest, unseal
from vlmharden.hub.origin import ORIGIN
from vlmharden.hub.remote import Remote
from vlmharden.stages import output

_LEFT_BY_DOWNLOADS = {".git", ".gitattributes", ".cache", ORIGIN}
"""No loader reads these, and `push` does not send them."""


@dataclass(frozen=True)
class Verification:
    """True only if nothing has changed. That says nothing about the verdict."""

    changes: dict[str, str]
    """By file: "changed", "added" or "removed"."""
    files: dict[str, str]
    """The SHA-256 found for each of the model's files."""
    manifest: Manifest | None
    """What the report says, or None if it is unreadable."""
    commit: str | None = None
    """None for a folder."""

    def __bool__(self) -> bool:
        return not self.changes


def verify(release: str | Path, *, revision: str | None = None) -> Verification:
    """Check a release folder, a model folder or, failing those, the Hub repository that a string names."""
    client.refuse_token(str(release))
    if not Path(release).expanduser().exists() and isinstance(release, str) and client.is_repo_id(release):
        return _verify_repository(release, revision)
    if revision is not None:
        raise InputError(f"--revision applies to repositories, but {release} is not one. Leave it out.")
    return verify_folder(Path(release).expanduser())


def model_folder(folder: Path) -> Path:
    is_model = (folder / REPORT).exists()
    is_release = (folder / output.MODEL).is_dir() or (folder / output.REPORT).is_file()
    return folder / output.MODEL if is_release and not is_model else folder


def verify_folder(folder: Path) -> Verification:
    try:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give the one that `vlmharden release` wrote.")
        model = model_folder(folder)
        names = {path.name for path in model.iterdir()} if model.is_dir() else set()
        beside = {name: _read(folder, name) for name in (output.REPORT, output.PAGE) if model != folder}
        return _compare(
            str(folder),
            names - _LEFT_BY_DOWNLOADS,
            read=lambda name: _read(model, name) or b"",
            digest_of=lambda name: sha256(model / name) if (model / name).is_file() else "",
            beside=beside,
        )
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None


def _read(folder: Path, name: str) -> bytes | None:
    return (folder / name).read_bytes() if (folder / name).is_file() else None


def _verify_repository(repo_id: str, revision: str | None) -> Verification:
    if is_offline_mode():
        raise InputError(
            f"There is no folder {repo_id}, and HF_HUB_OFFLINE is set. Unset it to verify a repository."
        )
    with client.hub_errors(f"verify {repo_id}"):
        remote = Remote(client.connect(), repo_id)
        try:
            info = remote.info(revision)
            if info is None or info.sha is None:
                raise InputError(
                    f"There is no folder {repo_id}, and the Hub shows no model of that name. "
                    "Check the spelling; if it is private, log in with `hf auth login`."
                )
            read, digest_of = partial(remote.read, info.sha), partial(remote.digest, info.sha)
            found = _compare(repo_id, remote.files(info.sha), read=read, digest_of=digest_of, beside={})
        except GatedRepoError:
            raise InputError(
                f"{repo_id} is gated. Request access on its Hub page, then log in with `hf auth login`."
            ) from None
        except RevisionNotFoundError:
            raise InputError(
                f"{repo_id} has no revision '{revision or 'main'}'. "
                "Give --revision a branch, tag or commit from its Hub page."
            ) from None
    return replace(found, commit=info.sha)


def _compare(
    place: str,
    names: Collection[str],
    *,
    read: Callable[[str], bytes],
    digest_of: Callable[[str], str],
    beside: dict[str, bytes | None],
) -> Verification:
    """`names` are the model's files. `beside` is a release folder's report and page, and otherwise empty."""
    text, seal = unseal(read(CARD) if CARD in names else b"")
    copies = [read(REPORT) if REPORT in names else None, beside.get(output.REPORT)]
    # Going by the copy that the card vouches for puts the blame on the other.
    reports = sorted((copy for copy in copies if copy is not None), key=lambda copy: digest(copy) != seal)
    manifest = Manifest.parse(reports[0]) if reports else None
    if manifest is None and seal is None and REPORT not in names:
        raise InputError(
            f"{place} holds no release: it has neither {REPORT} nor a card that names one. "
            "Give what `vlmharden release` wrote; `audit` makes no release."
        )

    # With no readable report, nothing can be said of the other files. No file has the digest "none".
    rendered = manifest.rendered if manifest else dict.fromkeys((CARD, output.PAGE))
    listed = manifest.files if manifest else dict.fromkeys(set(names) - {CARD, REPORT})
    record = (seal or digest(reports[0])) if manifest else "none"
    found = {name: digest_of(name) if listed.get(name) or name in (CARD, REPORT) else "" for name in names}
    card = {CARD: digest(text) if seal else "unsealed"} if CARD in names else {}
    changes = differences({**listed, CARD: rendered.get(CARD, "none"), REPORT: record}, found | card)
    if beside:
        changes = {f"{output.MODEL}/{name}": how for name, how in changes.items()} | differences(
            {output.REPORT: seal or record, output.PAGE: rendered.get(output.PAGE, "none")},
            {name: digest(data) for name, data in beside.items() if data is not None},
        )
    return Verification(changes, dict(sorted(found.items())), manifest)
