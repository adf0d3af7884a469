"""The attackers behind the audits that ask more than how often the top report is right."""

from contextlib import suppress

from vlmharden import AuditContext, NotApplicable
from vlmharden_builtin.attack.running import Attack
from vlmharden_builtin.attack.unpaired import cosine, realigned
from vlmharden_builtin.audits.refit import Refit


def strongest(context: AuditContext) -> Attack:
    """The attack on the outputs that did best on the tuning rows."""
    attacks = [realigned(context)]
    refit = Refit(context.settings.plugins[Refit.name])
    with suppress(NotApplicable):
        attacks += [refit.on_outputs(context, size) for size in refit.sizes(context)]
    return max(attacks, key=lambda attack: attack.recipe.score)


def attackers(context: AuditContext) -> dict[str, Attack]:
    """Cosine search, and the strongest, since a scrambled space hides from cosine."""
    return {"cosine": cosine(context), "strongest": strongest(context)}
