"""One image in several rows."""

from collections.abc import Hashable, Iterable

from vlmharden.cohort.cohort import Cohort
from vlmharden.cohort.skips import Fault


def shared_images(cohort: Cohort, identities: Iterable[tuple[int, Hashable]]) -> tuple[dict[int, Fault], int]:
    """The rows whose image another patient has too, and the number of repeats within one patient.

    Two such patients are one person, who could sit on both sides of the split and would count twice under
    DP; or one of the rows has the wrong image. Nothing tells which, so every such row is at fault.
    """
    rows_of: dict[Hashable, list[int]] = {}
    for row, identity in identities:
        rows_of.setdefault(identity, []).append(row)
    patient = cohort.records.patient
    faults: dict[int, Fault] = {}
    repeats = 0
    for rows in (rows for rows in rows_of.values() if len(rows) > 1):
        other = next((row for row in rows if patient[row] != patient[rows[0]]), None)
        if other is None:
            repeats += len(rows) - 1
            continue
        message = (
            f"its image is also listed under another patient ({cohort.places.name(other)}); "
            "give both rows one patient id, or remove the wrong one"
        )
        faults |= dict.fromkeys(rows, Fault("image under two patients", message))
    return faults, repeats
