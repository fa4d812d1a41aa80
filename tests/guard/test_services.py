import importlib
import os
import sys

import pytest

from dryfit.guard import hold_side_effects


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Makes a module importable from its source."""
    names = []

    def write(name, source):
        names.append(name)
        monkeypatch.delitem(sys.modules, name, raising=False)
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in names:
        sys.modules.pop(name, None)


def test_wandb_is_disabled_whatever_the_script_asks(tmp_path, library, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    library("wandb", "def init(project, mode=None): return mode")
    with hold_side_effects(tmp_path / "scratch") as held:
        assert os.environ["WANDB_MODE"] == "disabled"
        assert importlib.import_module("wandb").init("llama", mode="online") == "disabled"
    assert os.environ["WANDB_MODE"] == "online"
    assert held.entries() == [{"what": "experiment tracker", "path": "wandb", "count": 1}]


def test_trackers_without_a_switch_are_never_called(tmp_path, library):
    library("mlflow", "def start_run(): 1 / 0\ndef log_metric(name, value): 1 / 0")
    library("clearml", "class Task:\n    init = staticmethod(lambda: 1 / 0)")
    library("aim", "class Run:\n    def __init__(self): 1 / 0")
    with hold_side_effects(tmp_path / "scratch") as held:
        mlflow, clearml, aim = map(importlib.import_module, ["mlflow", "clearml", "aim"])
        with mlflow.start_run() as run:
            mlflow.log_metric(f"loss of {run.info.run_id}", 1.0)
        clearml.Task.init().get_logger().report_scalar("loss", 1.0)
        aim.Run()["settings"] = {}
    assert {entry["path"]: entry["count"] for entry in held.entries()} == {"mlflow": 2, "clearml": 1, "aim": 1}


def test_hub_uploads_send_nothing(tmp_path, monkeypatch):
    import huggingface_hub as hub

    monkeypatch.setattr("huggingface_hub.hf_api.get_session", lambda: pytest.fail("a request was made"))
    with hold_side_effects(tmp_path / "scratch") as held:
        assert hub.create_repo("team/model").repo_id == "team/model"
        hub.upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id="team/model")
        assert hub.HfApi().upload_folder(repo_id="team/model", folder_path=".", run_as_future=True).done()
        hub.delete_repo("team/model")
    assert [entry["what"] for entry in held.entries()] == [
        f"hub upload ({name})" for name in ("create_repo", "upload_file", "upload_folder", "delete_repo")
    ]


def test_native_writers_leave_real_files_alone(tmp_path):
    import numpy
    import pyarrow.parquet
    import safetensors.numpy
    import tokenizers

    real = tmp_path / "real"
    real.write_text("three weeks of training")
    with hold_side_effects(tmp_path / "scratch"):
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"fox": 0}, "fox")).save(str(real))
        assert tokenizers.Tokenizer.from_file(str(real)).get_vocab() == {"fox": 0}
        safetensors.numpy.save_file({"a": numpy.ones(2)}, real)
        assert safetensors.numpy.load_file(real)["a"].sum() == 2
        pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), real)
        assert pyarrow.parquet.read_table(real).num_rows == 1
        with pyarrow.OSFile(str(real), "wb") as stream:
            stream.write(b"arrow")
        assert real.read_text() == "arrow" and isinstance(stream, pyarrow.OSFile)
        pyarrow.parquet.write_to_dataset(pyarrow.table({"a": [1], "b": [2]}), tmp_path / "parts", ["a"])
        assert pyarrow.parquet.read_table(tmp_path / "parts").num_rows == 1
    assert not (tmp_path / "parts").exists()
    assert real.read_text() == "three weeks of training"
