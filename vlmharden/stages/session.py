"""What every stage of one run shares."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from vlmharden.checkpoint.checkpoint import Checkpoint, Family, load_checkpoint
from vlmharden.compute import choose_device
from vlmharden.evaluate.attacker import Attacker
from vlmharden.features.encoder import Encoder
from vlmharden.features.folders import cache_folder
from vlmharden.features.team import ALONE
from vlmharden.hub.pull import Source
from vlmharden.measure.audit import Audit
from vlmharden.models.public import PublicEncoder, load_public_encoders
from vlmharden.privacy.mitigation import Mitigation
from vlmharden.progress import Progress
from vlmharden.registry import Registry
from vlmharden.settings import load_settings

PathLike = str | Path


class Choices(TypedDict, total=False):
    """The keyword arguments that every verb takes. Each mirrors the command's option of that name."""

    config: PathLike | None
    settings: Mapping[str, Any] | None
    """Overrides, as `--set` gives them: `{"dp-head.epsilon": 0.5}`."""
    audits: Sequence[str] | None
    mitigations: Sequence[str] | None
    external: Mapping[str, PathLike] | None
    test_fraction: float | None
    seed: int | None
    device: str | None
    cache: PathLike | None
    plugins: Sequence[object]
    """Paths of Python files, or modules or objects with hooks, beyond the installed ones."""
    synthetic: bool
    """Marks the report and the card as being about invented data."""
    quiet: bool


_SHORTHANDS = {
    "test_fraction": "cohort.test_fraction",
    **{name: f"run.{name}" for name in ("audits", "mitigations", "external", "seed", "device", "cache")},
}


class Session:
    def __init__(self, gated: bool = False, /, **choices: Unpack[Choices]) -> None:
        """A `gated` run ends in a verdict, for which every attacker runs, whatever audits were named."""
        if unknown := choices.keys() - Choices.__annotations__:
            raise TypeError(f"Unexpected keyword arguments: {', '.join(sorted(unknown))}")
        self._gated, self._choices = gated, choices
        given: Mapping[str, Any] = choices
        overrides = {key: given[name] for name, key in _SHORTHANDS.items() if given.get(name) is not None}
        config = choices.get("config")
        self.registry = Registry(choices.get("plugins", ()))
        self.settings = load_settings(
            {name: plugin.options_model() for name, plugin in self.registry.classes.items()},
            None if config is None else Path(config),
            {**(choices.get("settings") or {}), **overrides},
        )
        run = self.settings.run
        usual = [audit for audit in self.registry.create_all(Audit, self.settings) if audit.default]
        named = [self.registry.create(Audit, name, self.settings) for name in run.audits or ()] or usual
        attackers = {audit.name: audit for audit in (*usual, *named) if isinstance(audit, Attacker)}
        self.attackers = list(attackers.values())
        self.audits = list({audit.name: audit for audit in (*named, *self.attackers * gated)}.values())
        self.mitigations = [self.registry.create(Mitigation, name, self.settings) for name in run.mitigations]
        self.device = choose_device(run.device)
        self.cache = cache_folder(run.cache)
        self.team = ALONE
        self._originals: dict[Path, Checkpoint] = {}
        self._public: list[PublicEncoder] | None = None
        self.progress = Progress(quiet=choices.get("quiet", False))
        self.audit_memory: dict[str, dict[Hashable, Any]] = defaultdict(dict)
        self.synthetic = choices.get("synthetic", False)

    def trying(self, mitigations: Sequence[str], overrides: Mapping[str, Any]) -> Self:
        """The same run with other mitigations. What its audits have worked out so far is shared."""
        choices = self._choices.copy()
        choices["mitigations"], choices["settings"] = (
            mitigations,
            {**(choices.get("settings") or {}), **overrides},
        )
        other = type(self)(self._gated, **choices)
        other.audit_memory = defaultdict(dict, {name: dict(kept) for name, kept in self.audit_memory.items()})
        return other

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.cache, self.device, self.progress, self.settings.run.precision, self.team)

    def original(self, folder: Path) -> Checkpoint:
        """The model that the run was given, loaded once however many stages ask."""
        if folder not in self._originals:
            self._originals[folder] = self.load_checkpoint(folder)
        return self._originals[folder]

    def public_encoders(self, source: Source) -> list[PublicEncoder]:
        """Those of the settings, loaded once. None if no audit attacks."""
        if self._public is None:
            self._public = []
            if any(audit.attacks for audit in self.audits):
                families = self.registry.create_all(Family, self.settings)
                original = self.original(source.folder)
                self._public = load_public_encoders(self.wanted_encoders, source, original, families)
        return self._public

    @property
    def wanted_encoders(self) -> dict[str, list[str]]:
        """Hub ids or folders, by side."""
        public = self.settings.public
        added = (name for audit in (*self.audits, *self.attackers) for name in audit.text_encoders())
        return {"image": [*public.image_encoders], "text": [*public.text_encoders, *added]}

    def load_checkpoint(self, folder: Path) -> Checkpoint:
        return load_checkpoint(folder, self.registry.create_all(Family, self.settings))
