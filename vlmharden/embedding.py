"""The `embed` verb: fill the feature cache ahead of an audit or a release, on any number of processes."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import torch

from vlmharden.compute import choose_device
from vlmharden.features.team import join_team
from vlmharden.hub.pull import fetch_model
from vlmharden.progress import Progress
from vlmharden.stages.inputs import load_cohorts, open_images, split_cohorts
from vlmharden.stages.session import Choices, PathLike, Session
from vlmharden.stages.settling import cache_images


@dataclass(frozen=True)
class Embedded:
    """Counts for the whole job, the same in each of its processes."""

    cache: Path
    pairs: int
    skipped: int
    """Rows left out for their image."""
    new_images: int
    new_texts: int
    """Distinct inputs that were added to the cache."""


def own_device(device: torch.device) -> torch.device:
    """Each process on a host takes a GPU of its own, unless one was named."""
    if device == torch.device("cuda") and "LOCAL_RANK" in os.environ:
        return choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    return device


def embed(
    model: PathLike, cohort: PathLike, *, revision: str | None = None, **choices: Unpack[Choices]
) -> Embedded:
    """Run `model`'s backbones on what the cache lacks of `cohort` and of any external cohorts.

    Under `torchrun`, or in a process group, every process must call this. They share the work.
    """
    session = Session(**choices)
    with join_team() as team:
        session.team = team
        if team.size > 1:
            session.device = own_device(session.device)
        if team.rank:
            session.progress = Progress(quiet=True)
        cohorts = load_cohorts(session, Path(cohort), session.settings.cohort)
        inputs = split_cohorts(session, cohorts, need_training=False)
        checkpoint = session.load_checkpoint(fetch_model(str(model), revision).folder)
        inputs = open_images(session, inputs, sample=False).without_skipped(need_training=False)

        new_images = cache_images(session, inputs, checkpoint.image)
        inputs = inputs.without_skipped(need_training=False)
        new_texts = 0
        for part in inputs.parts.values():
            assert part.records.texts is not None
            texts = list(part.records.texts)
            new_texts += session.encoder.cache_texts(checkpoint.text, texts, f"{part.name} reports")
    pairs = sum(len(part.rows) for part in inputs.parts.values())
    skipped = sum(each.skips.notes["skipped_rows"] for each in cohorts.values())
    return Embedded(session.cache, pairs, skipped, new_images, new_texts)
