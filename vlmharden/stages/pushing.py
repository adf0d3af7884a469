"""The push at the end of `release`, and what can be refused before the slow work."""

import shlex
from pathlib import Path

from vlmharden.errors import HubError, InputError
from vlmharden.hub.access import HOW_TO_PASS, NEEDS_WEIGHTS_PASS, Access
from vlmharden.hub.origin import read_origin
from vlmharden.hub.push import check_target, push
from vlmharden.stages.session import Session


def check_push(session: Session, model: Path | str, repo_id: str | None, access: Access) -> None:
    if repo_id is None:
        if access.public:
            raise InputError("--public applies to a push. Add --push-to REPO, or leave it out.")
        return
    if access.public and session.settings.gate.threat != "weights":
        raise InputError(f"{NEEDS_WEIGHTS_PASS} Leave out --public, or use `{HOW_TO_PASS}`.")
    check_target(repo_id, access, source_repo=_source_repo(model))


def push_passed(session: Session, out: Path, repo_id: str, access: Access) -> None:
    out = out.expanduser()
    try:
        pushed = push(out, repo_id, public=access.public, gated=access.gated)
    except (HubError, InputError) as error:
        # Another release would draw new noise, and spend the privacy budget a second time.
        command = shlex.join(["vlmharden", "push", str(out), repo_id, *access.options])
        raise type(error)(
            f"The release in {out} passed, but its push did not finish. Do not make it again; "
            f"the command to repeat is `{command}`. {error}"
        ) from error
    session.progress.say(f"Pushed to {pushed.url} ({pushed.access})")


def _source_repo(model: Path | str) -> str | None:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return str(model)
    origin = read_origin(folder)
    return origin.repo_id if origin else None
