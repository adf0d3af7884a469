"""The contract of mitigations. It can show that an epsilon is false, and cannot prove one true."""

from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vlmharden.checkpoint.checkpoint import Checkpoint
from vlmharden.cohort.records import Indices
from vlmharden.measure.pairs import Pairs, Side
from vlmharden.privacy.accounting import DpOptions, Mechanism, epsilon_of
from vlmharden.privacy.mitigation import Mitigated, Mitigation, MitigationContext, Outline
from vlmharden.stages.session import Session
from vlmharden.testing.contract import Contract, same_tensors
from vlmharden.testing.families import fixed_embeddings, fixed_features
from vlmharden.testing.replay import Diverged, Run, watch
from vlmharden.testing.synthetic import synthetic_records, tiny_checkpoint

_PATIENTS = 24
_ROUNDING = 1e-3
"""In clip norms."""
_REPEATS = 16


class MitigationContract(Contract[Mitigation]):
    def checkpoint(self, session: Session) -> Checkpoint:
        """Override this to test on another model than a small CLIP."""
        return tiny_checkpoint(session)

    def bounded_sum(self, context: MitigationContext) -> Tensor | None:
        """For a mitigation that adds noise itself: the sum that it noises, divided by its sensitivity."""
        return None

    def test_its_result_ships_and_the_original_is_untouched(self, tmp_path: Path) -> None:
        session = self.session(cache=tmp_path / "cache")
        context = self._context(session)
        original = context.checkpoint
        weights, embeddings = deepcopy(original.weights.tensors), fixed_embeddings(original)
        result = self._apply(session, context)
        self.require(
            same_tensors(weights, original.weights.tensors)
            and same_tensors(embeddings, fixed_embeddings(original)),
            "changed the checkpoint that it was given. Work on a deepcopy of a head.",
        )
        result.checkpoint.export(tmp_path / "model")
        held, shipped = map(
            fixed_embeddings, (result.checkpoint, session.load_checkpoint(tmp_path / "model"))
        )
        self.require(
            all(each.isfinite().all() for each in held.values()), "gives NaN or infinite embeddings."
        )
        self.require(
            all(torch.allclose(held[side], shipped[side], rtol=1e-3, atol=1e-4) for side in held),
            "returns towers that differ from the weights that ship. Use checkpoint.with_heads.",
        )

    def test_its_privacy_is_what_it_declares(self, tmp_path: Path) -> None:
        session = self.session(cache=tmp_path)
        context = self._context(session)
        recorded = watch(partial(self._apply, session, context))
        declared = recorded.result.mechanisms
        if self.plugin.privacy != "dp":
            self.require(not declared, f"returns mechanisms, but is {self.plugin.privacy!r} and not 'dp'.")
            return

        self.require(declared, "declares itself 'dp' and returned no mechanism.")
        delta, options = min(each.delta for each in declared), self.create(session).options
        self.require(delta * _PATIENTS < 1, "has a delta of one in the number of patients, or more.")
        if isinstance(options, DpOptions):
            self.require(epsilon_of(declared, delta) <= options.epsilon, "spends more than its epsilon.")
        ran = _steps(each.mechanism for each in recorded.trainings)
        own_noise = self.bounded_sum(context) is not None
        self.require(
            ran < _steps(declared) if own_noise else ran == _steps(declared),
            f"declares {dict(_steps(declared))} but ran {dict(ran)} through train_privately, as steps by "
            "(noise multiplier, sample rate). One that adds noise itself must override `bounded_sum`.",
        )
        self._check_sensitivity(session, context, recorded)
        if own_noise:
            self._check_own_noise(session, context)
        else:
            self._check_post_processing(session, context, recorded)

    def _check_sensitivity(self, session: Session, context: MitigationContext, recorded: Run) -> None:
        for neighbour in _neighbours(context):
            without = self._replay(session, neighbour, recorded)
            for whole, fewer in zip(recorded.trainings, without.trainings, strict=True):
                for total, rest, shares in zip(whole.sums, fewer.sums, whole.shares, strict=True):
                    move = total - rest
                    self.require(
                        move.norm() <= 1 + _ROUNDING,
                        f"lets one patient move the clipped sum by {move.norm():.2f} clip norms. Pass "
                        "records.patient, and let no row's loss depend on another private row.",
                    )
                    # A small move here is no bound on other cohorts, so it must be the patient's own.
                    self.require(
                        min((shares - move).norm(dim=1).min(), move.norm()) <= _ROUNDING,
                        "lets one patient change the gradients of others, as in-batch negatives and means "
                        "of the cohort do. If the loss is random, draw outside it, in `advance`.",
                    )

    def _check_post_processing(self, session: Session, context: MitigationContext, recorded: Run) -> None:
        self.require(
            _same_release(self._replay(session, context, recorded), recorded),
            "does not repeat itself given the same gradients, so it cannot be checked. Seed its public "
            "randomness from outline.settings.run.seed.",
        )
        strangers = replace(context, read_training=partial(_cohort, context.checkpoint, 1))
        for other in (*_neighbours(context), strangers):
            replayed = self._replay(session, other, recorded)
            self.require(
                _same_release(replayed, recorded),
                "lets private data reach the weights un-noised: with the same noised gradients, another "
                "cohort gives another release. Only context.outline is public.",
            )
        self.require(
            [each.patients for each in replayed.trainings] == [each.patients for each in recorded.trainings],
            "trains on a number of patients that is private. Pass every row, with a loss of 0 if unwanted.",
        )

    def _check_own_noise(self, session: Session, context: MitigationContext) -> None:
        neighbours = _neighbours(context)
        for neighbour in neighbours:
            whole, rest = self.bounded_sum(context), self.bounded_sum(neighbour)
            assert whole is not None and rest is not None
            move = (whole - rest).norm()
            self.require(
                move <= 1 + _ROUNDING, f"lets one patient move its sum by {move:.2f} times the bound."
            )

        def fixed_weights(given: MitigationContext) -> tuple[Tensor, Tensor]:
            runs = (watch(partial(self._apply, session, given)) for _ in range(_REPEATS))
            first, *others = (_flat(run.result.checkpoint) for run in runs)
            return first, (torch.stack(others) == first).all(0)

        (first, fixed), (second, also_fixed) = map(fixed_weights, (context, neighbours[0]))
        self.require(
            not (fixed & also_fixed & (first != second)).any(),
            "lets private data reach the weights un-noised: some depend on one patient and never vary "
            "between runs. Noise must come from the operating system, not from a seed.",
        )

    def _replay(self, session: Session, context: MitigationContext, recorded: Run) -> Run:
        try:
            return watch(partial(self._apply, session, context), replaying=recorded)
        except Diverged:
            raise AssertionError(
                f"{self.plugin.name} takes its mechanisms or its clip norm from private data."
            ) from None

    def _context(self, session: Session) -> MitigationContext:
        checkpoint = self.checkpoint(session)
        train = _cohort(checkpoint, 0)

        def read_training() -> Pairs:
            self.require(self.plugin.privacy != "public", "declares itself 'public' and reads the cohort.")
            return train

        return MitigationContext(
            checkpoint=checkpoint,
            outline=Outline(
                n_patients=_PATIENTS, label_names=train.records.label_names, settings=session.settings
            ),
            read_training=read_training,
            text_features=lambda texts: session.encoder.texts(checkpoint.text, texts).dense(),
            device=session.device,
            progress=session.progress,
        )

    def _apply(self, session: Session, context: MitigationContext) -> Mitigated:
        mitigation = self.create(session)
        mitigation.check(context.outline)
        result = mitigation.apply(context)
        self.require(isinstance(result, Mitigated), "returned something other than Mitigated.")
        return result


def _cohort(checkpoint: Checkpoint, seed: int) -> Pairs:
    """The first patient has many rows and outlying features. Other seeds also lack some labels."""
    records = synthetic_records(_PATIENTS, seed)
    if seed:
        records.labels[:, 0] = 0
        records.labels[records.patient % 3 == 0] = -1
    generator = torch.Generator().manual_seed(seed)
    sides = []
    for tower, sample in zip((checkpoint.image, checkpoint.text), fixed_features(checkpoint), strict=True):
        width = sample.shape[1]
        features = torch.randn(len(records), width, generator=generator)
        features[records.patient == 0] += 3 * torch.randn(width, generator=generator)
        sides.append(Side(features.clone, tower.head, checkpoint.identity(tower), tower.digest))
    return Pairs(records, *sides)


def _neighbours(context: MitigationContext) -> list[MitigationContext]:
    """The cohort without its first patient, and without its last."""

    def take(rows: Indices) -> Pairs:
        image, text = (replace(side, load=side.features[rows].clone) for side in (train.image, train.text))
        return Pairs(train.records.take(rows), image, text)

    train = context.train
    kept = (np.flatnonzero(train.records.patient != patient) for patient in (0, _PATIENTS - 1))
    return [replace(context, read_training=partial(take, rows)) for rows in kept]


def _steps(mechanisms: Iterable[Mechanism]) -> Counter[tuple[float, float]]:
    return sum((Counter({(m.noise_multiplier, m.sample_rate): m.steps}) for m in mechanisms), Counter())


def _flat(checkpoint: Checkpoint) -> Tensor:
    return torch.cat([tensor.flatten().float() for _, tensor in sorted(checkpoint.weights.tensors.items())])


def _same_release(first: Run, second: Run) -> bool:
    one, other = first.result.checkpoint, second.result.checkpoint
    return (
        same_tensors(one.weights.tensors, other.weights.tensors)
        and (one.files, one.weights.notice) == (other.files, other.weights.notice)
        and list(first.result.mechanisms) == list(second.result.mechanisms)
    )
