"""The plugin kind that changes a checkpoint."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import torch
from torch import Tensor

from vlmharden.checkpoint.checkpoint import Checkpoint
from vlmharden.measure.pairs import Pairs
from vlmharden.plugin import Plugin
from vlmharden.privacy.accounting import Mechanism
from vlmharden.progress import Progress
from vlmharden.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Outline:
    """What is treated as public about a run. Step counts, rates and prompts may depend on this alone."""

    n_patients: int
    label_names: tuple[str, ...]
    settings: Settings


@dataclass(frozen=True, eq=False, kw_only=True)
class MitigationContext:
    checkpoint: Checkpoint
    outline: Outline
    read_training: Callable[[], Pairs]
    text_features: Callable[[Sequence[str]], Tensor]
    """Runs the checkpoint's text backbone on public text, through the cache."""
    device: torch.device
    progress: Progress

    @cached_property
    def train(self) -> Pairs:
        """Refused to a mitigation that declares itself public. No mitigation sees held-out rows."""
        return self.read_training()


@dataclass(frozen=True, eq=False)
class Mitigated:
    checkpoint: Checkpoint
    mechanisms: Sequence[Mechanism] = ()
    """Every use of private rows. The epsilon is worked out from these, never taken on a plugin's word."""


class Mitigation(Plugin):
    privacy: ClassVar[Literal["dp", "public", "non-private"]]
    """`public` reads no cohort row and costs nothing. `non-private` has no epsilon and never passes."""
    control: ClassVar[bool] = False
    """A control is there to be compared with. It runs like any other, and never passes."""
    gives_up: ClassVar[str] = ""
    """What no longer works afterwards, in a plain sentence for the card."""

    def check(self, outline: Outline) -> None:
        """Raise `InputError` now, before anything is embedded, if the options cannot work."""

    @abstractmethod
    def apply(self, context: MitigationContext) -> Mitigated:
        """Return a new checkpoint, and leave the context's as it is."""
