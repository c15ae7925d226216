"""Finds the source files that compiled code depends on, so that an edit recompiles only what it can change."""

import ast
import hashlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

_PACKAGE = "kvbaton"
_ROOT = Path(__file__).parents[3]
# An import of this package's, at any indentation. Parsing whole files would add 0.1 s to a start.
_IMPORT = re.compile(rb"^[ \t]*((?:from (?:kvbaton|\.)\S* import |import (?=kvbaton))(?:\([^)]*\)|.*))", re.MULTILINE)


@cache
def _file_of(module: str) -> Path | None:
    """Returns the file of one of this package's modules without importing it, or None for any other name."""
    if module.partition(".")[0] != _PACKAGE:
        return None
    stem = _ROOT.joinpath(*module.split("."))
    return next((path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()), None)


def _imported_by(source: bytes, package: str) -> Iterator[str]:
    """Yields the modules that a source imports, at its top or inside a function."""
    for node in ast.parse(b"\n".join(_IMPORT.findall(source))).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                child = f"{parent}.{alias.name}"
                yield child if _file_of(child) else parent


class Sources:
    """Reads each module once.

    The kernels' modules are read at the start, because a later edit or upgrade does not change the
    code that this process has imported.
    """

    def __init__(self) -> None:
        self._texts: dict[str, bytes] = {}
        self._imports: dict[str, set[str]] = {}
        for module in list(sys.modules):
            if module.startswith(f"{__package__}."):
                self.text(module)

    def text(self, module: str) -> bytes:
        if module not in self._texts:
            path = _file_of(module) or Path(inspect.getfile(sys.modules[module]))
            self._texts[module] = path.read_bytes()
        return self._texts[module]

    def _imports_of(self, module: str) -> set[str]:
        if module not in self._imports:
            path = _file_of(module)
            is_package = path is not None and path.name == "__init__.py"
            package = module if is_package else module.rpartition(".")[0]
            self._imports[module] = set(filter(_file_of, set(_imported_by(self.text(module), package))))
        return self._imports[module]

    def closure(self, modules: Iterable[str]) -> set[str]:
        """Returns those modules, and all of this package's that they import, directly or not."""
        found: set[str] = set()
        pending = set(modules)
        while pending:
            module = pending.pop()
            found.add(module)
            pending |= self._imports_of(module) - found
        return found

    def digest(self, modules: Iterable[str]) -> str:
        digests = (hashlib.sha256(self.text(module)).digest() for module in sorted(modules))
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
