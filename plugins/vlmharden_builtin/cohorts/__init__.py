"""Built-in cohort formats."""

from vlmharden import Register, hookimpl
from vlmharden_builtin.cohorts.table import Table


@hookimpl
def register_cohorts(register: Register) -> None:
    register(Table)
