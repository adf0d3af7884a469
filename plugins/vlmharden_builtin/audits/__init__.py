"""Built-in audits."""

from vlmharden import Register, hookimpl
from vlmharden_builtin.audits.hard_negatives import HardNegatives
from vlmharden_builtin.audits.retrieval import Retrieval
from vlmharden_builtin.audits.utility import Utility


@hookimpl
def register_audits(register: Register) -> None:
    for audit in (Retrieval, HardNegatives, Utility):
        register(audit)
