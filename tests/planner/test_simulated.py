import json
import shlex
from pathlib import Path

JOB = """\
model: tiny.json
training: {seq_len: 4096, global_batch_size: 2}
dry_run: {gpu: {memory: 400MiB}, overhead: 0, virtual_world_size: 2, steps: 2}
"""


def test_the_printed_command_runs_the_best_plan_and_it_fits(cli):
    Path("job.yaml").write_text(JOB)
    status, output, _ = cli("plan", "job.yaml", "--top", "1", "--pin", "tp_size=1")
    command = shlex.split(output.splitlines()[-1])
    assert (status, command[:3]) == (0, ["dryfit", "run", "job.yaml"])
    assert "--accelerator.tp_size=1" in command and len(command) > 4
    status, ran, _ = cli(*command[1:], "--json")
    reserved = max(rank["peak_reserved_bytes"] for rank in json.loads(ran)["ranks"])
    assert status == 0
    assert f"{reserved / 2**20:.2f} MiB reserved" in output
