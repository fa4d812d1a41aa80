import pytest
from job.samples import LLAMA_8B, MOE, TINY, write_config

from dryfit.cli.main import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with three model configs, outside any torchrun and without allocator settings."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    for name, config in {"config.json": LLAMA_8B, "moe.json": MOE, "tiny.json": TINY}.items():
        write_config(tmp_path, config, name)
    return tmp_path


@pytest.fixture
def cli(capsys):
    def call(*words):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        return stop.value.code, *capsys.readouterr()

    return call
