"""Collects the plugins' classes. Built-in ones arrive through the same entry points as anyone's."""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from inspect import getmembers_static, isabstract, isfunction
from os import PathLike
from typing import TypeVar

import pluggy
from pydantic import ValidationError

from vlmharden import discovery, hookspecs
from vlmharden.checkpoint.checkpoint import Family
from vlmharden.cohort.format import CohortFormat
from vlmharden.discovery import Provider, described
from vlmharden.errors import InputError, PluginError, VlmhardenError, suggestion
from vlmharden.measure.audit import Audit
from vlmharden.plugin import Options, Plugin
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

    def __init__(self, extra: Sequence[object] = ()) -> None:
        """`extra` are paths of Python files, or modules or objects with hooks, beyond the installed ones."""
        extra = [extra] if isinstance(extra, str | PathLike) else extra
        self.classes: dict[str, type[Plugin]] = {}
        self.providers: dict[str, Provider] = {}
        providers = {id(each.hooks): each for each in (*discovery.installed(), *map(discovery.given, extra))}
        for provider in providers.values():
            for kind, plugin in _registered(provider):
                self._add(provider, kind, plugin)

    @property
    def origins(self) -> dict[str, str]:
        """Where each plugin comes from, fit for a report: never a path."""
        return {name: provider.origin for name, provider in self.providers.items()}

    def names(self, kind: type[Plugin]) -> list[str]:
        return [name for name, plugin in self.classes.items() if issubclass(plugin, kind)]

    def create(self, kind: type[Kind], name: str, settings: Settings) -> Kind:
        plugin = self.classes.get(name)
        if plugin is None or not issubclass(plugin, kind):
            raise InputError(
                f"There is no {kind.__name__.lower()} {name!r}.{suggestion(name, self.names(kind))}"
            )
        try:
            return plugin(settings.plugins[name])
        except VlmhardenError:
            raise
        except Exception as error:
            raise PluginError(
                f"The plugin {self.providers[name].label} cannot create {name}: {described(error)}."
            ) from error

    def create_all(self, kind: type[Kind], settings: Settings) -> list[Kind]:
        return [self.create(kind, name, settings) for name in self.names(kind)]

    def _add(self, provider: Provider, kind: type[Plugin], plugin: type) -> None:
        who = f"The plugin {provider.label} registers {getattr(plugin, '__name__', type(plugin).__name__)}"
        if not (isinstance(plugin, type) and issubclass(plugin, kind)):
            raise PluginError(f"{who}, but the hook takes a subclass of vlmharden.{kind.__name__}.")
        if fault := _fault(plugin):
            raise PluginError(f"{who}, {fault}.")
        if (name := plugin.name) in self.classes or name in CORE_SECTIONS:
            owner = self.providers[name].label if name in self.providers else "a section of the settings"
            raise PluginError(f"{who} as {name!r}, a name that {owner} has taken. Rename or remove one.")
        self.classes[name], self.providers[name] = plugin, provider


def _registered(provider: Provider) -> Iterator[tuple[type[Plugin], type]]:
    who = f"The plugin {provider.label}"
    manager = pluggy.PluginManager("vlmharden")
    manager.add_hookspecs(hookspecs)
    try:
        manager.register(provider.hooks)
    except pluggy.PluginValidationError as error:
        raise PluginError(f"{who} has a hook that is not a function of one argument, `register`.") from error
    hooks = {hook.name: hook for hook in manager.get_hookcallers(provider.hooks) or ()}
    for name in hooks.keys() - KINDS:
        raise PluginError(f"{who} has the unknown hook {name}.{suggestion(name, KINDS)}")
    for name, member in getmembers_static(provider.hooks, isfunction):
        close = get_close_matches(name.lower(), KINDS, n=1, cutoff=0.8)
        if close and not name.startswith("_") and not hasattr(member, "vlmharden_impl"):
            raise PluginError(
                f"{who} has a function {name} that would never be called. "
                f"The hook is named {close[0]}, and is marked @vlmharden.hookimpl."
            )
    if not hooks:
        raise PluginError(f"{who} has no hook. Mark one of {', '.join(KINDS)} with @vlmharden.hookimpl.")

    for name, hook in hooks.items():
        classes: list[type] = []
        try:
            hook(register=classes.append)
        except (Exception, SystemExit) as error:
            raise PluginError(f"{who} failed in {name}: {described(error)}.") from error
        if not classes:
            raise PluginError(f"{who} registers nothing in {name}. Call `register` with each class.")
        yield from ((KINDS[name], plugin) for plugin in classes)


def _fault(plugin: type[Plugin]) -> str | None:
    if isabstract(plugin):
        return f"which lacks the method {' and '.join(sorted(plugin.__abstractmethods__))}"
    name = getattr(plugin, "name", None)
    if not (isinstance(name, str) and re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name)):
        return "which needs a `name` of lower-case letters, digits and dashes"
    if issubclass(plugin, Mitigation) and getattr(plugin, "privacy", "") not in (
        "dp",
        "public",
        "non-private",
    ):
        return "whose `privacy` must be 'dp', 'public' or 'non-private'"
    if isinstance(getattr(plugin, "options", None), type):
        return "whose options must be an annotation: write `options: Model`, not `options = Model`"
    try:
        if not issubclass(plugin.options_model(), Options):
            return "whose options must be a subclass of vlmharden.Options"
        plugin.options_model()()
    except ValidationError as error:
        return f"whose options need valid defaults ({', '.join(map(str, error.errors()[0]['loc']))})"
    except (NameError, TypeError) as error:
        return f"whose annotations cannot be read ({error})"
    return None
