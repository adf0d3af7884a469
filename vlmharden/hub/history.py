"""Checks what a repository holds and has held. Deleted files stay downloadable by revision."""

from itertools import islice

from vlmharden.errors import InputError
from vlmharden.hub.files import may_hold_weights
from vlmharden.hub.manifest import CARD, REPORT, Manifest, digest, unseal
from vlmharden.hub.remote import Remote

MAX_COMMITS = 200
"""Each commit costs a request, and the Hub allows a free account 1,000 in five minutes."""


def check_history(remote: Remote, head: str, *, public: bool, exposing: bool) -> None:
    """`public` if the repository is to end up so, and `exposing` if it is private until then."""
    commits = list(islice(remote.commits(), MAX_COMMITS + 1))
    if len(commits) > MAX_COMMITS:
        raise InputError(
            f"{remote.repo_id} has more than {MAX_COMMITS} commits, too many to check for other weights. "
            "Push to a new repository."
        )
    # From any commit, since a card edited on the Hub does not make the weights beside it unaudited.
    releases = [manifest for commit in commits if (manifest := _sealed_manifest(remote, commit))]
    passed = {file for each in releases if each.passed(public=False) for file in each.files.items()}
    fit = {file for each in releases if each.passed(public=public) for file in each.files.items()}

    for commit in commits:
        for path, entry in remote.files(commit).items():
            weights = may_hold_weights(path, large=bool(entry.lfs or entry.xet_hash))
            if not (weights or (exposing and path not in (CARD, REPORT))):
                continue
            file = (path, remote.digest(commit, path))
            holds = f"{remote.repo_id} holds {path} in commit {commit[:7]}"
            if file not in passed:
                raise InputError(
                    f"{holds}, and no passed vlmharden release accounts for that file. Files stay "
                    "downloadable from a repository's history, so push to a new repository."
                )
            if weights and file not in fit:
                raise InputError(
                    f"{holds}, from a release that did not pass under the `weights` threat. A public "
                    "repository serves its whole history, so push to a new repository."
                )

    # Such files are not ours to delete, and if kept they could change how the audited model loads.
    replaceable = {CARD, REPORT, *(path for path, _ in passed)}
    if strays := sorted(remote.files(head).keys() - replaceable):
        raise InputError(
            f"{remote.repo_id} holds files that are no part of a release, such as {', '.join(strays[:3])}. "
            "Remove them on the Hub, or push to a new repository."
        )


def _sealed_manifest(remote: Remote, commit: str) -> Manifest | None:
    """None unless the commit has a report that its card vouches for."""
    if not {CARD, REPORT} <= remote.files(commit).keys():
        return None
    report = remote.read(commit, REPORT)
    return Manifest.parse(report) if unseal(remote.read(commit, CARD))[1] == digest(report) else None
