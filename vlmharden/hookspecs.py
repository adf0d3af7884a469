"""The four hooks. They only register classes; behaviour lives in the classes."""

from collections.abc import Callable

import pluggy

hookspec = pluggy.HookspecMarker("vlmharden")
hookimpl = pluggy.HookimplMarker("vlmharden")

Register = Callable[[type], None]


@hookspec
def register_audits(register: Register) -> None:
    """Call `register` with each `Audit` subclass."""


@hookspec
def register_mitigations(register: Register) -> None:
    """Call `register` with each `Mitigation` subclass."""


@hookspec
def register_families(register: Register) -> None:
    """Call `register` with each `Family` subclass."""


@hookspec
def register_cohorts(register: Register) -> None:
    """Call `register` with each `CohortFormat` subclass."""
