"""Decides whether a repository may receive a release. Nothing here changes anything on the Hub."""

from fnmatch import fnmatch
from http import HTTPStatus
from typing import Any

from huggingface_hub import get_token, is_offline_mode
from huggingface_hub.errors import HfHubHTTPError

from vlmharden.errors import HubError, InputError
from vlmharden.hub import client
from vlmharden.hub.files import may_hold_weights
from vlmharden.hub.manifest import CARD, REPORT
from vlmharden.hub.remote import Remote

MAX_COMMITS = 200
"""Each commit costs a request, and the Hub allows a free account 1,000 in five minutes."""


def open_target(repo_id: str) -> Remote:
    """The repository as the user's token sees it. A name without an owner goes under the user's account."""
    if not client.is_repo_id(repo_id):
        raise InputError(f"'{repo_id}' is not a repository id. Give it as OWNER/NAME.")
    if is_offline_mode():
        raise InputError("HF_HUB_OFFLINE is set, so nothing can be pushed. Unset it, or push later.")
    token = get_token()
    if token is None:
        raise InputError("Pushing needs a Hub token that can write. Run `hf auth login`, or set HF_TOKEN.")
    api = client.connect(token)
    return Remote(api, repo_id if "/" in repo_id else f"{api.whoami(cache=True)['name']}/{repo_id}")


def checked_head(remote: Remote, source_repo: str | None) -> str | None:
    """The commit to build on, or None if the repository is yet to be made. Raises if it is no fit target."""
    _refuse_source(remote.repo_id, source_repo)
    info = remote.info()
    if info is None:
        if not _can_create(remote.api.whoami(cache=True), owner=remote.repo_id.split("/")[0]):
            raise _cannot_write(remote.repo_id)
        return None

    _refuse_source(info.id, source_repo)  # The Hub redirects the old name of a moved repository.
    if not info.private:
        raise InputError(
            f"{remote.repo_id} is public, and releases go to private repositories only. "
            "Choose a new name, or make it private in its settings on the Hub."
        )
    _check_write_access(remote)
    if info.sha is None:
        raise HubError(f"The Hub lists no commit in {remote.repo_id} to build on. Add a README.md to it.")
    _check_history(remote)
    _check_no_strays(remote, info.sha)
    return info.sha


def _refuse_source(repo_id: str, source_repo: str | None) -> None:
    if source_repo is not None and repo_id.casefold() == source_repo.casefold():
        raise InputError(
            f"{repo_id} is the source model, and its history would still serve the original weights. "
            "Push to a new repository."
        )


def _can_create(account: dict[str, Any], owner: str) -> bool:
    """The Hub cannot check access to a repository that does not exist, so go by the token's scopes."""
    token = account.get("auth", {}).get("accessToken", {})
    if "fineGrained" in token:
        owners = [
            scope["entity"].get("name", "")
            for scope in token["fineGrained"].get("scoped", [])
            if any(fnmatch(permission, "repo*.write") for permission in scope["permissions"])
        ]
    elif token.get("role") == "read":
        owners = []
    else:
        organisations = [org["name"] for org in account.get("orgs", []) if org.get("roleInOrg") != "read"]
        owners = [account["name"], *organisations]
    return owner.casefold() in {name.casefold() for name in owners}


def _check_write_access(remote: Remote) -> None:
    try:
        remote.api.auth_check(remote.repo_id, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise _cannot_write(remote.repo_id) from None
        # Some self-hosted servers lack this route. They still refuse the upload itself.
        if error.response.status_code != HTTPStatus.NOT_FOUND:
            raise


def _cannot_write(repo_id: str) -> InputError:
    return InputError(
        f"Your Hub token cannot write to {repo_id}. Check the owner's name, "
        "or log in with a token that has write access there (`hf auth login`)."
    )


def _check_history(remote: Remote) -> None:
    """Weights stay downloadable by revision after they are deleted, so every commit counts."""
    for count, commit in enumerate(remote.commits(), start=1):
        if count > MAX_COMMITS:
            raise InputError(
                f"{remote.repo_id} has more than {MAX_COMMITS} commits, too many to check for other weights. "
                "Push to a new repository."
            )
        for path, entry in remote.files(commit).items():
            large = bool(entry.lfs or entry.xet_hash)
            if may_hold_weights(path, large=large) and not _passed(remote, commit, path):
                raise InputError(
                    f"{remote.repo_id} holds {path} in commit {commit[:7]}, and no passed vlmharden release "
                    "accounts for that file. Weights stay downloadable from a repository's history, "
                    "so push to a new repository."
                )


def _passed(remote: Remote, commit: str, path: str) -> bool:
    manifest = remote.manifest(commit)
    return (
        manifest is not None
        and manifest.verdict == "pass"
        and path in manifest.files
        and manifest.files[path] == remote.digest(commit, path)
    )


def _check_no_strays(remote: Remote, head: str) -> None:
    """Such files are not ours to delete, and if kept they could change how the audited model loads."""
    manifest = remote.manifest(head)
    replaceable = {CARD, REPORT, *(manifest.files if manifest else ())}
    if strays := sorted(remote.files(head).keys() - replaceable):
        raise InputError(
            f"{remote.repo_id} holds files that are no part of a release, such as {', '.join(strays[:3])}. "
            "Remove them on the Hub, or push to a new repository."
        )
