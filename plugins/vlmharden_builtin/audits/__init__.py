"""Built-in audits."""

from vlmharden import Register, hookimpl


@hookimpl
def register_audits(register: Register) -> None:
    # Imported here because the attackers that these share import some of them in turn.
    from vlmharden_builtin.audits.attributes import Attributes
    from vlmharden_builtin.audits.baseline import Baseline
    from vlmharden_builtin.audits.confident_links import ConfidentLinks
    from vlmharden_builtin.audits.hard_negatives import HardNegatives
    from vlmharden_builtin.audits.membership import Membership
    from vlmharden_builtin.audits.realign import Realign
    from vlmharden_builtin.audits.refit import Refit
    from vlmharden_builtin.audits.retrieval import Retrieval
    from vlmharden_builtin.audits.subgroups import Subgroups
    from vlmharden_builtin.audits.utility import Utility

    for audit in (
        Retrieval,
        HardNegatives,
        Realign,
        Refit,
        ConfidentLinks,
        Attributes,
        Subgroups,
        Membership,
        Baseline,
        Utility,
    ):
        register(audit)
