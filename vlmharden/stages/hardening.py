"""Applies the mitigations in turn, and accounts for what they spent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from vlmharden.checkpoint.checkpoint import Checkpoint
from vlmharden.errors import PluginError
from vlmharden.measure.pairs import Pairs
from vlmharden.privacy.accounting import Mechanism, epsilon_of
from vlmharden.privacy.ledger import Account
from vlmharden.privacy.mitigation import Mitigated, Mitigation, MitigationContext, Outline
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


def harden(
    session: Session, checkpoint: Checkpoint, features: Features, outline: Outline, account: Account
) -> Hardened:
    spent: list[tuple[Mitigation, Mechanism]] = []
    for mitigation in session.mitigations:
        session.progress.say(f"Hardening: {mitigation.name}")
        result = _apply(session, mitigation, checkpoint, features, outline)
        account.enter(mitigation.name, result.mechanisms)
        checkpoint = result.checkpoint
        spent += [(mitigation, mechanism) for mechanism in result.mechanisms]
    return Hardened(checkpoint, _privacy(session.mitigations, spent, account))


def _apply(
    session: Session, mitigation: Mitigation, checkpoint: Checkpoint, features: Features, outline: Outline
) -> Mitigated:
    """Holds the mitigation to what it declares."""
    declares = f"The mitigation {mitigation.name} declares itself {mitigation.privacy!r}"
    has_read = False

    def read_training() -> Pairs:
        nonlocal has_read
        if mitigation.privacy == "public":
            raise PluginError(f"{declares}, so it may not read the cohort.")
        has_read = True
        return features.view(checkpoint).pairs[TRAIN]

    result = mitigation.apply(
        MitigationContext(
            checkpoint=checkpoint,
            outline=outline,
            read_training=read_training,
            text_features=partial(features.public_text, checkpoint.text),
            device=session.device,
            progress=session.progress,
        )
    )
    if mitigation.privacy == "dp" and has_read and not result.mechanisms:
        raise PluginError(f"{declares} and read the cohort, but returned no mechanism to account for.")
    return result


def _privacy(
    mitigations: Sequence[Mitigation], spent: Sequence[tuple[Mitigation, Mechanism]], account: Account
) -> Privacy:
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
        composed=account.composed(delta or None),
        accountant="Rényi DP of the Poisson-sampled Gaussian mechanism, by opacus",
        randomness=GENERATOR,
    )
