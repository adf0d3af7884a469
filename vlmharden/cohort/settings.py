"""The `[cohort]` section of the settings."""

from typing import Literal

from pydantic import Field, field_validator

from vlmharden.plugin import Options

DicomRule = Literal["window", "min-max", "equalise"]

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
    """What a label of -1 counts as; "ignore" leaves it out of accuracy figures."""
    blank: Literal["negative", "ignore"] = "negative"
    """What a blank label, one that the report never mentions, counts as."""
    views: tuple[str, ...] | Literal["all"] | None = None
    """The views to keep, matched exactly. By default, frontal ones in a public cohort and all in a table."""
    text: Literal["full", "findings", "impression", "findings+impression"] = "full"
    """The part of each report that the model reads."""
    without_section: Literal["full", "drop"] = "full"
    """Whether a report that lacks that part is used in full or left out. Either is counted."""
    dicom: DicomRule = "window"
    """How DICOM values become shades: by the file's window, darkest to brightest, or equalised."""
    max_skipped: float = Field(default=0, ge=0, le=1)
    """The share of each cohort's rows that may be left out, and counted, for being unreadable."""

    @field_validator("views", mode="before")
    @classmethod
    def _one_or_more_views(cls, views: object) -> object:
        if views in ([], ()):
            raise ValueError('name at least one view, or "all"')
        return views.split(",") if isinstance(views, str) and views != "all" else views
