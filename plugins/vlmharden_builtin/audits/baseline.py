"""What any diagnostic classifier gives away, with no text tower at all."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vlmharden import Audit, AuditContext, Measurement, NotApplicable, Records
from vlmharden_builtin.attack.running import Attack
from vlmharden_builtin.attack.search import Recipe, Sample, Tuner, divide_training
from vlmharden_builtin.attack.space import Space
from vlmharden_builtin.audits.probe import fitted_probe, label_columns


class Baseline(Audit):
    """What any diagnostic classifier gives away: its findings, matched to those of the reports."""

    name = "baseline"

    def run(self, context: AuditContext) -> Iterator[Measurement]:
        attack = context.once((self.name, context.test.image.identity), lambda: _attack(context))
        return attack.measurements(context, {})


def _attack(context: AuditContext) -> Attack:
    if not context.test.records.label_names:
        raise NotApplicable("the cohort has no labels: name its label columns in cohort.labels")
    tuning, _ = divide_training(context)
    probe = fitted_probe(context)

    def sample(records: Records, images: Tensor) -> Sample:
        sides = (probe.logits(images), label_columns(records, probe.names) == 1)
        return Sample.of(
            records, *(torch.from_numpy(side).to(images.device, torch.float32) for side in sides)
        )

    # Logits times labels is the log-likelihood of the report's labels, up to a constant for each image.
    recipe = Recipe("probe", lambda held: Space(held.images, held.reports, held.column))
    train, test = context.train, context.test
    tuner = Tuner(sample(train.records.take(tuning), train.image.embed(tuning)))
    return Attack(
        tuner.best_correction(recipe), test, lambda pairs: sample(pairs.records, pairs.image.embeddings)
    )
