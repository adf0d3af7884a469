"""The ground truth of phantom studies, from which both the radiograph and the report are made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from vlmharden.cohort.settings import CHEXPERT_FINDINGS

Integers = NDArray[np.int64]

CENTRAL_FINDINGS = ("Cardiomegaly", "Edema", "Enlarged Cardiomediastinum", "No Finding", "Support Devices")
"""Those that have no side."""

# Findings come in a few combinations, as real ones do, so that labels alone seldom identify a study.
_COMPANIONS = {
    "Atelectasis": ("Pleural Effusion", "Lung Opacity"),
    "Cardiomegaly": ("Edema", "Enlarged Cardiomediastinum"),
    "Consolidation": ("Pneumonia", "Lung Opacity"),
    "Edema": ("Cardiomegaly", "Pleural Effusion"),
    "Enlarged Cardiomediastinum": ("Cardiomegaly", "Support Devices"),
    "Fracture": ("Pneumothorax", "Pleural Other"),
    "Lung Lesion": ("Lung Opacity", "Pleural Other"),
    "Lung Opacity": ("Atelectasis", "Lung Lesion"),
    "Pleural Effusion": ("Atelectasis", "Support Devices"),
    "Pleural Other": ("Lung Lesion", "Fracture"),
    "Pneumonia": ("Consolidation", "Lung Opacity"),
    "Pneumothorax": ("Support Devices", "Fracture"),
    "Support Devices": ("Edema", "Atelectasis"),
}
_COMPANION_RATE = 0.35
_NORMAL_RATE = 0.24
_STOCK_REPORT_RATE = 0.62  # among normal studies

# Each detail is -1, 0 or 1 with these chances. Zero is unremarkable, and reports leave it out.
_EITHER_WAY = (0.33, 0.34, 0.33)
_SOMETIMES = (0.0, 0.6, 0.4)
_PATIENT_DETAILS = {"build": _EITHER_WAY, "spine": _EITHER_WAY, "wires": _SOMETIMES, "clips": _SOMETIMES}
_STUDY_DETAILS = {
    "volume": _EITHER_WAY,
    "rotation": _EITHER_WAY,
    "exposure": _EITHER_WAY,
    "marker": _EITHER_WAY,
    "bubble": _SOMETIMES,
    "necklace": _SOMETIMES,
    "portable": _SOMETIMES,
    "side": (0.5, 0.0, 0.5),
    "size": _EITHER_WAY,
}


@dataclass(frozen=True, eq=False)
class Cases:
    """Row-aligned arrays, one row per study."""

    patient: Integers
    female: NDArray[np.bool_]
    age: Integers
    site: Integers
    year: Integers
    findings: Mapping[str, NDArray[np.bool_]]
    details: Mapping[str, Integers]
    """Where a detail has a direction, 1 is the patient's left, which is the picture's right."""
    stock_report: NDArray[np.bool_]
    """Normal studies that get a stock text, word for word, with none of their details."""

    def __len__(self) -> int:
        return len(self.patient)


def random_stream(purpose: Literal["cohort", "model"], seed: int) -> np.random.Generator:
    """Separate streams, so that the model never trains on a cohort's phantoms, whatever the two seeds."""
    return np.random.default_rng([("cohort", "model").index(purpose), seed])


def sample_cases(studies_per_patient: Integers, rng: np.random.Generator) -> Cases:
    patients = len(studies_per_patient)
    patient = np.repeat(np.arange(patients), studies_per_patient)
    studies = len(patient)
    years_on = np.arange(studies) - np.searchsorted(patient, patient)

    findings = _sample_findings(studies, rng)
    details = {name: rng.choice(3, patients, p=p)[patient] - 1 for name, p in _PATIENT_DETAILS.items()}
    details |= {name: rng.choice(3, studies, p=p) - 1 for name, p in _STUDY_DETAILS.items()}
    one_sided = np.any([findings[name] for name in CHEXPERT_FINDINGS if name not in CENTRAL_FINDINGS], axis=0)
    details["side"] *= one_sided
    details["size"] *= one_sided
    return Cases(
        patient=patient,
        female=(rng.random(patients) < 0.5)[patient],
        age=rng.integers(20, 86, patients)[patient] + years_on,
        site=rng.integers(3, size=patients)[patient],
        year=rng.integers(2012, 2020, patients)[patient] + years_on,
        findings=findings,
        details=details,
        stock_report=findings["No Finding"] & (rng.random(studies) < _STOCK_REPORT_RATE),
    )


def _sample_findings(studies: int, rng: np.random.Generator) -> dict[str, NDArray[np.bool_]]:
    findings = {name: np.zeros(studies, dtype=bool) for name in CHEXPERT_FINDINGS}
    findings["No Finding"] = rng.random(studies) < _NORMAL_RATE
    leading = rng.integers(len(_COMPANIONS), size=studies)
    for index, (name, companions) in enumerate(_COMPANIONS.items()):
        leads = (leading == index) & ~findings["No Finding"]
        findings[name] |= leads
        for companion in companions:
            findings[companion] |= leads & (rng.random(studies) < _COMPANION_RATE)
    return findings
