"""The operator YAML of a source tree, from which MindSpore's build generates much of its Python."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from dryfit.ops.results import Overload, Parameter, Source
from dryfit.ops.signatures import parameter
from dryfit.ops.yaml_files import Entry, read_entries

_GENERATED_PACKAGE = "mindspore.ops.auto_generate"
_GENERATED_FILES = ("gen_ops_def", "gen_ops_prim", "gen_extend_func", "pyboost_inner_prim")
OVERLOAD_MODULE = "mindspore.ops.functional_overload"


@dataclass(frozen=True)
class Definition:
    entry: Entry

    def _setting(self, section: str, key: str) -> str | None:
        return (self.entry.value.get(section) or {}).get(key)

    @property
    def primitive(self) -> str:
        return self._setting("class", "name") or "".join(word.capitalize() for word in self.entry.name.split("_"))

    @property
    def function(self) -> str | None:
        return None if self._setting("function", "disable") else self._setting("function", "name") or self.entry.name

    @property
    def attributes(self) -> tuple[str, ...]:
        return tuple(name for name, argument in self.entry.value["args"].items() if argument.get("prim_init"))

    @property
    def overload(self) -> Overload:
        parameters = []
        for name, argument in self.entry.value["args"].items():
            types = [str(argument.get("dtype", "")), *filter(None, re.split(r", *", argument.get("type_cast", "")))]
            types = ["str"] if argument.get("arg_handler") == "str_to_enum" else types
            parameters.append(
                parameter(name, "|".join(types), str(argument["default"]) if "default" in argument else None)
            )
        returns = ", ".join(str(result.get("dtype")) for result in (self.entry.value.get("returns") or {}).values())
        return Overload(tuple(parameters), returns, self.entry.source, self.primitive)


class Definitions:
    """Empty for a wheel."""

    def __init__(self, sources: Path | None) -> None:
        self.sources = sources

    @cached_property
    def all(self) -> list[Definition]:
        folders = [self.sources / "ops" / "op_def" / name for name in ("yaml", "func_op")] if self.sources else []
        files = sorted(file for folder in folders for file in folder.rglob("*.yaml") if file.parent.name != "doc")
        entries = [entry for file in files for entry in read_entries(file)]
        return [Definition(entry) for entry in entries if isinstance(entry.value, dict) and entry.value.get("args")]

    @cached_property
    def by_primitive(self) -> dict[str, Definition]:
        return {definition.primitive: definition for definition in self.all}

    @cached_property
    def by_generated_name(self) -> dict[str, Definition]:
        instances = {f"{each.entry.name}_{end}": each for each in self.all for end in ("op", "impl")}
        return instances | self.by_primitive | {each.function: each for each in self.all if each.function}

    def generates(self, module: str, name: str) -> bool:
        """With an empty name, whether the module itself is generated."""
        if self.sources is None:
            return False
        if module == OVERLOAD_MODULE:
            return not name or bool(self.overloads(name))
        inside = module == _GENERATED_PACKAGE or module in [f"{_GENERATED_PACKAGE}.{file}" for file in _GENERATED_FILES]
        return inside and (not name or name in self.by_generated_name)

    def overloads(self, function: str, aliased: bool = False) -> list[Overload]:
        """The overloads of a compiled function, from ``api_def``."""
        file = self.sources and self.sources / "ops" / "api_def" / f"{function}.yaml"
        found = []
        for entry in read_entries(file) if file and file.is_file() else []:
            for row in entry.value if isinstance(entry.value, list) else [entry.value]:
                if "alias" in row and not aliased:
                    return self.overloads(row["alias"], aliased=True)
                definition = next((d for d in self.all if Path(d.entry.source.file).name == row.get("op_yaml")), None)
                if definition and "function" in row.get("interface", ""):
                    keywords = re.split(r", *", row.get("kwonlyargs", ""))
                    parameters = tuple(_as_keyword(each, keywords) for each in definition.overload.parameters)
                    found.append(replace(definition.overload, parameters=parameters, source=entry.source))
        return found

    @cached_property
    def parallel_infos(self) -> dict[str, Source]:
        """MindSpore's own sharding rules, by Primitive."""
        folder = self.sources and self.sources / "ccsrc" / "frontend" / "parallel" / "ops_info"
        found = {}
        for file in sorted(folder.glob("*.h")) if folder else []:
            for line, text in enumerate(file.read_text("utf-8", "replace").splitlines(), start=1):
                if declared := re.match(r"class (?:\w+ )?(\w+)Info\b[^;]*$", text):
                    found[declared[1]] = Source(str(file), line)
        return found


def _as_keyword(each: Parameter, keywords: list[str]) -> Parameter:
    return replace(each, kind="keyword") if each.name in keywords else each
