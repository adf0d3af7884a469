"""Every split as one checkpoint, or one embeddings file, sees it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from vlmharden.checkpoint.checkpoint import Checkpoint
from vlmharden.checkpoint.towers import Head, ImageTower, TextTower, Tower
from vlmharden.cohort.embeddings import Embeddings
from vlmharden.cohort.records import Indices
from vlmharden.compute import FastLinearLayers
from vlmharden.features.encoder import Encoded, Output
from vlmharden.features.matrix import map_rows_to_disk
from vlmharden.linkage.vectors import RowCache, map_rows
from vlmharden.measure.pairs import Pairs, Reader, Side
from vlmharden.measure.soundness import misread_inputs
from vlmharden.models.public import PublicEncoder, small_pixels
from vlmharden.stages.inputs import TRAIN, Inputs, Part, naming
from vlmharden.stages.session import Session


@dataclass(frozen=True, eq=False)
class View:
    pairs: dict[str, Pairs]
    text_encoder: Callable[[Sequence[str]], Tensor] | None = None
    public_text: Mapping[str, Callable[[Sequence[str]], Tensor]] = field(default_factory=dict)


class Features:
    """Backbone outputs for the run's splits. Checkpoints that share a backbone share its outputs."""

    def __init__(self, session: Session, inputs: Inputs, public: Sequence[PublicEncoder] = ()) -> None:
        self.public = public
        self._session = session
        self._inputs = inputs
        self._encoded: dict[tuple[str, str], Encoded] = {}
        self._readers: dict[tuple[str, str, bool, str], Reader] = {}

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

    def reader(self, tower: Tower, part: Part, output: Output, what: str) -> Reader:
        """Of the training rows, only those asked for are embedded. Audited rows are all used."""
        encoder, device, cache = self._session.encoder, self._session.device, RowCache(len(part.rows))

        def compute(rows: Indices) -> Tensor:
            if isinstance(tower, ImageTower):
                with naming(part.name):
                    files = part.files.take(part.rows[rows])
                    encoded = encoder.images(tower, files, f"{part.name} images{what}", output)
            else:
                assert isinstance(tower, TextTower) and part.records.texts is not None
                encoded = encoder.texts(
                    tower, list(part.records.texts[rows]), f"{part.name} reports{what}", output
                )
            if not (vectors := encoded.dense().to(device)).isfinite().all():
                raise ValueError("Features that are not finite would weaken the attackers.")
            return vectors if output == "layers" else _runner(tower.head, device)(vectors)

        def read(rows: Indices) -> Tensor:
            return cache.get(rows, compute, everything=part.name != TRAIN)

        return self._readers.setdefault((what, tower.digest, isinstance(tower, ImageTower), part.name), read)

    def view(self, checkpoint: Checkpoint) -> View:
        device = self._session.device
        image_head, text_head = (_runner(tower.head, device) for tower in (checkpoint.image, checkpoint.text))
        public_images = {"pixels": small_pixels()} | {e.name: e.image for e in self.public if e.image}
        public_texts = {each.name: each.text for each in self.public if each.text}

        def side(
            part: Part,
            tower: Tower,
            head: Callable[[Tensor], Tensor],
            encoded: Callable[[], Encoded],
            public: Mapping[str, Tower],
        ) -> Side:
            return Side(
                lambda: encoded().dense().to(device),
                head,
                checkpoint.identity(tower),
                tower.digest,
                partial(map_rows_to_disk, folder=self._session.encoder.folder(tower)),
                self.reader(tower, part, "layers", ""),
                {name: self.reader(each, part, "vector", f" by {name}") for name, each in public.items()},
            )

        def pairs(part: Part) -> Pairs:
            image, text = checkpoint.image, checkpoint.text
            return Pairs(
                part.records,
                side(part, image, image_head, partial(self.images, image, part), public_images),
                side(part, text, text_head, partial(self.texts, text, part), public_texts),
            )

        def encoder(tower: TextTower) -> Callable[[Sequence[str]], Tensor]:
            head = _runner(tower.head, device)
            return lambda texts: map_rows(head, self.public_text(tower, texts))

        return View(
            {name: pairs(part) for name, part in self._inputs.parts.items()},
            encoder(checkpoint.text),
            {name: encoder(tower) for name, tower in public_texts.items()},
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
