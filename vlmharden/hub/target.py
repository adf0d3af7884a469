"""Decides whether a repository may receive a release. Nothing here changes anything on the Hub."""

from fnmatch import fnmatch
from http import HTTPStatus
from typing import Any

from huggingface_hub import get_token, is_offline_mode
from huggingface_hub.errors import HfHubHTTPError

from vlmharden.errors import HubError, InputError
from vlmharden.hub import client
from vlmharden.hub.history import check_history
from vlmharden.hub.remote import Remote


def check_name(repo_id: str, source_repo: str | None) -> None:
    """The checks that need no network."""
    client.refuse_token(repo_id)
    if not client.is_repo_id(repo_id):
        raise InputError(f"'{repo_id}' is not a repository id. Give it as OWNER/NAME.")
    _refuse_source(repo_id, source_repo)


def open_target(repo_id: str) -> Remote:
    """The repository as the user's token sees it. A name without an owner goes under the user's account."""
    if is_offline_mode():
        raise InputError("HF_HUB_OFFLINE is set, so nothing can be pushed. Unset it, or push later.")
    if get_token() is None:
        raise InputError("Pushing needs a Hub token that can write. Run `hf auth login`, or set HF_TOKEN.")
    api = client.connect()
    return Remote(api, repo_id if "/" in repo_id else f"{api.whoami(cache=True)['name']}/{repo_id}")


def checked_head(remote: Remote, source_repo: str | None, *, public: bool) -> str | None:
    """The commit to build on, or None if the repository is yet to be made. Raises if it is no fit target."""
    _refuse_source(remote.repo_id, source_repo)
    info = remote.info()
    if info is None:
        if not _can_create(remote.api.whoami(cache=True), owner=remote.repo_id.split("/")[0]):
            raise _cannot_write(remote.repo_id)
        return None

    _refuse_source(info.id, source_repo)  # The Hub redirects the old name of a moved repository.
    if not (info.private or public):
        raise InputError(
            f"{remote.repo_id} is public. Choose a new name, make it private in its settings on the Hub, "
            "or add --public to hand out the weights."
        )
    _check_write_access(remote)
    if info.sha is None:
        raise HubError(f"The Hub lists no commit in {remote.repo_id} to build on. Add a README.md to it.")
    check_history(remote, info.sha, public=public, exposing=public and bool(info.private))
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
