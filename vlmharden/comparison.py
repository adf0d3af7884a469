"""Several mitigations and settings, tried on one set of features."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from vlmharden.errors import InputError
from vlmharden.hub.pull import fetch_model
from vlmharden.privacy.mitigation import Mitigation
from vlmharden.report.comparison import FILES, Comparison, Entry, write_comparison
from vlmharden.stages.hardening import check_mitigations
from vlmharden.stages.inputs import read_inputs
from vlmharden.stages.output import MODEL, staged
from vlmharden.stages.session import Choices, PathLike, Session
from vlmharden.stages.settling import settle_images
from vlmharden.stages.trials import Trials


@dataclass(frozen=True)
class Candidate:
    """A chain of mitigations, and options for them, such as `{"dp-head.epsilon": 1}`."""

    mitigations: Sequence[str]
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        options = (f"{key.partition('.')[2]}={value}" for key, value in self.settings.items())
        return " ".join(["+".join(self.mitigations), *options])


def compare(
    model: PathLike,
    cohort: PathLike,
    out: PathLike,
    *,
    candidates: Sequence[Candidate] = (),
    revision: str | None = None,
    **choices: Unpack[Choices],
) -> Comparison:
    """Judge each candidate as `release` would, and write a table and a plot. No weights are kept.

    Each of `mitigations` is a further candidate. With none at all, every installed mitigation is tried.
    """
    session = Session(True, **choices)
    candidates = [*candidates, *(Candidate([name]) for name in choices.get("mitigations") or ())]
    candidates = candidates or [Candidate([name]) for name in session.registry.names(Mitigation)]
    inputs = read_inputs(session, Path(cohort), need_training=True)
    for candidate in candidates:
        # Any other setting would change the first audit, which all candidates share.
        if stray := [key for key in candidate.settings if key.partition(".")[0] not in candidate.mitigations]:
            raise InputError(
                f"{stray[0]} is no option of {'+'.join(candidate.mitigations)}. Give it with --set."
            )
        check_mitigations(session.trying(candidate.mitigations, candidate.settings), inputs)

    with staged(Path(out), FILES, Comparison.read) as folder:
        source = fetch_model(str(model), revision)
        inputs = settle_images(session, inputs, source, need_training=True)
        trials = Trials(session, inputs, source)
        entries = []
        for candidate in candidates:
            attempt = session.trying(candidate.mitigations, candidate.settings)
            report = trials.run(attempt, check_mitigations(attempt, inputs), folder / MODEL)
            entries.append(Entry(name=candidate.name, report=report))
            shutil.rmtree(folder / MODEL)
        comparison = Comparison(candidates=entries)
        write_comparison(comparison, folder)
    return comparison
