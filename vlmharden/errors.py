"""Errors meant for the user. Messages give the cause and the remedy, and never quote report text."""

from collections.abc import Collection
from difflib import get_close_matches


class VlmhardenError(Exception):
    """Base of every error that vlmharden raises on purpose."""


class InputError(VlmhardenError):
    """A file, model, setting or argument cannot be used."""


class PluginError(VlmhardenError):
    """A plugin is broken or does not keep its contract."""


class HubError(VlmhardenError):
    """The Hub could not be reached or failed; the same command may work later."""


class NotApplicable(VlmhardenError):
    """Raised by an audit that this cohort cannot support. The message goes into the report."""


def suggestion(given: str, known: Collection[str]) -> str:
    """The end of a message about an unknown name."""
    if close := get_close_matches(given, known, n=1):
        return f" Did you mean {close[0]!r}?"
    return f" Choose from: {', '.join(known)}." if known else " There is nothing to choose from."
