"""Reading a cohort through its format's plugin, with every check that needs no model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vlmharden.cohort import cells
from vlmharden.cohort.cohort import Cohort
from vlmharden.cohort.columns import Columns
from vlmharden.cohort.format import CohortFormat, RawCohort
from vlmharden.cohort.normalise import check_row_count, normalise
from vlmharden.cohort.settings import CHEXPERT_FINDINGS, CohortSettings
from vlmharden.errors import InputError, PluginError


def load_cohort(
    path: Path, formats: Sequence[CohortFormat], settings: CohortSettings, *, external: bool = False
) -> Cohort:
    """An `external` cohort may lack label columns, and its split is ignored."""
    try:
        cohort_format = _choose_format(path, formats)
        raw = cohort_format.read(path)
    except OSError as error:
        raise InputError(f"Cannot read the cohort {path}: {error.strerror}. Check the path.") from None
    if any(len(column) != len(raw.row_numbers) for column in (raw.images, *raw.columns.values())):
        raise PluginError(f"Cohort format {cohort_format.name!r} returned columns of different lengths.")
    check_row_count(len(raw.row_numbers))
    columns = Columns(raw.columns, raw.row_numbers)
    cohort = normalise(
        columns,
        settings,
        labels=columns,
        label_names=_label_names(columns, settings, external),
        images=raw.images,
        texts=columns.read("text", cells.report),
        external=external,
    )
    _check_images_exist(raw)
    return replace(cohort, notes={**raw.notes, "format": cohort_format.name, **cohort.notes})


def _choose_format(path: Path, formats: Sequence[CohortFormat]) -> CohortFormat:
    if not path.exists():
        raise InputError(f"The cohort {path} does not exist. Check the path.")
    matches = [candidate for candidate in formats if candidate.recognises(path)]
    if not matches:
        raise InputError(
            f"No cohort format recognises {path} (tried: {', '.join(found.name for found in formats)}). "
            "Give a .csv or .tsv file with the columns image, text and patient_id."
        )
    if len(matches) > 1:
        names = " and ".join(repr(match.name) for match in matches)
        raise PluginError(f"Cohort formats {names} each recognise {path}. Uninstall all but one.")
    return matches[0]


def _label_names(columns: Columns, settings: CohortSettings, external: bool) -> Sequence[str]:
    findings = [name for name in CHEXPERT_FINDINGS if name in columns]
    if settings.labels is None:
        return findings
    if external and settings.labels:
        return [name for name in settings.labels if name in columns] or findings
    return settings.labels


def _check_images_exist(raw: RawCohort) -> None:
    missing = [
        row
        for row, image in zip(raw.row_numbers, raw.images, strict=True)
        # Unlike Path.is_file, this does not raise on a name that is too long, which would quote the cell.
        if isinstance(image, Path) and not os.path.isfile(image)  # noqa: PTH113
    ]
    if missing:
        raise InputError(
            f"Row {missing[0]}: the image file does not exist ({len(missing):,} of {len(raw.images):,} "
            "are missing). Check the paths, which start from the table's folder."
        )
