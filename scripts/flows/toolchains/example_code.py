"""Put a README's code together from the Python files in the `examples` folders.

Each file is one part of a program. Its names in capitals are its settings. It imports the names
that it needs from other parts, so that a linter can read it; those imports are left out here,
where the parts are joined.
"""

import ast
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def part_of(file: Path, **settings: Any) -> str:
    """Its code, with those values for its settings."""
    source = file.read_text("utf-8")
    lines = source.splitlines()
    for node in reversed(ast.parse(source).body):
        place = slice(node.lineno - 1, node.end_lineno)
        if _is_docstring(node) or _imports_another_part(node):
            del lines[place]
        elif (name := _assigned_name(node)) in settings:
            lines[place] = [f"{name} = {_literal(settings.pop(name))}"]
    assert not settings, f"{file} has no setting {min(settings)}"
    return "\n".join(lines).strip()


def joined(parts: Iterable[str]) -> str:
    """With all imports first."""
    lines = "\n\n\n".join(parts).splitlines()
    imports = {line for line in lines if line.startswith(("import ", "from "))}
    rest = "\n".join(line for line in lines if line not in imports).strip()
    in_order = sorted(imports, key=lambda line: (line.startswith("from "), line))
    return re.sub(r"\n{4,}", "\n\n\n", "\n".join([*in_order, "", rest, ""])).lstrip()


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imports_another_part(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and ".examples." in (node.module or "")


def _assigned_name(node: ast.stmt) -> str:
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""


def _literal(value: Any) -> str:
    """A file's name is the user's, and must not be able to end the README's block of code."""
    return ascii(value).replace("`", r"\x60")
