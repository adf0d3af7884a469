"""Every setting: one TOML file, overrides on top, and a section for each plugin."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, ValidationInfo, field_validator

from vlmharden.cohort.settings import CohortSettings
from vlmharden.errors import InputError, suggestion
from vlmharden.gate.settings import GateSettings
from vlmharden.plugin import Options
from vlmharden.prompts import Prompts


class RunSettings(Options):
    """What runs, and where."""

    audits: tuple[str, ...] | None = Field(None, min_length=1)
    """By default, every installed audit that does not opt out. A release runs every attacker in any case."""
    mitigations: tuple[str, ...] = Field(("dp-findings-head",), min_length=1)
    """Applied in this order."""
    external: dict[str, Path] = Field(default_factory=dict)
    """Cohorts, by name, that are audited and never trained on."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Fixes resampling and fitting in the audits. DP sampling and noise never come from it."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`auto` takes a CUDA device if there is one."""
    precision: Literal["auto", "float32", "reduced"] = "auto"
    """Of the backbones. `reduced` is 16 bits where that agrees with float32; `auto` is that on a GPU only."""
    cache: Path | None = None
    """The feature cache. By default `VLMHARDEN_CACHE`, or else the user's cache folder."""
    ledger: Path | None = None
    """The record of every DP run. By default `VLMHARDEN_LEDGER`, or else in the user's data folder."""


class PublicSettings(Options):
    """The public encoders that every attacker has, beside small pixels and TF-IDF.

    A folder that a settings file names is looked for beside that file first.
    """

    image_encoders: tuple[str, ...] = ("facebook/dinov2-small",)
    """Hub ids or folders of transformers vision models or dual encoders."""
    text_encoders: tuple[str, ...] = ("sentence-transformers/all-MiniLM-L6-v2",)
    """Hub ids or folders of transformers text models or dual encoders."""

    @field_validator("image_encoders", "text_encoders", mode="before")
    @classmethod
    def _locate(cls, names: Any, info: ValidationInfo) -> Any:
        """Folders become absolute, which also keeps their names out of the report."""
        bases = [*(info.context or ()), Path()]

        def located(name: Any) -> Any:
            folders = (
                base / Path(name).expanduser() for base in bases if name and isinstance(name, str | Path)
            )
            return next((str(each.absolute()) for each in folders if os.path.isdir(each)), name)  # noqa: PTH112

        return list(map(located, names)) if isinstance(names, list | tuple) else names


CORE_SECTIONS: dict[str, type[Options]] = {
    "run": RunSettings,
    "cohort": CohortSettings,
    "prompts": Prompts,
    "public": PublicSettings,
    "gate": GateSettings,
}


@dataclass(frozen=True)
class Settings:
    run: RunSettings
    cohort: CohortSettings
    prompts: Prompts
    public: PublicSettings
    gate: GateSettings
    plugins: Mapping[str, Options]

    def section(self, name: str) -> Options:
        options: Options = getattr(self, name) if name in CORE_SECTIONS else self.plugins[name]
        return options


def load_settings(
    plugins: Mapping[str, type[Options]],
    config: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Settings:
    """`overrides` has keys such as `dp-head.epsilon`, or whole sections. Unknown keys are errors."""
    values = {} if config is None else _read(config)
    for key, value in (overrides or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        values = _merged(values, value)
    models = {**CORE_SECTIONS, **plugins}
    for name, section in values.items():
        if name not in models:
            raise InputError(f"The settings have no section {name!r}.{suggestion(name, models)}")
        if not isinstance(section, dict):
            raise InputError(
                f"{name} is a section of the settings. Name one of its keys, as in {name}.KEY=VALUE."
            )
    beside = [] if config is None else [config.expanduser().parent]
    sections: dict[str, Any] = {
        name: _validate(name, model, values.get(name, {}), beside) for name, model in models.items()
    }
    return Settings(**{name: sections.pop(name) for name in CORE_SECTIONS}, plugins=sections)


def _read(config: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(config.expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the settings {config}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise InputError(f"The settings {config} are not TOML in UTF-8: {error}. Correct the file.") from None


def _merged(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in update.items():
        both_tables = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged


def _validate(section: str, model: type[Options], values: Mapping[str, Any], folders: list[Path]) -> Options:
    try:
        return model.model_validate(values, context=folders)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join([section, *map(str, fault["loc"])])
        if fault["type"] == "extra_forbidden":
            hint = suggestion(str(fault["loc"][0]), model.model_fields) if len(fault["loc"]) == 1 else ""
            raise InputError(f"There is no setting {key}.{hint}") from None
        problem = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "tuple_type":
            problem = 'give a list in brackets, such as [100, 1000] or ["a", "b"]'
        given = "" if isinstance(fault["input"], dict) else f" is {fault['input']!r}"
        raise InputError(f"The setting {key}{given}: {problem[0].lower()}{problem[1:]}.") from None
