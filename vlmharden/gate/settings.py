"""The `[gate]` section. Rates and AUROCs are fractions: one AUROC point is 0.01."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from vlmharden.plugin import Options

_LARGEST_POOL = 10_000
"""Attackers score a pool as one matrix. A smaller pool only helps them."""


def _off(value: object) -> object:
    """TOML has no null, so `false` switches a limit off. `true` would otherwise be read as 1."""
    if value is True:
        raise ValueError("give a number, or false to switch the limit off")
    return None if value is False else value


Share = Annotated[Annotated[float, Field(ge=0, lt=1)] | None, BeforeValidator(_off)]
Reduction = Annotated[Annotated[float, Field(gt=0, lt=1)] | None, BeforeValidator(_off)]


class Limit(Options):
    """A limit on any audit's figure, on every cohort: one `[[gate.limits]]` table."""

    audit: str
    metric: str
    params: dict[str, int | float | str | bool] = Field(default_factory=dict)
    """Selects the figure with exactly these parameters or, failing that, all that include them."""
    max: float | None = None
    min: float | None = None
    min_reduction: Reduction = None
    """The share of its excess over chance that the figure must lose."""
    max_loss: float | None = Field(None, ge=0)
    """How far the figure may fall."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if all(bound is None for bound in (self.max, self.min, self.min_reduction, self.max_loss)):
            raise ValueError("needs one of max, min, min_reduction and max_loss")
        return self


class GateSettings(Options):
    """What a release must show in order to pass."""

    threat: Literal["outputs", "weights"] = "outputs"
    """Whose attack decides the verdict: someone who can query the model, or someone who holds its weights."""
    pool: Annotated[int, AfterValidator(lambda size: min(size, _LARGEST_POOL))] = Field(1000, ge=2)
    """The random pool in which linkage is judged, cut to 10,000 and to the number of studies."""
    min_reduction: Reduction = 0.75
    """The share of the original's added linkage that must go, at every level. `false` needs `max_recall`."""
    max_recall: Share = None
    """A limit on the strongest attacker's Recall@1. Only this can pass an original that adds nothing."""
    least_known: int = Field(0, ge=0)
    """Leaves out the levels with fewer known pairs, for an owner who grants that attackers have this many."""
    min_known: int = Field(500, ge=20)
    """With fewer known pairs, or under half as many held-out ones, attackers are too weak for a pass."""
    attributes: bool = True
    """Whether attackers also know the cohort's sex, age and view. Off only if no shared data have them."""
    age_band: int = Field(1, ge=1)
    """How many years of age the shared data cannot tell apart."""
    hard_negatives: bool = True
    """Whether linkage is also judged among reports with the same findings. Needs labels."""
    max_probe_loss: Share = 0.03
    """The linear probe's greatest loss of AUROC, or `false`. It reads what the threat hands out."""
    max_zero_shot_loss: Share = 0.02
    """The greatest loss of zero-shot AUROC, with both prompts or the positive one alone, or `false`."""
    max_top1_loss: Share = 0.05
    """The greatest loss of accuracy of a softmax over the positive prompts, or `false`."""
    max_text_loss: Share = 0.05
    """The greatest loss of text AUROC, or `false`. It stops a head that ignores reports."""
    max_epsilon: float = Field(1.0, ge=0)
    """The greatest epsilon of all the release's mitigations together."""
    max_delta: float = Field(1e-5, gt=0, lt=1)
    """The greatest delta at which that epsilon may be stated."""
    limits: tuple[Limit, ...] = ()
    """Further limits, on any audit."""

    def hard_pool(self, n_studies: int) -> int:
        """How many of the pool's reports are the hard negatives: the quarter with the nearest findings."""
        return max(min(self.pool, n_studies) // 4, 2)

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, values: Any) -> Any:
        """Settings stored by 0.1.0. The stricter of two limits stays, and a limit switched off stays off."""
        if not isinstance(values, dict):
            return values
        values = dict(values)
        limits = [values.pop("max_weights_recall", None), values.get("max_recall")]
        if values.get("threat") == "weights" and (
            given := [x for x in limits if x is not None and x is not False]
        ):
            values["max_recall"] = min(map(float, given))
        if values.get("max_zero_shot_loss") is False:
            values.setdefault("max_top1_loss", False)
        return values

    @model_validator(mode="after")
    def _limits_linkage(self) -> Self:
        if self.min_reduction is None and self.max_recall is None:
            raise ValueError("min_reduction can be switched off only if max_recall is set")
        return self
