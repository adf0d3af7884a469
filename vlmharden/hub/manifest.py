"""What a release's report says about its own files, and whether a folder agrees."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import AliasPath, BaseModel, Field, ValidationError

from vlmharden.errors import InputError
from vlmharden.hub.files import sha256

REPORT = "privacy-report.json"
CARD = "README.md"


class Manifest(BaseModel):
    """The fields of `privacy-report.json` that publishing depends on."""

    verdict: str | None
    source_repo: str | None = Field(validation_alias=AliasPath("source", "repo_id"))
    files: dict[str, str] = Field(min_length=1)
    """SHA-256 by name, of every file but the card and the report."""


@dataclass(frozen=True)
class Release:
    """A model folder that passed the gate and has not changed since."""

    folder: Path
    source_repo: str | None
    digests: dict[str, str]
    """SHA-256 by name, of every file to send."""


def read_release(folder: Path) -> Release:
    """Raise `InputError` unless `folder` may be published. Needs no network."""
    for name in (REPORT, CARD):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. Give the model folder that `vlmharden release` wrote.")
    try:
        manifest = Manifest.model_validate_json((folder / REPORT).read_bytes())
        if manifest.verdict != "pass":
            raise InputError(
                f"The verdict on this release is '{manifest.verdict or 'none'}', and only a pass is pushed. "
                "Its card says which limits were not met."
            )
        found = {path.name: sha256(path) if path.is_file() else "" for path in sorted(folder.iterdir())}
    except ValidationError:
        raise InputError(
            f"{folder / REPORT} is damaged or not a release's report. Run `vlmharden release` again."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None

    if changes := differences({CARD: found[CARD], REPORT: found[REPORT], **manifest.files}, found):
        raise InputError(
            f"{folder} is not what was audited: {', '.join(changes)}. "
            "Undo that, or run `vlmharden release` again."
        )
    return Release(folder, manifest.source_repo, found)


def differences(expected: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    """One phrase for each file on which two sets of digests disagree."""
    changes = []
    for name in sorted({*expected, *found}):
        if name not in found:
            changes.append(f"{name} is missing")
        elif name not in expected:
            changes.append(f"{name} was added")
        elif found[name] != expected[name]:
            changes.append(f"{name} was changed")
    return changes
