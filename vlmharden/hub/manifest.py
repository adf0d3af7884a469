"""What a release's report says about its own files, and the seal that binds the report to its card.

The report holds the digests of the weights, the card's text and the page; the card's last line holds the
digest of the report. Nothing is rendered again to check them, so a release outlives the wording of its card.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import AliasPath, BaseModel, Field, ValidationError

from vlmharden.report.schema import Report
from vlmharden.stages import output

REPORT = "privacy-report.json"
CARD = "README.md"

_SEAL = b"\nSHA-256 of `privacy-report.json`: `%b`\n"
_SEALED = re.compile(re.escape(_SEAL).replace(b"%b", b"([0-9a-f]{64})") + rb"\Z")


class Manifest(BaseModel):
    """The fields of `privacy-report.json` that publishing depends on. Later versions may add others."""

    schema_version: int = Field(1, alias="schema")
    verdict: str | None
    verdicts: dict[str, str]
    source_repo: str | None = Field(validation_alias=AliasPath("source", "repo_id"))
    reading: dict[str, dict[str, Any]]
    files: dict[str, str] = Field(min_length=1)
    rendered: dict[str, str]

    @classmethod
    def parse(cls, report: bytes) -> Self | None:
        try:
            return cls.model_validate_json(report)
        except ValidationError:
            return None

    @property
    def outdated(self) -> bool:
        """Schema 1 did not judge what a release adds."""
        return self.schema_version < 2

    def passed(self, *, public: bool) -> bool:
        """Going public hands out the weights."""
        with_weights = self.verdicts.get("weights") == "pass" and not self.outdated
        return self.verdict == "pass" and (not public or with_weights)


def write_sealed(report: Report, folder: Path, *, card: str, page: str) -> Report:
    """Writes the card, the page and both copies of the report into a release folder."""
    report = report.model_copy(
        update={"rendered": {CARD: digest(card.encode()), output.PAGE: digest(page.encode())}}
    )
    record = report.model_dump_json(indent=1).encode()
    (folder / output.MODEL / CARD).write_bytes(card.encode() + _SEAL % digest(record).encode())
    (folder / output.MODEL / REPORT).write_bytes(record)
    (folder / output.PAGE).write_bytes(page.encode())
    (folder / output.REPORT).write_bytes(record)
    return report


def unseal(card: bytes) -> tuple[bytes, str | None]:
    """The card's text, and the digest of its report if the card still ends with one."""
    match = _SEALED.search(card)
    return (card[: match.start()], match[1].decode()) if match else (card, None)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def differences(expected: Mapping[str, str | None], found: Mapping[str, str]) -> dict[str, str]:
    """By file, "changed", "added" or "removed". An expected digest of None asks only for the file."""
    changes = {}
    for name in sorted({*expected, *found}):
        if name not in found:
            changes[name] = "removed"
        elif name not in expected:
            changes[name] = "added"
        elif expected[name] not in (None, found[name]):
            changes[name] = "changed"
    return changes


def phrases(changes: Mapping[str, str]) -> list[str]:
    """Anyone may have named the files, so control characters are shown escaped."""
    return [f"{name if name.isprintable() else repr(name)} was {how}" for name, how in changes.items()]
