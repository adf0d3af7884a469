import ast
import subprocess
import sys
from pathlib import Path

import vlmharden

ROOT = Path(__file__).parent.parent


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_plugins_import_the_public_api_only():
    used = {name.removeprefix("vlmharden.") for name in imports("plugins") if name.startswith("vlmharden.")}
    assert used
    assert used <= set(vlmharden.__all__)


def test_the_core_never_imports_a_plugin():
    assert not [name for name in imports("vlmharden") if name.startswith("vlmharden_")]


def test_every_public_name_exists_and_is_no_module():
    assert not [name for name in vlmharden.__all__ if isinstance(getattr(vlmharden, name), type(sys))]


def test_the_command_line_starts_without_heavy_imports():
    code = "import sys, vlmharden.cli; print(*sorted({'torch', 'numpy', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
