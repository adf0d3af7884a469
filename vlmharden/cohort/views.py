"""Which projections are used."""

from collections import Counter
from collections.abc import Sequence

from vlmharden.cohort import cells
from vlmharden.cohort.columns import Columns
from vlmharden.cohort.format import Notes
from vlmharden.errors import InputError

# A cell could hold anything, so the report names only views that are made of these words.
_WORDS = {
    *("AP", "PA", "L", "LL", "RL", "LAT", "LATERAL", "FRONTAL", "AXIAL", "LLD", "RLD", "LAO", "RAO", "LPO"),
    *("RPO", "SWIMMERS", "XTABLE", "SUPINE", "ERECT", "HORIZONTAL", "COSTAL", "OBLIQUE"),
}


def choose_views(columns: Columns, views: Sequence[str] | None, *, external: bool) -> tuple[list[int], Notes]:
    """The rows whose view is exactly one of `views`: `AP AXIAL` is not `AP`."""
    everything = list(range(len(columns)))
    if views is None:
        return everything, {"views": "all"}
    if "view" not in columns:
        if external:
            return everything, {"views": "all, since the cohort does not record them"}
        raise InputError("The cohort has no column 'view'. Add one, or --set cohort.views=all.")
    found = columns.read("view", cells.ATTRIBUTES["view"])
    wanted = [view.strip().upper() for view in views]
    left_out = Counter(_name(view) for view in found if view not in wanted)
    if left_out.total() == len(found):
        raise InputError(
            f"No image has the view {' or '.join(wanted)} (found: {', '.join(left_out)}). "
            "Change cohort.views."
        )
    notes: Notes = {"views": ", ".join(wanted)}
    notes |= {f"excluded: view {name}": count for name, count in sorted(left_out.items())}
    return [row for row in everything if found[row] in wanted], notes


def _name(view: str) -> str:
    return (view or "blank") if _WORDS.issuperset(view.replace("_", " ").split()) else "other"
