"""Reads signatures and docstrings, and matches a call's arguments to parameters."""

import ast
import inspect
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from dryfit.ops.calls import Call, Constant, TensorSpec
from dryfit.ops.results import Overload, Parameter, Source

NO_LITERAL = object()
_LIST_TYPE = re.compile(r"tuple|list|sequence|_size|\[\d*\]", re.IGNORECASE)
_NUMBER_TYPE = re.compile(r"int|float|number|scalar\b|bool|complex|_size|any|union\[dim", re.IGNORECASE)


def parameter(name: str, type_text: str, default: str | None, kind: Any = "positional") -> Parameter:
    type_text = re.sub(r"\b_(int|float|bool|complex|str|dtype|device|layout)\b", r"\1", type_text)
    attribute = not takes_tensor(type_text) if type_text else default is not None and default != "None"
    return Parameter(name, type_text, default, kind, attribute)


def takes_tensor(type_text: str) -> bool:
    return re.search(r"(?<!!)tensor", type_text, re.IGNORECASE) is not None


def takes_list(type_text: str) -> bool:
    return _LIST_TYPE.search(type_text) is not None


def is_dim(name: object) -> bool:
    """Whether a parameter of this name picks dims, and so is no size or position."""
    return re.fullmatch(r"(\w+_)?(dims?|axis|axes|dimension)\d?|source|destination", str(name)) is not None


def split_commas(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text):
        depth += (token in "([") - (token in ")]")
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts if part.strip()]


def schema_parameters(text: str) -> tuple[Parameter, ...]:
    """Parameters written ``type name=default``, as in ATen schemas. The type may be absent."""
    parameters, kind = [], "positional"
    for part in split_commas(text):
        if part == "*":
            kind = "keyword"
            continue
        head, has_default, default = part.partition("=")
        type_text, _, name = head.strip().rpartition(" ")
        own_kind = "variadic" if name.startswith("*") else kind
        parameters.append(parameter(name.lstrip("*"), type_text, default if has_default else None, own_kind))
        kind = "keyword" if own_kind == "variadic" else kind
    return tuple(parameters)


def overload_of(node: ast.FunctionDef, file: str) -> Overload:
    """The signature of a ``def``, with the types and descriptions that its docstring adds."""

    def text(expression: ast.expr | None) -> str:
        return ast.unparse(expression) if expression else ""

    arguments = node.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + list(arguments.defaults)
    rows = [(argument, default, "positional") for argument, default in zip(positional, defaults, strict=True)]
    rows += [(arguments.vararg, None, "variadic")] if arguments.vararg else []
    rows += [(*pair, "keyword") for pair in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
    parameters = [parameter(a.arg, text(a.annotation), text(default) or None, kind) for a, default, kind in rows]
    documented = described(parameters, ast.get_docstring(node) or "")
    return Overload(documented, text(node.returns), Source(file, node.lineno))


def doc_entries(docstring: str, *headings: str) -> list[str]:
    """The entries under headings such as ``Args:``, each on one line."""
    entries: list[str] = []
    heading_indent = entry_indent = None
    for line in filter(str.strip, inspect.cleandoc(docstring).splitlines()):
        indent = len(line) - len(line.lstrip())
        if line.strip().rstrip(":").lower() in headings:
            heading_indent, entry_indent = indent, None
        elif heading_indent is None or indent <= heading_indent:
            heading_indent = None
        elif entry_indent is None or indent <= entry_indent:
            entry_indent = indent
            entries.append(line.strip())
        else:
            entries[-1] += " " + line.strip()
    return [re.sub(r":\w+:(?=`)|`", "", entry) for entry in entries]


def described(parameters: Iterable[Parameter], docstring: str) -> tuple[Parameter, ...]:
    documented: dict[str, tuple[str, str]] = {}
    for entry in doc_entries(docstring, "args", "arguments", "keyword args", "keyword arguments"):
        if found := re.match(r"\*?(\w+) ?(?:\((.*?)\))?: ?(.*)", entry):
            documented.setdefault(found[1], ((found[2] or "").removesuffix(", optional"), found[3]))
    result = []
    for known in parameters:
        type_text, description = documented.get(known.name, ("", ""))
        typed = known if known.type else parameter(known.name, type_text, known.default, known.kind)
        result.append(replace(typed, description=description))
    return tuple(result)


def signature_text(parameters: Sequence[Parameter], types: bool = True) -> str:
    words, starred = [], False
    for each in parameters:
        if each.kind == "keyword" and not starred:
            words.append("*")
        starred = starred or each.kind != "positional"
        word = ("*" if each.kind == "variadic" else "") + each.name + (f": {each.type}" if types and each.type else "")
        words.append(word if each.default is None else f"{word}={each.default}")
    return f"({', '.join(words)})"


def default_value(of: Parameter) -> Any:
    """The default as a value, or NO_LITERAL."""
    try:
        value = ast.literal_eval(of.default or "")
    except (ValueError, SyntaxError):
        return NO_LITERAL
    return NO_LITERAL if value is ... else value


def bind(parameters: Sequence[Parameter], call: Call) -> dict[str, Any] | None:
    """The given arguments by name, or None if their number or names do not fit."""
    bound: dict[str, Any] = {}
    rest = list(call.args)
    for each in parameters:
        if each.kind == "variadic":
            bound[each.name], rest = tuple(rest), []
        elif each.kind == "positional" and rest:
            bound[each.name] = rest.pop(0)
    names = {each.name for each in parameters}
    if rest or any(key in bound or key not in names for key in call.kwargs):
        return None
    bound |= call.kwargs
    return bound if all(each.name in bound or each.default is not None for each in parameters) else None


def _fits(each: Parameter, value: Any) -> bool:
    if not each.type:
        return True
    if each.kind == "variadic":
        return all(_fits(replace(each, kind="positional"), item) for item in value)
    if isinstance(value, TensorSpec):
        return takes_tensor(each.type)
    if isinstance(value, list | tuple):
        has_tensors = any(isinstance(item, TensorSpec) for item in value)
        has_numbers = re.search("int|float|_size|scalar", each.type, re.IGNORECASE) is not None
        return takes_list(each.type) and (takes_tensor(each.type) if has_tensors else has_numbers)
    if isinstance(value, Constant):
        return re.search("type|format|layout", each.type, re.IGNORECASE) is not None
    if isinstance(value, str):
        return re.search("str|device|literal", each.type, re.IGNORECASE) is not None
    if value is None:
        return each.default == "None" or re.search(r"None|\?|Optional", each.type) is not None
    if type(value) is int and re.fullmatch(r"bool( \| None|\?)?", each.type):
        return False
    return _NUMBER_TYPE.search(each.type) is not None


def matching_overload(overloads: Sequence[Overload], call: Call) -> Overload | None:
    """The first overload whose types fit or, since stubs are not exact, the first whose names do."""
    bindings = [(each, bound) for each in overloads if (bound := bind(each.parameters, call)) is not None]
    for overload, bound in bindings:
        if all(_fits(each, bound[each.name]) for each in overload.parameters if each.name in bound):
            return overload
    return bindings[0][0] if bindings else None


def with_argument(parameters: Sequence[Parameter], call: Call, name: str, value: Any) -> Call:
    """The call with one argument set, by position where that is possible."""
    position = next(index for index, each in enumerate(parameters) if each.name == name)
    kind = parameters[position].kind
    if kind == "variadic":
        return replace(call, args=(*call.args[:position], *value))
    if kind == "positional" and name not in call.kwargs and position <= len(call.args):
        return replace(call, args=(*call.args[:position], value, *call.args[position + 1 :]))
    return replace(call, kwargs={**call.kwargs, name: value})
