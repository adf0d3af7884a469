"""What the model is still good for."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from vlmharden import Audit, AuditContext, Measurement, NotApplicable, Options, auroc, unit
from vlmharden_builtin.audits.probe import label_columns, labels_with_cases, probe_logits

Scores = tuple[Sequence[str], NDArray[np.float64]]


class UtilityOptions(Options):
    min_cases: int = Field(10, ge=1)
    """A label is scored only if this many test patients have it and this many lack it."""


class Utility(Audit):
    """AUROC of the findings, by a linear probe and zero-shot. A probe alone cannot see a ruined text side."""

    name = "utility"
    options: UtilityOptions

    def run(self, context: AuditContext) -> Iterator[Measurement]:
        records = context.test.records
        if not records.label_names:
            raise NotApplicable("the cohort has no labels: name its label columns in cohort.labels")
        usable = labels_with_cases(records, self.options.min_cases)
        shortage = f"{self.options.min_cases} test patients with it and as many without"
        if not usable:
            raise NotApplicable(f"no label has {shortage}")
        if rare := [name for name in records.label_names if name not in usable]:
            context.note(f"A label needs {shortage}. Left out: {', '.join(rare)}.")

        scorers: dict[str, Callable[[AuditContext, Sequence[str]], Scores]] = {
            "probe-auroc": _probe,
            "zero-shot-auroc": _zero_shot,
        }
        for metric, scorer in scorers.items():
            try:
                names, scores = scorer(context, usable)
            except NotApplicable as reason:
                context.note(f"{metric} was not measured: {reason}.")
                continue
            labels = label_columns(records, names)
            basis = context.test.image.identity if scorer is _probe else None
            yield auroc(metric, scores, labels, records.patient, basis=basis)
            for i, name in enumerate(names):
                yield auroc(
                    metric, scores[:, [i]], labels[:, [i]], records.patient, {"label": name}, basis=basis
                )


def _probe(context: AuditContext, names: Sequence[str]) -> Scores:
    learnable = labels_with_cases(context.train.records, 1)
    if not (shared := [name for name in names if name in learnable]):
        raise NotApplicable("the training rows have cases of none of these labels")
    return shared, probe_logits(context.train, context.test, shared, context.settings.run.seed)


def _zero_shot(context: AuditContext, names: Sequence[str]) -> Scores:
    positive, negative = (unit(context.embed_texts(side)) for side in context.settings.prompts.of(names))
    scores = unit(context.test.image.embeddings) @ (positive - negative).T
    return names, scores.double().cpu().numpy()
