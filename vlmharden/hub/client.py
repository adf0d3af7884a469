"""The Hub client with a time-out, and its failures as vlmharden's errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from huggingface_hub import HfApi, get_session, get_token, set_client_factory
from huggingface_hub.errors import (
    FileMetadataError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    XetDownloadError,
)
from huggingface_hub.utils import httpx, validate_repo_id  # type: ignore[attr-defined]

from vlmharden.errors import HubError, InputError

TIMEOUT_SECONDS = 120.0
"""The longest silence tolerated, not the longest transfer. The Hub may take a minute over a commit."""

# The client wraps a failed transfer in RuntimeError, and lets ValueError out when a reply is not JSON.
_FAILURES = (httpx.HTTPError, OSError, RuntimeError, ValueError, XetDownloadError)
_TRANSIENT = {
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.CONFLICT,
    HTTPStatus.PRECONDITION_FAILED,
    HTTPStatus.TOO_MANY_REQUESTS,
}


def is_repo_id(text: str) -> bool:
    try:
        validate_repo_id(text)
    except HFValidationError:
        return False
    return True


def connect(token: str | None = None) -> HfApi:
    """A client for the configured endpoint. The library's shared session would otherwise wait for ever."""
    session = get_session()
    if session.timeout.read is None:
        hooks = session.event_hooks
        set_client_factory(
            lambda: httpx.Client(event_hooks=hooks, follow_redirects=True, timeout=TIMEOUT_SECONDS)
        )
    return HfApi(token=token)


@contextmanager
def hub_errors(action: str) -> Iterator[None]:
    """Turn a refusal into `InputError` and any other failure into `HubError`.

    The original is dropped, as a traceback would print it with any token or signed URL in it.
    """
    try:
        yield
    except _FAILURES as error:
        cause = _underlying(error)
        if isinstance(cause, HfHubHTTPError):
            status = cause.response.status_code
            detail = _redact(f"HTTP {status}, {cause.server_message or cause.response.reason_phrase}")
            if status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _TRANSIENT:
                raise InputError(
                    f"The Hub refused to {action} ({detail}). "
                    "Check the repository's name and the token's permissions (`hf auth whoami`)."
                ) from None
        elif type(cause) is ValueError:  # Invalid card metadata, a full quota, or Xet needed but turned off.
            raise InputError(f"The Hub refused to {action}: {_redact(str(cause))}.") from None
        else:
            detail = _redact(f"{type(cause).__name__}: {cause}")
        raise HubError(f"Could not {action} ({detail}). Run the same command again.") from None


def _underlying(error: BaseException) -> BaseException:
    wrappers = (RuntimeError, LocalEntryNotFoundError, FileMetadataError)
    return _underlying(error.__cause__) if isinstance(error, wrappers) and error.__cause__ else error


def _redact(text: str) -> str:
    if token := get_token():
        text = text.replace(token, "***")
    without_signatures = re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", text)
    return " ".join(without_signatures.split()).rstrip(".")
