"""Built-in mitigations."""

from vlmharden import Register, hookimpl
from vlmharden_builtin.mitigations.dp_head import DpHead


@hookimpl
def register_mitigations(register: Register) -> None:
    register(DpHead)
