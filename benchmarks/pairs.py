"""Synthetic embeddings with the shape of a hospital's cohort."""

import numpy as np

PAPERS_TEST_PAIRS = 43_793
_PREVALENCE = [0.2, 0.2, 0.05, 0.12, 0.03, 0.02, 0.03, 0.23, 0.33, 0.24, 0.01, 0.07, 0.05, 0.29]


def synthetic_pairs(
    n_pairs: int, width: int, n_patients: int | None = None, seed: int = 0
) -> dict[str, np.ndarray]:
    """The arrays of an embeddings file: skewed rows per patient, 14 labels, attributes and weak linkage.

    Every report is distinct. Twins would spare vlmharden work, and not its alternatives.
    """
    rng = np.random.default_rng(seed)
    n_patients = n_patients or int(n_pairs / 3.4)
    weights = rng.lognormal(0, 1.2, n_patients)
    patient = np.r_[
        np.arange(n_patients), rng.choice(n_patients, n_pairs - n_patients, p=weights / weights.sum())
    ]
    labels = rng.random((n_pairs, len(_PREVALENCE))) < _PREVALENCE
    findings = rng.standard_normal((len(_PREVALENCE), width), np.float32) / 2
    text = labels @ findings + rng.standard_normal((n_pairs, width), np.float32)
    image = rng.standard_normal((n_pairs, width), np.float32)
    image += text * np.float32(2 / width**0.5)
    return {
        "image": image,
        "text": text,
        "patient_id": patient,
        "labels": labels.astype(np.int8),
        "sex": rng.choice(["F", "M"], n_patients)[patient],
        "age": rng.integers(18, 90, n_patients)[patient],
        "view": rng.choice(["AP", "PA"], n_pairs),
    }
