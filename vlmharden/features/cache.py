"""Backbone outputs on disk: one folder per tower, of immutable shards named by their own digest.

A shard appears by an atomic rename and is never changed, so runs can share a cache and a killed run
loses only what it had not flushed. Features are derived from patient data: only the owner can read them.
"""

import hashlib
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from vlmharden.errors import InputError

KEY = np.dtype("S32")
Keys = NDArray[np.bytes_]
Entries = NDArray[np.void]


def default_cache() -> Path:
    return Path(os.environ.get("VLMHARDEN_CACHE") or user_cache_path("vlmharden"))


def key_of(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[: KEY.itemsize].encode()


def make_entries(
    keys: Keys, seen_as: Keys, loss: NDArray[np.float32], vectors: NDArray[np.float32]
) -> Entries:
    """`keys` identify the raw inputs, and `seen_as` what the backbone saw. `Encoded` explains `loss`."""
    fields = [("key", KEY), ("seen_as", KEY), ("loss", "<f4"), ("vector", "<f4", vectors.shape[1:])]
    entries = np.empty(len(keys), fields)
    entries["key"], entries["seen_as"], entries["loss"], entries["vector"] = keys, seen_as, loss, vectors
    return entries


class TowerCache:
    def __init__(self, root: Path, name: str) -> None:
        self._folder = root / name
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from error

    def find(self, wanted: Keys) -> Iterator[Entries]:
        """The stored entries among `wanted`, which is sorted. Damaged shards are deleted, to be redone."""
        for path in sorted(self._folder.glob("*.npy")):
            try:
                content = path.read_bytes()
            except FileNotFoundError:  # Another run has just deleted it.
                continue
            if key_of(content).decode() != path.stem:
                path.unlink(missing_ok=True)
                continue
            entries = np.load(io.BytesIO(content))
            nearest = np.searchsorted(wanted, entries["key"]).clip(max=len(wanted) - 1)
            if (hits := wanted[nearest] == entries["key"]).any():
                yield entries[hits]

    def add(self, entries: Entries) -> None:
        buffer = io.BytesIO()
        np.save(buffer, entries)
        content = buffer.getvalue()
        try:
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                partial = Path(scratch, "shard")
                partial.touch(mode=0o600)
                partial.write_bytes(content)
                partial.replace(self._folder / f"{key_of(content).decode()}.npy")
        except OSError as error:
            raise self._unwritable(error) from error

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(
            f"The feature cache {self._folder.parent} cannot be written ({error.strerror}). "
            "Free some space or choose another place with --cache; what is already cached is kept."
        )
