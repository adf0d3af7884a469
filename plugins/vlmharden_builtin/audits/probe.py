"""A linear probe of the findings on image embeddings."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vlmharden import Pairs, Records, unit

MAX_ROWS = 50_000
"""A linear probe gains next to nothing from more."""


def labels_with_cases(records: Records, least: int) -> list[str]:
    """The labels that at least `least` patients have, and at least `least` lack."""
    return [
        name
        for name, column in zip(records.label_names, records.labels.T, strict=True)
        if all(len(np.unique(records.patient[column == value])) >= least for value in (0, 1))
    ]


def label_columns(records: Records, names: Sequence[str]) -> NDArray[np.int8]:
    return records.labels[:, [records.label_names.index(name) for name in names]]


def probe_logits(train: Pairs, test: Pairs, names: Sequence[str], seed: int) -> NDArray[np.float64]:
    """Test rows x labels, from one logistic regression per label.

    Inputs are centred and given one common scale, so that turning or shifting the space changes nothing.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    labels = label_columns(train.records, names)
    fitted, scored = (unit(pairs.image.embeddings).cpu().numpy() for pairs in (train, test))
    centre = fitted.mean(0)
    scale = np.sqrt(fitted.var(0).mean()) or 1.0
    scored = (scored - centre) / scale
    order = np.random.default_rng(seed).permutation(len(fitted))

    logits = []
    for column in labels.T:
        # Each class is capped on its own, so that a rare finding keeps all its cases.
        rows = np.concatenate([order[column[order] == value][: MAX_ROWS // 2] for value in (0, 1)])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(C=2 / fitted.shape[1], max_iter=200)
            model.fit((fitted[rows] - centre) / scale, column[rows])
        logits.append(model.decision_function(scored))
    return np.stack(logits, axis=1).astype(np.float64)
