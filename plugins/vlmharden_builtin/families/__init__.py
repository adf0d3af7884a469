"""Built-in checkpoint families."""

from vlmharden import Register, hookimpl
from vlmharden_builtin.families.clip import Clip
from vlmharden_builtin.families.siglip import Siglip


@hookimpl
def register_families(register: Register) -> None:
    register(Clip)
    register(Siglip)
