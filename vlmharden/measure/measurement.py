"""What audits return: figures that carry their per-patient evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vlmharden.cohort.records import Indices

Floats = NDArray[np.float64]
Params = Mapping[str, int | float | str | bool]


@dataclass(frozen=True, eq=False)
class Evidence:
    """A mean over rows, kept as totals by patient code so that patients can be resampled. Never stored."""

    totals: Floats
    counts: Floats
    floor: float
    ceiling: float
    """The worst and best mean that a patient outside the sample could have."""
    basis: str | None = None
    """The `Side.identity` of all that the figure depends on. With one basis, two figures cannot differ."""
    bounds: tuple[float, float] = (-np.inf, np.inf)
    """What the figure cannot exceed by its nature. The reported interval is cut to this."""

    @property
    def mean(self) -> float:
        return float(self.totals.sum() / self.counts.sum())


def typical_cluster(counts: Floats) -> float:
    """The number of rows of the patient to whom a random row belongs."""
    return max(float((counts**2).sum() / counts.sum()), 1.0)


@dataclass(frozen=True, eq=False)
class Measurement:
    """One figure. Without `evidence` it has no interval, so it is reported but cannot pass a limit."""

    metric: str
    value: float
    params: Params = field(default_factory=dict)
    chance: float | None = None
    evidence: Evidence | None = None
    ties_as_hits: float | None = None
    details: Params = field(default_factory=dict)
    """Facts about how it was reached that, unlike `params`, may differ between before and after."""

    @classmethod
    def rate(
        cls,
        metric: str,
        values: ArrayLike,
        patients: Indices,
        *,
        params: Params | None = None,
        chance: float | None = None,
        ties_as_hits: float | None = None,
        details: Params | None = None,
    ) -> "Measurement":
        """The mean of one value from 0 to 1 per row. `patients` holds each row's code, from `Records`."""
        rows = np.asarray(values, np.float64)
        if ((rows < 0) | (rows > 1)).any():
            raise ValueError(f"The values of the rate {metric!r} must lie between 0 and 1.")
        totals = np.bincount(patients, rows).astype(np.float64)
        evidence = Evidence(
            totals, np.bincount(patients).astype(np.float64), floor=0, ceiling=1, bounds=(0, 1)
        )
        return cls(metric, evidence.mean, params or {}, chance, evidence, ties_as_hits, details or {})
