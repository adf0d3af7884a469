"""Which figures stand for which attacker."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from vlmharden.report.schema import Figure, Linkage


@dataclass(frozen=True)
class Attacker:
    title: str
    audit: str
    params: dict[str, str] = field(default_factory=dict)
    hard_audit: str | None = None
    """The audit that runs this attacker among hard negatives, if it is another."""

    def made(self, figure: Figure, pool: int | None) -> bool:
        """Whether this is its Recall@1 in that random pool or, for None, among hard negatives."""
        if pool is not None:
            wanted = (self.audit, "recall@1")
        else:
            wanted = (self.hard_audit, "recall@1") if self.hard_audit else (self.audit, "hard-recall@1")
        return (
            (figure.audit, figure.metric) == wanted
            and self.params.items() <= figure.params.items()
            and pool in (None, figure.params.get("pool"))
        )


ON_OUTPUTS = (
    Attacker("cosine search", "retrieval", hard_audit="hard-negatives"),
    Attacker("realigned search", "realign"),
    Attacker("refit on the outputs", "refit", {"input": "outputs"}),
)
ON_BACKBONES = Attacker("refit on the backbones", "refit", {"input": "backbones"})
WITH_OUTSIDE_ENCODER = Attacker("image tower with an outside text encoder", "refit", {"input": "outside"})


def summarise(figures: Iterable[Figure], cohort: str, pool: int) -> Linkage:
    """The strongest attacker of each kind. Ties go to the simplest."""
    own = [figure for figure in figures if figure.cohort == cohort]

    def strongest(stage: str, attackers: Iterable[Attacker]) -> Figure | None:
        found = (f for attacker in attackers for f in own if f.stage == stage and attacker.made(f, pool))
        return max(found, key=lambda figure: figure.value, default=None)

    last = "after" if any(figure.stage == "after" for figure in own) else "before"
    return Linkage(
        before=strongest("before", ON_OUTPUTS),
        after=strongest("after", ON_OUTPUTS),
        with_weights=strongest(last, (ON_BACKBONES, WITH_OUTSIDE_ENCODER, *ON_OUTPUTS))
        if strongest(last, [ON_BACKBONES])
        else None,
    )
