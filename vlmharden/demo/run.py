"""The whole release on invented data."""

from pathlib import Path
from typing import Unpack

from vlmharden.demo import DEMO_PATIENTS
from vlmharden.demo.cohort import write_cohort
from vlmharden.demo.model import DEFAULT_STEPS, write_model
from vlmharden.errors import InputError
from vlmharden.pipeline import release
from vlmharden.report.schema import Report
from vlmharden.stages.output import REPORT, staged
from vlmharden.stages.session import Choices, PathLike, Session


def run_demo(out: PathLike, *, push_to: str | None = None, **choices: Unpack[Choices]) -> Report:
    """Draw phantoms into `out/cohort`, train a small CLIP on others into `out/source`, and release it."""
    out = Path(out)
    choices["synthetic"] = True
    progress = Session(**choices).progress
    progress.say(
        "Everything in this demo is synthetic: drawn radiographs, templated reports and a toy model."
    )
    marker = out / "cohort" / "SYNTHETIC.txt"
    if not (marker.is_file() and (out / "source").is_dir()):
        if taken := [name for name in ("cohort", "source", REPORT) if (out / name).exists()]:
            raise InputError(
                f"{out} already has {' and '.join(taken)}, not from a demo. Choose another --out."
            )
        with staged(out) as folder:
            progress.say("Drawing phantoms")
            write_cohort(folder / "cohort", patients=DEMO_PATIENTS)
            (folder / marker.relative_to(out)).write_text("Drawn by `vlmharden demo`. No patient is real.\n")
            with progress.bar("Training a small CLIP", DEFAULT_STEPS) as advance:
                write_model(folder / "source", on_step=lambda: advance(1))
    return release(out / "source", out / "cohort" / "pairs.csv", out, push_to=push_to, **choices)
