"""What ``explain_op`` returns. The field names are the JSON keys."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

Placements = tuple[str, ...]


@dataclass(frozen=True)
class Source:
    """Where an answer was read. A compiled library has no line."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Parameter:
    """``default`` is source text, and None for a required parameter. An attribute is whatever is not a tensor."""

    name: str
    type: str = ""
    default: str | None = None
    kind: Literal["positional", "variadic", "keyword"] = "positional"
    attribute: bool = False
    description: str = ""


@dataclass(frozen=True)
class Output:
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Overload:
    """One signature. ``outputs`` are those of the call in ``example``."""

    parameters: tuple[Parameter, ...]
    returns: str
    source: Source
    primitive: str | None = None
    example: str | None = None
    outputs: tuple[Output, ...] = ()


@dataclass(frozen=True)
class Interface:
    """``parameters`` and ``outputs`` belong to the overload that the call takes."""

    parameters: tuple[Parameter, ...] = ()
    overloads: tuple[Overload, ...] = ()
    outputs: tuple[Output, ...] = ()
    constraints: tuple[str, ...] = ()


@dataclass(frozen=True)
class Step:
    """One definition on the way from a name to a kernel."""

    name: str
    source: Source


@dataclass(frozen=True)
class Kernel:
    """An ATen operator or a Primitive. ``definition`` is its YAML, and ``parallel_info`` MindSpore's own C++ rule."""

    name: str
    signature: str
    chain: tuple[Step, ...] = ()
    attributes: tuple[str, ...] = ()
    definition: str | None = None
    definition_source: Source | None = None
    parallel_info: Source | None = None


@dataclass(frozen=True)
class Rule:
    """Placements on one mesh axis under which the local results make up the whole result.

    ``uneven`` says whether it survives unequal shards, and is None where no shard can be unequal.
    """

    inputs: Placements
    outputs: Placements
    rewrite: str | None = None
    uneven: bool | None = None
    checked_on_ranks: tuple[int, ...] = ()
    depends_on: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{','.join(self.inputs)} -> {','.join(self.outputs)}"


@dataclass(frozen=True)
class ArgumentEffect:
    """How the rules change when one argument does."""

    argument: str
    value: str
    gained: tuple[str, ...]
    lost: tuple[str, ...]


@dataclass(frozen=True)
class Registration:
    """How DTensor finds the rule of one ATen operator. ``how`` is None when there is none."""

    operator: str
    how: str | None
    function: str | None = None
    source: Source | None = None


@dataclass(frozen=True)
class Behaviour:
    """What a framework did with one choice of input placements."""

    inputs: Placements
    outputs: Placements = ()
    redistributions: tuple[str, ...] = ()
    communicates: bool = False
    error: str | None = None
    wrong: str | None = None


@dataclass(frozen=True)
class DTensorSupport:
    registrations: tuple[Registration, ...] = ()
    accepted: tuple[Behaviour, ...] = ()
    redistributed: tuple[Behaviour, ...] = ()
    refused: tuple[Behaviour, ...] = ()


@dataclass(frozen=True)
class HyperParallelSupport:
    """How a checkout dispatches one name. Only the ``yaml`` path has a class, which is ``class`` in JSON."""

    key: str
    path: Literal["whitelist", "random", "yaml"]
    generation: int
    source: Source
    class_name: str | None = None
    bases: tuple[str, ...] = ()
    suffix: str | None = None
    preprocess: bool | None = None
    expand_impl: bool | None = None
    class_source: Source | None = None
    expand_impl_source: Source | None = None


@dataclass(frozen=True)
class TensorLayout:
    """A tensor on a mesh. ``local_shape`` is the first rank's, which is the largest."""

    name: str
    shape: tuple[int, ...]
    placements: Placements
    dtensor: str
    hyper_parallel: str
    local_shape: tuple[int, ...]


@dataclass(frozen=True)
class Collective:
    """``buffer_bytes`` is what the first rank passes in, and ``sent_bytes`` what it sends on a ring."""

    tensor: str
    collective: str
    axis: str
    change: str
    buffer_bytes: int
    sent_bytes: int


@dataclass(frozen=True)
class MeshPlan:
    """The cheapest way from the ``given`` layouts to ``inputs`` for which a rule holds on every axis."""

    axes: dict[str, int]
    given: tuple[TensorLayout, ...]
    inputs: tuple[TensorLayout, ...]
    outputs: tuple[TensorLayout, ...]
    collectives: tuple[Collective, ...]
    sent_bytes: int
    rewrites: tuple[str, ...]


@dataclass(frozen=True)
class Advice:
    """How to add the operator to HyperParallel. ``suffix`` is None in the second generation, which has none."""

    form: Literal["yaml entry", "subclass", "new class", "new shared base"]
    suffix: str | None
    preprocess: bool
    base_class: str
    needs_expand_impl: bool
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Explanation:
    """Everything known about one operator. ``notes`` says, by section, what is missing or approximate."""

    name: str
    call: str | None = None
    sampled: bool = False
    rules_call: str | None = None
    tensors: tuple[str, ...] = ()
    interface: Interface = Interface()
    primitives: tuple[str, ...] = ()
    aten: tuple[str, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    rules: tuple[Rule, ...] = ()
    arguments: tuple[ArgumentEffect, ...] = ()
    dtensor: DTensorSupport = DTensorSupport()
    hyper_parallel: HyperParallelSupport | None = None
    mesh: MeshPlan | None = None
    advice: Advice | None = None
    notes: dict[str, list[str]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """The document that ``dryfit op explain --json`` prints."""
        return document(self)


def document(result: Any) -> dict[str, Any]:
    """A result as a JSON document."""
    return {"format": 1, **_plain(result)}


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {{"class_name": "class"}.get(f.name, f.name): _plain(getattr(value, f.name)) for f in fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
