"""Writes a synthetic cohort: phantom radiographs and a table of their reports."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from vlmharden.cohort.settings import CHEXPERT_FINDINGS
from vlmharden.demo.cases import random_stream, sample_cases
from vlmharden.demo.phantoms import draw
from vlmharden.demo.reports import write_reports

_COLUMNS = (
    "image",
    "text",
    "patient_id",
    "study_id",
    "sex",
    "age",
    "view",
    "site",
    "year",
    *CHEXPERT_FINDINGS,
)
_SITES = ("north", "south", "west")
_STUDY_COUNT_CHANCES = (0.2, 0.35, 0.3, 0.15)  # of 1, 2, 3 and 4 studies
_SECOND_IMAGE_RATE = 0.1


def write_cohort(folder: Path, *, patients: int, seed: int = 0) -> Path:
    """Write `pairs.csv` and `images/` into the folder, and return the table's path.

    Cohorts of different seeds share no ids, so one can serve as another's external cohort.
    """
    rng = random_stream("cohort", seed)
    cases = sample_cases(1 + rng.choice(len(_STUDY_COUNT_CHANCES), patients, p=_STUDY_COUNT_CHANCES), rng)
    reports = write_reports(cases, rng)
    studies = np.repeat(np.arange(len(cases)), 1 + (rng.random(len(cases)) < _SECOND_IMAGE_RATE))

    (folder / "images").mkdir(parents=True, exist_ok=True)
    table = folder / "pairs.csv"
    with table.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for row, (study, pixels) in enumerate(zip(studies, draw(cases, studies, rng), strict=True)):
            image = f"images/phx{seed}-image-{row:06d}.png"
            Image.fromarray(pixels).save(folder / image, compress_level=1)
            writer.writerow(
                [
                    image,
                    reports[study],
                    f"phx{seed}-patient-{cases.patient[study]:06d}",
                    f"phx{seed}-study-{study:06d}",
                    "F" if cases.female[study] else "M",
                    cases.age[study],
                    "AP" if cases.details["portable"][study] else "PA",
                    _SITES[cases.site[study]],
                    cases.year[study],
                    *(int(cases.labels[name][study]) for name in CHEXPERT_FINDINGS),
                ]
            )
    return table
