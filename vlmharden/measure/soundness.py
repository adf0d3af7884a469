"""Signs that a low linkage figure comes from broken input and not from privacy."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from vlmharden.cohort.records import Records
from vlmharden.features.encoder import Encoded
from vlmharden.linkage.vectors import distinct_rows, unit
from vlmharden.measure.pairs import Pairs

MIN_SPREAD = 1e-3
"""Unit vectors this close to their mean are ranked by rounding errors."""
MOSTLY = 0.8


def unusable_embeddings(pairs: Pairs) -> Iterator[str]:
    """Faults with which nothing can be measured."""
    for name, side in (("image", pairs.image), ("text", pairs.text)):
        largest = side.embeddings.abs().amax(1)
        if broken := int((~largest.isfinite() | (largest == 0)).sum()):
            yield f"{broken:,} of {len(largest):,} {name} embeddings are zero or not finite"


def collapsed_embeddings(pairs: Pairs) -> Iterator[str]:
    reports = pairs.text.embeddings[pairs.records.first_rows]
    for name, embeddings, most_alike in (("image", pairs.image.embeddings, 0.5), ("text", reports, MOSTLY)):
        if _is_collapsed(unit(embeddings), most_alike):
            yield f"the {name} embeddings have collapsed: most of them are the same or nearly so"


def misread_inputs(records: Records, images: Encoded, texts: Encoded) -> Iterator[str]:
    if np.median(images.loss) > MOSTLY:
        yield "most images are almost flat, as when 16-bit pixels were clipped on export"
    assert records.texts is not None
    written, seen = len(set(records.texts)), len(np.unique(texts.index))
    if seen < written / 2:
        yield (
            f"the model reads {written:,} different reports as only {seen:,}: a shared heading may fill "
            "its token limit, or its tokenizer may not know their language"
        )


def _is_collapsed(vectors: Tensor, most_alike: float) -> bool:
    commonest = np.bincount(distinct_rows(vectors)[1]).max()
    sample = vectors[:: len(vectors) // 2048 + 1]
    spread = (sample - sample.median(0).values).norm(dim=1).quantile(MOSTLY)
    return bool(commonest > max(most_alike * len(vectors), 1) or spread < MIN_SPREAD)
