"""Settles which images a run uses, once its model and the public encoders are known to load."""

from vlmharden.checkpoint.towers import ImageTower
from vlmharden.hub.pull import Source
from vlmharden.stages.inputs import Inputs, naming, open_images
from vlmharden.stages.session import Session


def settle_images(session: Session, inputs: Inputs, source: Source, *, need_training: bool) -> Inputs:
    """Opens the images that the first checks only sampled, and takes out those that may be skipped.

    Some faults show only in decoding. Where rows may be skipped, the images are therefore embedded here,
    and later stages find them in the cache: none is decoded twice.
    """
    session.public_encoders(source)
    sampled = any(part.n_opened < len(part.rows) for part in inputs.parts.values())
    skipping = session.settings.cohort.max_skipped > 0
    if not (sampled or skipping):
        return inputs
    tower = session.original(source.folder).image
    if sampled:
        inputs = open_images(session, inputs, sample=False).without_skipped(need_training=need_training)
    if skipping:
        cache_images(session, inputs, tower)
    return inputs.without_skipped(need_training=need_training)


def cache_images(session: Session, inputs: Inputs, tower: ImageTower) -> int:
    """Has each cohort skip the images that cannot be decoded. Returns how many were added to the cache."""
    added = 0
    for part in inputs.parts.values():
        files = part.files.skipping()
        with naming(part.name):
            added += session.encoder.cache_images(tower, files, f"{part.name} images")
    return added
