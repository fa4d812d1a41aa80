"""Follows a name through a package's imports, star imports and rebindings, without running any of it."""

import ast
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dryfit.errors import InputError
from dryfit.ops.results import Source, Step

END_OF_FILE = 10**9


@dataclass(frozen=True)
class Symbol:
    """What a name leads to. ``node`` is a def, a class or the value assigned, and None for a module.

    A name from a module that has no source here is ``foreign``.
    """

    module: str
    node: Any = None
    chain: tuple[Step, ...] = ()
    foreign: str | None = None


@dataclass
class Module:
    name: str
    file: Path
    package: str
    bindings: dict[str, list[ast.stmt]] = field(default_factory=dict)
    stars: list[ast.ImportFrom] = field(default_factory=list)
    exported: set[str] | None = None

    def absolute(self, node: ast.ImportFrom) -> str:
        parent = self.package.rsplit(".", node.level - 1)[0] if node.level else ""
        return ".".join(filter(None, (parent, node.module)))


def parse_file(file: Path) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read_bytes(), str(file))
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read {file}: {error}. Repair the file, or name another tree.") from error


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from _statements([*node.orelse, *node.body])
        else:
            yield node


def _bound_names(node: ast.stmt) -> list[str]:
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.Import() | ast.ImportFrom():
            return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
        case ast.Assign():
            return [target.id for target in node.targets if isinstance(target, ast.Name)]
    return []


class Symbols:
    """Reads the package ``top`` in the folder ``package``, and other modules from ``import_folders``.

    ``generates(module, name)`` says whether a module that a build would generate has that name.
    """

    def __init__(
        self,
        package: Path,
        top: str,
        generates: Callable[[str, str], bool] = lambda module, name: False,
        import_folders: Sequence[Path] = (),
    ) -> None:
        self.package, self.top, self.generates, self.import_folders = package, top, generates, import_folders
        self._modules: dict[str, Module | None] = {}

    def file_of(self, name: str) -> Path | None:
        top, *parts = name.split(".")
        roots = [self.package] if top == self.top else [folder / top for folder in self.import_folders]
        bases = [root.joinpath(*parts) for root in roots]
        options = [file for base in bases for file in (base / "__init__.py", base.with_name(f"{base.name}.py"))]
        return next((file for file in options if file.is_file()), None)

    def module(self, name: str) -> Module | None:
        if name not in self._modules:
            file = self.file_of(name)
            self._modules[name] = self._read(name, file) if file else None
        return self._modules[name]

    @staticmethod
    def _read(name: str, file: Path) -> Module:
        module = Module(name, file, name if file.name == "__init__.py" else name.rpartition(".")[0])
        extended = False
        for node in _statements(parse_file(file).body):
            for bound in _bound_names(node):
                module.bindings.setdefault(bound, []).append(node)
            match node:
                case ast.ImportFrom(names=[ast.alias(name="*")]):
                    module.stars.append(node)
                case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List(elts=items)):
                    module.exported = {str(item.value) for item in items if isinstance(item, ast.Constant)}
                case ast.Expr(
                    value=ast.Call(func=ast.Attribute(value=ast.Name(id="__all__"), attr="extend" | "append"))
                ):
                    extended = True
        # A list built at run time is unknown, and an empty one is filled by something else.
        module.exported = None if extended else module.exported or None
        return module

    def lookup(
        self, module_name: str, name: str, before: int = END_OF_FILE, seen: frozenset[Any] = frozenset()
    ) -> Symbol | None:
        """The last binding of a name above a line, or the submodule of that name."""
        key = (module_name, name, before)
        module = self.module(module_name)
        if key in seen:
            return None
        if module is not None:
            statements = [node for node in (*module.bindings.get(name, []), *module.stars) if node.lineno < before]
            for node in sorted(statements, key=lambda node: -node.lineno):
                if found := self._follow(module, node, name, seen | {key}):
                    return found
        if self.file_of(f"{module_name}.{name}") or self.generates(f"{module_name}.{name}", ""):
            return Symbol(f"{module_name}.{name}")
        return Symbol(module_name, foreign=name) if module is None or self.generates(module_name, name) else None

    def _follow(self, module: Module, node: ast.stmt, name: str, seen: frozenset[Any]) -> Symbol | None:
        found: Symbol | None
        if isinstance(node, ast.Import):
            alias = next(a for a in node.names if (a.asname or a.name.partition(".")[0]) == name)
            return Symbol(alias.name if alias.asname else name)
        if isinstance(node, ast.ImportFrom) and node in module.stars:
            return self._through_star(module.absolute(node), name, seen)
        if isinstance(node, ast.ImportFrom):
            original = next(a.name for a in node.names if (a.asname or a.name) == name)
            found = self.lookup(module.absolute(node), original, seen=seen)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Name | ast.Attribute):
            found = self.resolve(module.name, node.value, node.lineno, seen)
        else:
            found = Symbol(module.name, node.value if isinstance(node, ast.Assign) else node)
        if found is None or (found.node is None and found.foreign is None):
            return found
        line = node.lineno
        if isinstance(node, ast.ImportFrom):
            line = next(a.lineno for a in node.names if (a.asname or a.name) == name)
        return replace(found, chain=(Step(name, Source(str(module.file), line)), *found.chain))

    def _through_star(self, module_name: str, name: str, seen: frozenset[Any]) -> Symbol | None:
        module = self.module(module_name)
        if module is None:
            return Symbol(module_name, foreign=name) if self.generates(module_name, name) else None
        hidden = name.startswith("_") if module.exported is None else name not in module.exported
        found = None if hidden else self.lookup(module_name, name, seen=seen)
        return found if found and (found.node or found.foreign) else None

    def resolve(
        self, module: str, node: ast.expr, before: int = END_OF_FILE, seen: frozenset[Any] = frozenset()
    ) -> Symbol | None:
        """A name, or a dotted path through modules."""
        if isinstance(node, ast.Name):
            return self.lookup(module, node.id, before, seen)
        if isinstance(node, ast.Attribute):
            owner = self.resolve(module, node.value, before, seen)
            if owner and owner.node is None and owner.foreign is None:
                return self.member(owner.module, node.attr, seen)
        return None

    def member(self, module: str, name: str, seen: frozenset[Any] = frozenset()) -> Symbol | None:
        # Trying the folder first spares reading a package's __init__, and all that it imports.
        if (file := self.file_of(f"{module}.{name}")) and file.name == "__init__.py":
            return Symbol(f"{module}.{name}")
        return self.lookup(module, name, seen=seen)

    def source(self, symbol: Symbol) -> Source:
        return Source(str(self.file_of(symbol.module)), symbol.node.lineno)

    def ancestry(self, symbol: Symbol) -> list[Symbol]:
        """A class and its bases, the nearest first."""
        found = [symbol]
        for each in found:
            for base in getattr(each.node, "bases", ()):
                parent = self.resolve(each.module, base, each.node.lineno)
                if parent and (parent.node or parent.foreign) and all(parent.node is not k.node for k in found):
                    found.append(parent)
        return found


def method(symbol: Symbol, name: str) -> ast.FunctionDef | None:
    body = symbol.node.body if isinstance(symbol.node, ast.ClassDef) else []
    return next((node for node in body if isinstance(node, ast.FunctionDef) and node.name == name), None)


def name_of(symbol: Symbol) -> str:
    return symbol.foreign or getattr(symbol.node, "name", symbol.module)
