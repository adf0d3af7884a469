"""The first pass through the backbones, which is where an image can fail to decode or turn out flat."""

import numpy as np

from vlmharden.checkpoint.checkpoint import Checkpoint
from vlmharden.checkpoint.towers import ImageTower
from vlmharden.cohort.shades import FLAT_SHARE
from vlmharden.features.encoder import Encoded
from vlmharden.stages.inputs import Inputs, Part, naming
from vlmharden.stages.session import Session
from vlmharden.stages.views import Features


class _AccountedFeatures(Features):
    """Reports to the cohort every image that is marked unusable, though a warm cache decodes none."""

    def images(self, tower: ImageTower, part: Part) -> Encoded:
        encoded = super().images(tower, part)
        with naming(part.name):
            part.files.skip(np.flatnonzero(encoded.loss >= FLAT_SHARE))
        return encoded


def embed_inputs(
    session: Session, inputs: Inputs, checkpoint: Checkpoint, *, need_training: bool
) -> tuple[Inputs, Features]:
    """The inputs less the images that had to be skipped, and their features."""
    features = _AccountedFeatures(session, inputs)
    # Where rows may be skipped, the training images cannot wait until an audit asks for them.
    everything = need_training or session.settings.cohort.max_skipped > 0
    features.embed(checkpoint, list(inputs.parts.values()) if everything else inputs.audited)
    kept = inputs.without_skipped(need_training=need_training)
    if kept.reading == inputs.reading:
        return inputs, features
    return kept, _AccountedFeatures(session, kept)
