"""AUROC as a mean over rows, so that it is resampled and paired like any rate."""

import numpy as np
from numpy.typing import NDArray

from vlmharden.cohort.records import Indices
from vlmharden.measure.measurement import Evidence, Floats, Measurement, Params, typical_cluster


def auroc(
    metric: str,
    scores: Floats,
    labels: NDArray[np.int8],
    patients: Indices,
    params: Params | None = None,
    *,
    basis: str | None = None,
) -> Measurement:
    """The macro AUROC of rows x labels. Rows labelled -1 are left out; each label needs both classes.

    Each row carries its DeLong influence: how far its own ranking lies from the AUROC, over the size of
    its class. The imagined patient of `resampling` is one case of the most delicate label that the model
    ranks at random instead of as usual.
    """
    if not np.isfinite(scores).all():
        raise ValueError(f"The scores behind {metric!r} are not finite.")
    rows, n_labels = labels.shape
    values = np.zeros(rows)
    reach = 0.0
    for column, truth in zip(scores.T, labels.T, strict=True):
        positive, negative = truth == 1, truth == 0
        beaten = _share_below(column[positive], column[negative])
        beating = 1 - _share_below(column[negative], column[positive])
        values += beaten.mean()
        for members, placement in ((positive, beaten), (negative, beating)):
            values[members] += (placement - beaten.mean()) * rows / len(placement)
            cases = typical_cluster(np.bincount(patients[members]).astype(np.float64))
            reach = max(reach, cases * rows / len(placement))

    counts = np.bincount(patients).astype(np.float64)
    value = float(values.mean() / n_labels)
    swing = reach / (n_labels * typical_cluster(counts))
    evidence = Evidence(
        np.bincount(patients, values / n_labels).astype(np.float64),
        counts,
        floor=value - swing * value / 2,
        ceiling=value + swing * (1 - value) / 2,
        basis=basis,
        bounds=(0, 1),
    )
    return Measurement(metric, value, params or {}, chance=0.5, evidence=evidence)


def _share_below(scores: Floats, others: Floats) -> Floats:
    """For each score, the share of `others` below it, with ties as halves."""
    ordered = np.sort(others)
    below = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return below / (2.0 * len(others))
