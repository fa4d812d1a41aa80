from dataclasses import dataclass


@dataclass(frozen=True)
class Replicate:
    pass


@dataclass(frozen=True)
class Shard:
    dim: int


@dataclass(frozen=True)
class Partial:
    reduce_op: str = "sum"
