"""The record that `pull` leaves in its folder, so that the card can name the source with no network."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from vlmharden.errors import InputError
from vlmharden.hub.files import sha256, weight_files

ORIGIN = "vlmharden-source.json"


class _Pinned(BaseModel):
    repo_id: str | None
    """None for a local folder, like `commit`."""
    commit: str | None


class CompanionOrigin(_Pinned):
    files: list[str]


class Origin(_Pinned):
    public: bool | None
    companions: list[CompanionOrigin]
    files: dict[str, str]
    """SHA-256 by name."""

    def describes(self, folder: Path) -> bool:
        """False once a file has changed, or other weights have been put beside the pulled ones."""
        present = {path.name for path in folder.iterdir() if path.is_file()}
        return (
            self.files.keys() <= present
            and weight_files(present) == weight_files(self.files)
            and all(sha256(folder / name) == digest for name, digest in self.files.items())
        )


def read_origin(folder: Path) -> Origin | None:
    try:
        return Origin.model_validate_json((folder / ORIGIN).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise InputError(
            f"{folder / ORIGIN} is damaged. Pull the model again, or delete that file."
        ) from None
