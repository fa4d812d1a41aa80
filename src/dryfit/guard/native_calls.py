"""Library functions that open a path in native code, past Python's file functions. Each gets the overlay's path."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from dryfit.guard.overlay import Overlay
from dryfit.patching import Patches


class NativeCall(NamedTuple):
    module: str
    name: str
    position: int  # of the path, counting self
    keyword: str
    mode: str  # "r" reads, "w" replaces, "a" changes, "folder" fills; with "mode=r" the next argument may say otherwise


NATIVE_CALLS = [
    NativeCall("torch.serialization", "save", 1, "f", "w"),
    NativeCall("torch.serialization", "load", 0, "f", "r"),
    NativeCall("torch.jit._script", "RecursiveScriptModule.save", 1, "f", "w"),
    NativeCall("torch._C", "ScriptFunction.save", 1, "filename", "w"),
    NativeCall("torch.jit._serialization", "load", 0, "f", "r"),
    NativeCall("torch.export", "save", 1, "f", "w"),
    NativeCall("torch.export", "load", 0, "f", "r"),
    NativeCall("torch.autograd.profiler", "profile.export_chrome_trace", 1, "path", "w"),
    NativeCall("safetensors", "serialize_file", 1, "filename", "w"),
    NativeCall("safetensors", "safe_open", 0, "filename", "r"),
    NativeCall("tokenizers", "Tokenizer.save", 1, "path", "w"),
    NativeCall("tokenizers", "Tokenizer.from_file", 0, "path", "r"),
    NativeCall("sentencepiece", "SentencePieceProcessor.LoadFromFile", 1, "arg", "r"),
    NativeCall("sqlite3.dbapi2", "connect", 0, "database", "a"),
    NativeCall("pyarrow", "memory_map", 0, "path", "mode=r"),
    NativeCall("pyarrow", "OSFile", 0, "path", "mode=r"),
    NativeCall("pyarrow", "create_memory_map", 0, "path", "w"),
    NativeCall("pyarrow", "output_stream", 0, "source", "w"),
    NativeCall("pyarrow.ipc", "RecordBatchFileWriter.__init__", 1, "sink", "w"),
    NativeCall("pyarrow.ipc", "RecordBatchStreamWriter.__init__", 1, "sink", "w"),
    NativeCall("pyarrow.parquet.core", "ParquetWriter.__init__", 1, "where", "w"),
    NativeCall("pyarrow.parquet.core", "ParquetFile.__init__", 1, "source", "r"),
    NativeCall("pyarrow.parquet.core", "read_table", 0, "source", "r"),
    NativeCall("pyarrow.dataset", "write_dataset", 1, "base_dir", "folder"),
    NativeCall("pyarrow.feather", "write_feather", 1, "dest", "w"),
    NativeCall("pyarrow.feather", "read_table", 0, "source", "r"),
    NativeCall("pyarrow.csv", "write_csv", 1, "output_file", "w"),
    NativeCall("h5py", "File.__init__", 1, "name", "mode=r"),
    NativeCall("cv2", "imwrite", 0, "filename", "w"),
    NativeCall("cv2", "imread", 0, "filename", "r"),
]


def redirect_native_calls(patches: Patches, overlay: Overlay) -> None:
    def redirect(call: NativeCall, module: Any) -> None:
        patches.wrap_dotted(module, call.name, functools.partial(_call, overlay, call))

    for call in NATIVE_CALLS:
        patches.when_imported(call.module, functools.partial(redirect, call))


def _call(overlay: Overlay, call: NativeCall, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    by_position = len(args) > call.position
    path: Any = args[call.position] if by_position else kwargs.get(call.keyword)
    if not overlay.applies() or not isinstance(path, str | os.PathLike) or not _is_local(os.fsdecode(path)):
        return original(*args, **kwargs)
    mode = call.mode
    if mode.startswith("mode="):
        mode = args[call.position + 1] if len(args) > call.position + 1 else kwargs.get("mode") or mode[5:]
    place = overlay.locate(os.fsdecode(path))
    if mode == "folder":
        os.makedirs(path, exist_ok=True)
        kept = overlay.for_filling(overlay.locate(os.fsdecode(path)))
    elif mode not in ("r", "rb"):
        kept = overlay.for_writing(place, "write", keep_content=mode not in ("w", "wb"))
    else:
        kept = os.fsdecode(path) if place.kept == place.path and overlay.is_untouched() else place.kept
    if by_position:
        return original(*args[: call.position], kept, *args[call.position + 1 :], **kwargs)
    return original(*args, **{**kwargs, call.keyword: kept})


def _is_local(path: str) -> bool:
    return path not in ("", ":memory:") and "://" not in path and not path.startswith("file:")
