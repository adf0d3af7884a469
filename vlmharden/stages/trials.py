"""One embedding and one first audit, on which any number of mitigations can be tried."""

from pathlib import Path

from vlmharden.checkpoint.licence import with_notices
from vlmharden.hub.pull import Source
from vlmharden.privacy.ledger import Ledger
from vlmharden.privacy.mitigation import Outline
from vlmharden.report.schema import Report
from vlmharden.stages.auditing import run_audits
from vlmharden.stages.hardening import harden
from vlmharden.stages.inputs import TRAIN, Inputs
from vlmharden.stages.output import check_room
from vlmharden.stages.reporting import audit_report, with_model, with_verdict
from vlmharden.stages.session import Session
from vlmharden.stages.views import Features


class Trials:
    def __init__(self, session: Session, inputs: Inputs, source: Source) -> None:
        """Embeds the cohort and audits the original."""
        self._inputs, self._source = inputs, source
        ledger = Ledger(session.settings.run.ledger)
        self._original = session.original(source.folder)
        self._features = Features(session, inputs, session.public_encoders(source))
        self._features.embed(self._original, list(inputs.parts.values()))
        train = inputs.parts[TRAIN]
        patients = train.cohort.patient_hashes[train.cohort.records.patient[train.rows]]
        self._account = ledger.account(patients, train.files.keys)
        self._before = run_audits(session, self._features.view(self._original), "before", gated=True)

    def run(self, session: Session, outline: Outline, folder: Path) -> Report:
        """Mitigates, exports to `folder`, reloads from there, audits again and judges."""
        check_room(folder.parent, sum(tensor.nbytes for tensor in self._original.weights.tensors.values()))
        hardened = harden(session, self._original, self._features, outline, self._account)
        with_notices(hardened.checkpoint, self._source).export(folder)
        shipped = session.load_checkpoint(folder)
        outcome = self._before + run_audits(session, self._features.view(shipped), "after", gated=True)
        report = audit_report(session, self._inputs, outcome)
        report = with_model(report, self._inputs, self._source, self._original, self._features)
        return with_verdict(report, session, self._inputs, outcome, hardened.privacy)
