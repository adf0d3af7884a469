"""The contract of audits."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from vlmharden.errors import NotApplicable
from vlmharden.measure.audit import Audit, AuditContext
from vlmharden.measure.measurement import Measurement
from vlmharden.testing.contract import Contract, quotes
from vlmharden.testing.synthetic import audit_context, embeddings_only, with_collapsed_text


class AuditContract(Contract[Audit]):
    def context(self, link: float) -> AuditContext:
        """Override this if the audit needs what the synthetic cohort lacks."""
        return audit_context(link=link, settings=self.session().settings)

    def test_it_measures_without_quoting_a_report_or_changing_its_context(self) -> None:
        notes: list[str] = []
        context = replace(self.context(0.7), note=notes.append)
        before = _state(context)
        found = self._measure(context)
        self.require(found, "measured nothing on a cohort with labels, attributes and training rows.")
        self.require(_state(context) == before, "changed its context, which the other audits share.")
        said = " | ".join(
            [*notes, *(f"{each.metric} {each.params} {each.details}" for each in found.values())]
        )
        texts = [pairs.records.texts for pairs in (context.test, context.train)]
        private = (text for column in texts if column is not None for text in column)
        self.require(not quotes(said, private), "quotes a report, which would be published.")

    def test_before_and_after_can_be_paired_and_repeat_exactly(self) -> None:
        first, audit = self.context(0.7), self.create(self.session())
        before = self._measure(first, audit)
        after = self._measure(replace(self.context(0.2), memory=first.memory), audit)
        self.require(
            before.keys() == after.keys(),
            "names its figures differently for another model. Move what varies from `params` to `details`.",
        )
        afresh = self._measure(self.context(0.2))
        self.require(
            after.keys() == afresh.keys()
            and all(math.isclose(after[key].value, afresh[key].value, abs_tol=1e-6) for key in after),
            "gives other figures when run afresh. Seed it from context.settings.run.seed, keep no state, "
            "and put the identity of each side that it uses into the key of context.once.",
        )

    def test_it_measures_or_declines_bare_embeddings(self) -> None:
        context = self.context(0.7)
        self._measure(
            replace(
                context, test=embeddings_only(context.test), training=None, text_encoder=None, gated=False
            )
        )

    def test_it_measures_or_declines_an_external_cohort_without_labels(self) -> None:
        context = self.context(0.7)
        records = context.test.records
        bare = replace(records, labels=records.labels[:, :0], label_names=(), attributes={})
        self._measure(replace(context, test=replace(context.test, records=bare), external=True))

    def test_it_measures_or_declines_a_collapsed_model(self) -> None:
        context = self.context(0.7)
        test, training = map(with_collapsed_text, (context.test, context.train))
        self._measure(replace(context, test=test, training=training))

    def _measure(self, context: AuditContext, audit: Audit | None = None) -> dict[Hashable, Measurement]:
        try:
            found = list((audit or self.create(self.session())).run(context))
        except NotApplicable as reason:
            self.require(str(reason), "raised NotApplicable without a reason.")
            return {}
        for each in found:
            self.require(isinstance(each, Measurement), "returned something other than a Measurement.")
            scalars = [each.value, each.chance or 0, *each.params.values(), *each.details.values()]
            self.require(
                all(isinstance(scalar, str) or math.isfinite(scalar) for scalar in scalars),
                f"returned NaN or infinity for {each.metric}.",
            )
            self.require(
                each.evidence is None or len(each.evidence.counts) <= _most_patients(context),
                f"counts more patients for {each.metric} than there are. Give records.patient for each row.",
            )
        named: dict[Hashable, Measurement] = {(m.metric, frozenset(m.params.items())): m for m in found}
        self.require(len(named) == len(found), "returned a metric twice with the same params.")
        return named


def _most_patients(context: AuditContext) -> int:
    return sum(pairs.records.n_patients for pairs in (context.test, context.training) if pairs)


def _state(context: AuditContext) -> list[Any]:
    arrays: list[Any] = []
    for pairs in (context.test, context.train):
        records = pairs.records
        arrays += [
            records.patient,
            records.study,
            records.labels,
            records.texts,
            *records.attributes.values(),
        ]
        arrays += [
            tensor for side in (pairs.image, pairs.text) for tensor in (side.features, side.embeddings)
        ]
        arrays += [pairs.rivals.above, pairs.rivals.tied]
    return [np.asarray(array).tolist() for array in arrays]
