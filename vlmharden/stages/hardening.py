"""Applies the mitigations in turn, and accounts for what they spent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from vlmharden.checkpoint.checkpoint import Checkpoint
from vlmharden.errors import PluginError
from vlmharden.privacy.accounting import Mechanism, epsilon_of
from vlmharden.privacy.mitigation import Mitigation, MitigationContext, Outline
from vlmharden.privacy.randomness import GENERATOR
from vlmharden.report.schema import Privacy, SpentMechanism
from vlmharden.stages.inputs import TRAIN, Inputs
from vlmharden.stages.session import Session
from vlmharden.stages.views import Features


@dataclass(frozen=True, eq=False)
class Hardened:
    checkpoint: Checkpoint
    privacy: Privacy


def check_mitigations(session: Session, inputs: Inputs) -> Outline:
    records = inputs.parts[TRAIN].records
    outline = Outline(
        n_patients=records.n_patients, label_names=records.label_names, settings=session.settings
    )
    for mitigation in session.mitigations:
        mitigation.check(outline)
    return outline


def harden(session: Session, checkpoint: Checkpoint, features: Features, outline: Outline) -> Hardened:
    spent: list[tuple[Mitigation, Mechanism]] = []
    for mitigation in session.mitigations:
        session.progress.say(f"Hardening: {mitigation.name}")
        result = mitigation.apply(
            MitigationContext(
                checkpoint=checkpoint,
                outline=outline,
                training=None if mitigation.privacy == "public" else features.view(checkpoint).pairs[TRAIN],
                text_features=partial(features.public_text, checkpoint.text),
                device=session.device,
                progress=session.progress,
            )
        )
        if (mitigation.privacy == "dp") != bool(result.mechanisms):
            raise PluginError(
                f"The mitigation {mitigation.name} declares itself {mitigation.privacy!r} but returned "
                f"{len(result.mechanisms)} mechanisms. A 'dp' mitigation must return some, and no other may."
            )
        checkpoint = result.checkpoint
        spent += [(mitigation, mechanism) for mechanism in result.mechanisms]
    return Hardened(checkpoint, _account(session.mitigations, spent))


def _account(mitigations: Sequence[Mitigation], spent: Sequence[tuple[Mitigation, Mechanism]]) -> Privacy:
    mechanisms = [mechanism for _, mechanism in spent]
    delta = min((mechanism.delta for mechanism in mechanisms), default=0.0)
    epsilon = epsilon_of(mechanisms, delta) if mechanisms else 0.0
    private = all(mitigation.privacy != "non-private" for mitigation in mitigations)
    return Privacy(
        epsilon=epsilon if private else None,
        delta=delta if private else None,
        mechanisms=[
            SpentMechanism(mitigation=mitigation.name, **mechanism.model_dump(exclude={"delta"}))
            for mitigation, mechanism in spent
        ],
        accountant="Rényi DP of the Poisson-sampled Gaussian mechanism, by opacus",
        randomness=GENERATOR,
    )
