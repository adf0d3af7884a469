"""Every split as one checkpoint, or one embeddings file, sees it."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vlmharden.checkpoint.checkpoint import Checkpoint
from vlmharden.checkpoint.towers import Head, ImageTower, TextTower, Tower
from vlmharden.cohort.embeddings import Embeddings
from vlmharden.compute import FastLinearLayers
from vlmharden.features.encoder import Encoded
from vlmharden.features.matrix import map_rows_to_disk
from vlmharden.linkage.vectors import map_rows
from vlmharden.measure.pairs import Pairs, Side
from vlmharden.measure.soundness import misread_inputs
from vlmharden.stages.inputs import Inputs, Part, naming
from vlmharden.stages.session import Session


@dataclass(frozen=True, eq=False)
class View:
    pairs: dict[str, Pairs]
    text_encoder: Callable[[Sequence[str]], Tensor] | None = None


class Features:
    """Backbone outputs for the run's splits. Checkpoints that share a backbone share its outputs."""

    def __init__(self, session: Session, inputs: Inputs) -> None:
        self._session = session
        self._inputs = inputs
        self._encoded: dict[tuple[str, str], Encoded] = {}

    def embed(self, checkpoint: Checkpoint, parts: Sequence[Part]) -> None:
        """Images go first, since they are what may turn out unreadable."""
        self._session.progress.say(f"Checked {sum(len(part.files.keys) for part in parts):,} image files")
        for part in parts:
            self.images(checkpoint.image, part)
        for part in parts:
            self.texts(checkpoint.text, part)

    def problems(self, checkpoint: Checkpoint) -> Iterator[str]:
        for part in self._inputs.audited:
            images, texts = self.images(checkpoint.image, part), self.texts(checkpoint.text, part)
            yield from (
                f"In the {part.name} cohort, {fault}."
                for fault in misread_inputs(part.records, images, texts)
            )

    def images(self, tower: ImageTower, part: Part) -> Encoded:
        if (key := (tower.digest, part.name)) not in self._encoded:
            files = part.files
            with naming(part.name):
                self._encoded[key] = self._session.encoder.images(tower, files, f"{part.name} images")
        return self._encoded[key]

    def texts(self, tower: TextTower, part: Part) -> Encoded:
        if (key := (tower.digest, part.name)) not in self._encoded:
            assert part.records.texts is not None
            self._encoded[key] = self._session.encoder.texts(
                tower, list(part.records.texts), f"{part.name} reports"
            )
        return self._encoded[key]

    def public_text(self, tower: TextTower, texts: Sequence[str]) -> Tensor:
        # With no text at all, only the backbone could tell how wide the result is.
        encoded = self._session.encoder.texts(tower, texts if len(texts) else ["a"], "public text")
        return encoded.dense()[: len(texts)].to(self._session.device)

    def view(self, checkpoint: Checkpoint) -> View:
        device = self._session.device
        image_head, text_head = (_runner(tower.head, device) for tower in (checkpoint.image, checkpoint.text))

        def side(tower: Tower, head: Callable[[Tensor], Tensor], encoded: Callable[[], Encoded]) -> Side:
            mapper = partial(map_rows_to_disk, folder=self._session.encoder.folder(tower))
            return Side(
                lambda: encoded().dense().to(device), head, checkpoint.identity(tower), tower.digest, mapper
            )

        def pairs(part: Part) -> Pairs:
            return Pairs(
                part.records,
                side(checkpoint.image, image_head, partial(self.images, checkpoint.image, part)),
                side(checkpoint.text, text_head, partial(self.texts, checkpoint.text, part)),
            )

        return View(
            {name: pairs(part) for name, part in self._inputs.parts.items()},
            lambda texts: map_rows(text_head, self.public_text(checkpoint.text, texts)),
        )


def view_of_embeddings(session: Session, inputs: Inputs, image: Embeddings, text: Embeddings) -> View:
    def rows_of(embeddings: Embeddings, part: Part) -> Tensor:
        whole = len(part.rows) == len(embeddings)
        return torch.from_numpy(embeddings if whole else embeddings[part.rows]).to(session.device)

    return View(
        {
            name: Pairs(part.records, Side(partial(rows_of, image, part)), Side(partial(rows_of, text, part)))
            for name, part in inputs.parts.items()
        }
    )


def _runner(head: Head, device: torch.device) -> Callable[[Tensor], Tensor]:
    on_device = deepcopy(head).to(device)

    def run(features: Tensor) -> Tensor:
        with torch.no_grad(), FastLinearLayers():
            return on_device.forward(features)

    return run
