"""One side of a dual encoder: input preparation, a frozen backbone and a head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL.Image import Image
from torch import Tensor, nn


class Head(nn.Module):
    """Turns one cached vector per input into the embedding: `after(projection(before(features)))`.

    `stored_as` maps each submodule's path here to its path in the checkpoint, such as
    `{"projection": "text_projection"}`. Each row is handled on its own, which DP training relies on.
    `stored_transposed` names the projection's weight where the checkpoint keeps it as inputs x outputs.
    """

    def __init__(
        self,
        projection: nn.Linear,
        stored_as: Mapping[str, str],
        *,
        before: nn.Module | None = None,
        after: nn.Module | None = None,
        stored_transposed: str | None = None,
    ) -> None:
        super().__init__()
        self.before = before or nn.Identity()
        self.projection = projection
        self.after = after or nn.Identity()
        self.tensor_names = {
            f"{path}.{key}": f"{stored}.{key}"
            for path, stored in stored_as.items()
            for key in self.get_submodule(path).state_dict()
        }
        if stored_transposed:
            self.tensor_names["projection.weight"] = stored_transposed
        self._transposed = stored_transposed
        self.eval().requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        embeddings: Tensor = self.after(self.projection(self.before(features)))
        return embeddings

    def stored_tensors(self) -> dict[str, Tensor]:
        """This head's tensors under their names in the checkpoint. They share its memory."""
        state = self.state_dict()
        return {
            stored: state[key].T if stored == self._transposed else state[key]
            for key, stored in self.tensor_names.items()
        }


class Tokens(NamedTuple):
    ids: list[int]
    """Special tokens included, padding not."""
    truncated: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Tower:
    backbone: nn.Module
    """Maps a list of prepared inputs to one feature vector each, on the device that it was moved to."""
    head: Head
    digest: str
    """Changes whenever the backbone's weights or the preparation of inputs do. Keys the feature cache."""

    def n_tokens(self, prepared: Any) -> int | None:
        """How many of an input's positions are not padding. None if all are."""
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageTower(Tower):
    prepare: Callable[[Image], Tensor]
    """From a decoded 8-bit image, grey or RGB, to the backbone's input. Called from several threads."""
    n_patches: Callable[[Tensor], int] | None = None
    """Only for a backbone that pads its batches: how many patches a prepared image has."""

    def n_tokens(self, prepared: Tensor) -> int | None:
        return self.n_patches(prepared) if self.n_patches else None


@dataclass(frozen=True, eq=False, kw_only=True)
class TextTower(Tower):
    tokenize: Callable[[Sequence[str]], list[Tokens]]
    """The backbone receives the lists of ids, and pads them itself."""
    vocabulary: Callable[[], list[str]]
    """Each token on its own as text, by id."""

    def n_tokens(self, prepared: list[int]) -> int:
        return len(prepared)
