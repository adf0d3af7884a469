"""What the model is still good for."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from vlmharden import Audit, AuditContext, Measurement, NotApplicable, Options, Side, auroc, unit
from vlmharden_builtin.audits.probe import fitted_probe, label_columns, labels_with_cases

Scores = tuple[Sequence[str], NDArray[np.float64]]
Scorer = Callable[[AuditContext, Sequence[str]], Scores]


class UtilityOptions(Options):
    min_cases: int = Field(10, ge=1)
    """A label is scored only if this many test patients have it and this many lack it."""


class Utility(Audit):
    """AUROC of the findings: by a linear probe, zero-shot, and of the reports against the prompts."""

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

        declared = context.settings.prompts.declared(records.label_names)
        kept = [name for name in usable if name in declared]
        given_up = [name for name in usable if name not in declared]
        tasks: list[tuple[str, Scorer, list[str]]] = [
            ("probe-auroc", _probe, usable),
            ("zero-shot-auroc", partial(_against_prompts, context.test.image), kept),
            ("text-auroc", partial(_against_prompts, context.test.text), kept),
            ("undeclared-zero-shot-auroc", partial(_against_prompts, context.test.image), given_up),
        ]
        for metric, scorer, wanted in (task for task in tasks if task[2]):
            try:
                names, scores = scorer(context, wanted)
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
    probe = fitted_probe(context)
    if not (shared := [name for name in names if name in probe.names]):
        raise NotApplicable("the training rows have cases of none of these labels")
    return shared, probe.logits(context.test.image.embeddings)[
        :, [probe.names.index(name) for name in shared]
    ]


def _against_prompts(side: Side, context: AuditContext, names: Sequence[str]) -> Scores:
    positive, negative = (unit(context.embed_texts(texts)) for texts in context.settings.prompts.of(names))
    return names, (unit(side.embeddings) @ (positive - negative).T).double().cpu().numpy()
