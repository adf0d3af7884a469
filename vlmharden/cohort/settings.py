"""The `[cohort]` section of the settings."""

from typing import Literal

from pydantic import Field

from vlmharden.plugin import Options

CHEXPERT_FINDINGS = (
    "Atelectasis",
    "Cardiomegaly",
    "Consolidation",
    "Edema",
    "Enlarged Cardiomediastinum",
    "Fracture",
    "Lung Lesion",
    "Lung Opacity",
    "No Finding",
    "Pleural Effusion",
    "Pleural Other",
    "Pneumonia",
    "Pneumothorax",
    "Support Devices",
)


class CohortSettings(Options):
    """How a cohort is read and split."""

    labels: tuple[str, ...] | None = None
    """The label columns. By default, those named after one of the 14 CheXpert findings."""
    test_fraction: float | None = Field(default=None, gt=0, le=1)
    """Share of patients to hold out, by a stable hash of the id. Replaces the cohort's own split."""
    uncertain: Literal["negative", "positive", "ignore"] = "negative"
    """What a label of -1 counts as; "ignore" leaves it out of accuracy figures. Blank is always absent."""
