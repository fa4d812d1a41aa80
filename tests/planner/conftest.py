from job.conftest import cli, folder  # noqa: F401
