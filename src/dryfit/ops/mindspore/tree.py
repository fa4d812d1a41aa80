"""Finds the parts of a MindSpore source tree, unpacked wheel or installed package."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from dryfit.errors import InputError

HOW_TO_SUPPLY = (
    "MindSpore was not found. Install it with pip install 'dryfit[mindspore]', "
    "or name a source tree or unpacked wheel with --mindspore."
)
_PACKAGE_PLACES = ("mindspore/python/mindspore", "python/mindspore", "mindspore", ".")


@dataclass(frozen=True)
class MindSporeTree:
    """``package`` holds ``mint/``. In a source tree, ``sources`` holds ``ops/op_def`` and ``ccsrc``."""

    package: Path
    sources: Path | None
    installed: bool


def open_tree(path: Path | None) -> MindSporeTree | None:
    """Without a path, the installed package if there is one. Nothing is imported."""
    spec = find_spec("mindspore")
    installed = Path(spec.origin).parent.resolve() if spec and spec.origin else None
    root = path or installed
    if root is None:
        return None
    for place in _PACKAGE_PLACES:
        package = (root / place).resolve()
        if (package / "mint" / "__init__.py").is_file():
            sources = package.parent.parent
            return MindSporeTree(
                package, sources if (sources / "ops" / "op_def").is_dir() else None, package == installed
            )
    if path is None:
        return None
    raise InputError(f"--mindspore {path} is not a MindSpore source tree or unpacked wheel: it has no mindspore/mint/.")
