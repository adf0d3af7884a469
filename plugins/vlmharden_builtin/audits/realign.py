"""Undoing a scrambled space without any pairs."""

from collections.abc import Iterator

from vlmharden import Audit, AuditContext, Measurement
from vlmharden_builtin.attack.unpaired import realigned


class Realign(Audit):
    """Centres or whitens each side's outputs, and corrects for reports that attract every image."""

    name = "realign"

    def run(self, context: AuditContext) -> Iterator[Measurement]:
        attack = realigned(context)
        if not attack.recipe.score:
            context.note("There are too few training rows to tune on, so fixed settings were used.")
        return attack.measurements(context, {})
