"""One split of a cohort as one checkpoint sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from vlmharden.cohort.records import Indices, Records
from vlmharden.errors import NotApplicable
from vlmharden.linkage.ranking import Rings, Rivals, count_rivals
from vlmharden.linkage.vectors import map_rows, unit

Reader = Callable[[Indices], Tensor]
"""Gives one vector for each of those rows, and embeds no others."""


@dataclass(frozen=True, eq=False)
class Side:
    """The images or the texts of a split. Nothing is embedded until it is asked for."""

    load: Callable[[], Tensor]
    head: Callable[[Tensor], Tensor] | None = None
    """None when `load` gives finished embeddings."""
    identity: str | None = None
    """A digest of the whole tower, head included."""
    backbone_identity: str | None = None
    mapper: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor] = map_rows
    """Runs the head on all rows."""
    layers: Reader | None = None
    """The backbone's inner layers, pooled."""
    public: Mapping[str, Reader] = field(default_factory=dict)
    """The features of each public encoder of this side, by its name."""

    @cached_property
    def features(self) -> Tensor:
        """The backbone's output, one row per image."""
        if self.head is None:
            raise NotApplicable("it needs the model, and only embeddings were given")
        return self.load()

    @cached_property
    def embeddings(self) -> Tensor:
        """The head's output as the model gives it, not normalised, one row per image."""
        return self.load() if self.head is None else self.mapper(self.head, self.features)

    def embed(self, rows: Indices) -> Tensor:
        """`embeddings[rows]`, without running the head on the other rows."""
        return self.embeddings[rows] if self.head is None else map_rows(self.head, self.features[rows])

    def take(self, rows: Indices) -> "Side":
        def within(read: Reader) -> Reader:
            return lambda some: read(rows[some])

        return replace(
            self,
            load=lambda: (self.embeddings if self.head is None else self.features)[rows],
            layers=self.layers and within(self.layers),
            public={name: within(read) for name, read in self.public.items()},
        )


@dataclass(frozen=True, eq=False)
class Pairs:
    records: Records
    image: Side
    text: Side

    @cached_property
    def rivals(self) -> Rivals:
        """Plain cosine search, counted once for every audit that wants it."""
        return self.rank(unit(self.image.embeddings), unit(self.text.embeddings[self.records.first_rows]))

    def take(self, rows: Indices) -> "Pairs":
        return Pairs(self.records.take(rows), self.image.take(rows), self.text.take(rows))

    def rank(self, queries: Tensor, reports: Tensor) -> Rivals:
        """Rank by any dot product, of one query per row with one report per study."""
        return count_rivals(queries, reports, self.records.study, self._label_rings)

    @cached_property
    def _label_rings(self) -> Rings:
        return Rings.by_labels(self.records)
