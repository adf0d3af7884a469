"""What any diagnostic classifier gives away, with no text tower at all."""

from collections.abc import Iterator

import numpy as np
import torch

from vlmharden import Audit, AuditContext, Measurement, NotApplicable, balance, deal
from vlmharden_builtin.audits.confident_links import best_links
from vlmharden_builtin.audits.probe import fitted_probe, label_columns


class Baseline(Audit):
    """What any diagnostic classifier gives away: its findings, matched to those of the reports."""

    name = "baseline"

    def run(self, context: AuditContext) -> Iterator[Measurement]:
        records, pool = context.test.records, context.gate_pool
        if not records.label_names:
            raise NotApplicable("the cohort has no labels: name its label columns in cohort.labels")
        probe = fitted_probe(context)
        logits = torch.from_numpy(probe.logits(context.test.image.embeddings)).float()
        labels = torch.from_numpy(label_columns(records, probe.names)[records.first_rows] == 1).float()
        hits = np.empty(len(records))
        for hand in deal(records, pool, context.settings.run.seed):
            # The log-likelihood of the report's labels, up to a constant for each image.
            odds = balance(logits[hand.rows] @ labels[hand.studies].T)
            hits[hand.rows[hand.counted]] = best_links(odds, hand.truth).correct[hand.counted]
        yield Measurement.rate("recall@1", hits, records.patient, params={"pool": pool}, chance=1 / pool)
