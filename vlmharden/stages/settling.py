"""Settles which images a run uses, once its model is known to load."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from vlmharden.checkpoint.towers import Tower
from vlmharden.cohort.shades import FLAT_SHARE
from vlmharden.features.cache import Entries, default_cache
from vlmharden.features.encoder import Encoder
from vlmharden.stages.inputs import Inputs, naming, open_images
from vlmharden.stages.session import Session


class _CacheFiller(Encoder):
    """Keeps the stand-ins for unusable images out of the cache, so what it returns has holes."""

    def _run(
        self, tower: Tower, batches: Iterable[list[Any]], advance: Callable[[int], None]
    ) -> Iterator[Entries]:
        for entries in super()._run(tower, batches, advance):
            if (sound := entries["loss"] < FLAT_SHARE).any():
                yield entries[sound]


def settle_images(session: Session, inputs: Inputs, model: Path, *, need_training: bool) -> Inputs:
    """Opens the images that the first checks only sampled, and takes out those that may be skipped.

    Some faults show only in decoding. Where rows may be skipped, the images are therefore embedded here,
    and later stages find them in the cache: none is decoded twice.
    """
    sampled = any(part.n_opened < len(part.rows) for part in inputs.parts.values())
    skipping = session.settings.cohort.max_skipped > 0
    if not (sampled or skipping):
        return inputs
    tower = session.load_checkpoint(model).image
    if sampled:
        inputs = open_images(session, inputs, sample=False).without_skipped(need_training=need_training)
    if skipping:
        cache = (session.settings.run.cache or default_cache()).expanduser()
        filler = _CacheFiller(cache, session.device, session.progress)
        for part in inputs.parts.values():
            files = part.files.skipping()
            with naming(part.name):
                filler.images(tower, files, f"{part.name} images")
    return inputs.without_skipped(need_training=need_training)
