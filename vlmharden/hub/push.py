"""Sends a passed release to a private Hub repository, as one commit."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from vlmharden.errors import HubError
from vlmharden.hub.client import hub_errors
from vlmharden.hub.manifest import Release, differences, read_release
from vlmharden.hub.remote import Remote
from vlmharden.hub.target import checked_head, open_target


@dataclass(frozen=True)
class Pushed:
    repo_id: str
    commit: str
    url: str
    """The repository's page."""


def check_target(repo_id: str, *, source_repo: str | None) -> None:
    """Raise now what `push_release` would raise about the token or the repository. Creates nothing."""
    with hub_errors(f"check {repo_id}"):
        checked_head(open_target(repo_id), source_repo)


def push_release(model_folder: Path, repo_id: str) -> Pushed:
    """Make the repository hold exactly `model_folder`. Safe to repeat after any failure."""
    release = read_release(model_folder)
    with hub_errors(f"push to {repo_id}"):
        remote = open_target(repo_id)
        commit = checked_head(remote, release.source_repo) or _create(remote, release)
        # An earlier attempt may have landed although its reply was lost.
        if remote.digests(commit) != release.digests:
            commit = _commit(remote, release, parent=commit)
        changes = differences(release.digests, remote.digests(commit))
    if changes:
        raise HubError(
            f"Commit {commit[:7]} of {remote.repo_id} differs from what was sent: {', '.join(changes)}. "
            "Do not use it. Push again, to a new repository."
        )
    return Pushed(remote.repo_id, commit, f"{remote.api.endpoint}/{remote.repo_id}")


def _create(remote: Remote, release: Release) -> str:
    remote.api.create_repo(remote.repo_id, private=True, exist_ok=True)
    # That call also succeeds, and changes nothing, if someone has just made a public one of this name.
    head = checked_head(remote, release.source_repo)
    if head is None:
        raise HubError(f"The Hub does not show the new {remote.repo_id} yet. Run the same command again.")
    return head


def _commit(remote: Remote, release: Release, parent: str) -> str:
    stale = sorted(remote.files(parent).keys() - release.digests.keys())
    # Not `upload_folder`, which may spread weights and card over several commits.
    return remote.api.create_commit(
        remote.repo_id,
        operations=[
            *(CommitOperationAdd(name, release.folder / name) for name in release.digests),
            *(CommitOperationDelete(path, is_folder=False) for path in stale),
        ],
        commit_message="Add a release audited by vlmharden",
        parent_commit=parent,
    ).oid
