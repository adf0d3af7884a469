"""Finds the plugins. Built-in ones arrive through the same entry points as anyone's."""

import re
from collections.abc import Iterator
from functools import partial
from importlib.metadata import entry_points
from inspect import isabstract
from typing import TypeVar

import pluggy

from vlmharden import hookspecs
from vlmharden.checkpoint.checkpoint import Family
from vlmharden.cohort.format import CohortFormat
from vlmharden.errors import InputError, PluginError, suggestion
from vlmharden.measure.audit import Audit
from vlmharden.plugin import Plugin
from vlmharden.privacy.mitigation import Mitigation
from vlmharden.settings import CORE_SECTIONS, Settings

Kind = TypeVar("Kind", bound=Plugin)

KINDS: dict[str, type[Plugin]] = {
    "register_audits": Audit,
    "register_mitigations": Mitigation,
    "register_families": Family,
    "register_cohorts": CohortFormat,
}


class Registry:
    """A broken plugin is always an error: an audit that was silently skipped looks like one that passed."""

    def __init__(self, *extra: object) -> None:
        """`extra` are modules or objects with hooks, beyond the installed ones."""
        self.classes: dict[str, type[Plugin]] = {}
        self.origins: dict[str, str] = {}
        manager = pluggy.PluginManager("vlmharden")
        manager.add_hookspecs(hookspecs)
        unnamed = ((manager.get_canonical_name(plugin), plugin) for plugin in extra)
        try:
            for origin, plugin in [*_installed(), *unnamed]:
                manager.register(plugin, origin)
                if not manager.get_hookcallers(plugin):
                    raise PluginError(f"The plugin {origin} has no function marked @vlmharden.hookimpl.")
            manager.check_pending()
        except (pluggy.PluginValidationError, ValueError) as error:
            raise PluginError(f"A plugin is broken: {error}. The hooks are {', '.join(KINDS)}.") from error
        for hook, kind in KINDS.items():
            for implementation in getattr(manager.hook, hook).get_hookimpls():
                implementation.function(partial(self._add, kind, implementation.plugin_name))

    def names(self, kind: type[Plugin]) -> list[str]:
        return [name for name, plugin in self.classes.items() if issubclass(plugin, kind)]

    def create(self, kind: type[Kind], name: str, settings: Settings) -> Kind:
        plugin = self.classes.get(name)
        if plugin is None or not issubclass(plugin, kind):
            raise InputError(
                f"There is no {kind.__name__.lower()} {name!r}.{suggestion(name, self.names(kind))}"
            )
        return plugin(settings.plugins[name])

    def create_all(self, kind: type[Kind], settings: Settings) -> list[Kind]:
        return [self.create(kind, name, settings) for name in self.names(kind)]

    def _add(self, kind: type[Plugin], origin: str, plugin: type) -> None:
        who = f"The plugin {origin} registers {getattr(plugin, '__name__', plugin)}"
        if not (isinstance(plugin, type) and issubclass(plugin, kind)) or isabstract(plugin):
            raise PluginError(f"{who}, which is not a complete subclass of vlmharden.{kind.__name__}.")
        name = getattr(plugin, "name", "")
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
            raise PluginError(f"{who}, which needs a `name` of lower-case letters, digits and dashes.")
        if name in self.classes or name in CORE_SECTIONS:
            raise PluginError(
                f"{who} as {name!r}, a name that {self.origins.get(name, 'vlmharden')} has taken."
            )
        if issubclass(plugin, Mitigation) and getattr(plugin, "privacy", "") not in (
            "dp",
            "public",
            "non-private",
        ):
            raise PluginError(f"{who}, whose `privacy` must be 'dp', 'public' or 'non-private'.")
        self.classes[name], self.origins[name] = plugin, origin


def _installed() -> Iterator[tuple[str, object]]:
    for entry in entry_points(group="vlmharden"):
        origin = f"{entry.name} ({entry.dist.name} {entry.dist.version})" if entry.dist else entry.name
        try:
            plugin = entry.load()
        except Exception as error:
            raise PluginError(
                f"The plugin {origin} cannot be imported: {error!r}. Mend or uninstall it."
            ) from error
        yield origin, plugin
