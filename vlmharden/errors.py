"""Errors meant for the user. Messages give the cause and the remedy, and never quote report text."""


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
