"""All of a side's blocks as one short vector, for the attackers that fit many times over."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vlmharden import Sample

_AXES = 96


def joined(sample: Sample) -> tuple[Tensor, Tensor]:
    """The images and the reports, each as the leading principal axes of every block, side by side."""

    def side(blocks: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([block[:, :_AXES] for block in blocks.values()], 1)

    return side(sample.principal.images), side(sample.principal.reports)
