"""The search against a toy world whose memory is known exactly and differs from the planner's estimate."""

import random
from pathlib import Path

import pytest

from dryfit.errors import InputError, SimulationError
from dryfit.job import JobSource, load_job
from dryfit.planner.api import Request
from dryfit.planner.cost import traced_cost
from dryfit.reports.results import Collective, Rank, Run, Work

GIB = 2**30
JOB = {
    "model": "config.json",
    "training": {"global_batch_size": 16},
    "dry_run": {"gpu": "a100-40gb", "virtual_world_size": 8},
}


def result(job, need, work=None):
    usable = job.device.memory_bytes - GIB
    peaks = {f"peak_{kind}_bytes": int(need) for kind in ("requested", "allocated", "active", "reserved")}
    verdict = {"fits": int(need) <= usable, "headroom_bytes": usable - int(need)}
    rank = Rank(
        rank=0, at_peak={"activation": int(need)}, parameter_bytes=4 * GIB, work=work or Work(), **verdict, **peaks
    )
    return Run(source="dry_run", ranks=[rank], world_size=job.topology.world_size, device={"name": job.device.name})


def toy(job, activations=1.0):
    grid, recomputed = job.topology, {"none": 0, "selective": 0.7, "full": 0.93}[job.activation_checkpoint.mode]
    recomputed /= job.activation_checkpoint.every
    tokens = job.training.seq_len * job.training.micro_batch_size / (grid.cp * grid.tp)
    state = 0 if job.fsdp_config.enable_offload else 130e9 / (grid.dp_shard * grid.tp * grid.pp)
    kept = activations * 6.5e6 * (1 - recomputed) * (0.1 if job.activation_swap == "all" else 1)
    need = 3e9 + state * (0.5 if job.optimizer.swap else 1) + tokens * (kept + 1.5e6 / job.model.loss_chunks)
    on_host = job.fsdp_config.enable_offload + job.optimizer.swap + (job.activation_swap != "none")
    work = Work(flops={"bfloat16": 4e14 * (3 + recomputed)}, to_host_bytes=on_host * 10**11)
    return result(job, need, work)


def plan(job=JOB, simulate=toy, **options):
    return Request(JobSource.of(job), **options).run(simulate=simulate)


@pytest.mark.parametrize("activations", [0.3, 1, 4])
@pytest.mark.parametrize("batch", [None, 16])
def test_plans_fit_keep_the_job_and_are_what_their_overrides_give(activations, batch):
    job = JOB | {"training": {"global_batch_size": batch}, "accelerator": {"tp_size": 2}}
    found, given = plan(job, lambda job: toy(job, activations)), load_job(job)
    assert len(found.plans) == 3
    assert found.simulated <= 15
    costs = [one.estimated_step_seconds for one in found.plans]
    assert costs == sorted(costs)
    for one in found.plans:
        again = load_job(job, one.overrides)
        assert toy(again, activations).fits
        assert toy(again, activations).worst.peak_reserved_bytes == one.peak_reserved_bytes
        assert again.training.global_batch_size == given.training.global_batch_size
        assert (again.training.seq_len, again.topology.world_size) == (8192, 8)
    assert not found.plans[0].overrides.get("fsdp_config.enable_offload")


def test_a_job_that_fits_comfortably_is_left_as_it_is():
    found = plan({"model": "config.json", "training": {"seq_len": 2048}, "dry_run": {"gpu": "b200"}}, top=1)
    assert [one.overrides for one in found.plans] == [{}]


def test_pins_and_headroom_hold():
    job = JOB | {"activation_checkpoint": "full"}
    found = plan(job, pins=["accelerator"], overridden=["activation_checkpoint.mode"], headroom="12GiB")
    assert found.plans
    for one in found.plans:
        assert one.overrides["activation_checkpoint.mode"] == "full"
        assert not any(key.startswith("accelerator") for key in one.overrides)
        assert one.headroom_bytes >= 12 * GIB


def test_plans_are_simulated_on_every_kind_of_rank():
    found = plan(JOB | {"dry_run": JOB["dry_run"] | {"ranks": [1]}}, top=1)
    assert found.plans[0].overrides["dry_run.ranks"] == "auto"


def test_failures_do_not_end_the_search():
    def without_model_parallelism(job):
        if job.topology.dp < 8:
            raise SimulationError("no plan for this model")
        return toy(job)

    found = plan(simulate=without_model_parallelism, pins=["activation_checkpoint"])
    assert found.plans and found.failures
    assert found.failures[0].error == "no plan for this model"


def test_a_job_that_always_fails_shows_its_error():
    def broken(job):
        raise SimulationError("the factory raised")

    with pytest.raises(SimulationError, match="the factory raised"):
        plan(simulate=broken)


def test_when_nothing_fits_the_closest_is_given():
    found = plan(JOB | {"dry_run": {"gpu": {"memory": "3GiB"}, "virtual_world_size": 8}})
    assert found.plans == ()
    assert found.closest.headroom_bytes < 0
    assert found.closest.overrides["fsdp_config.enable_offload"]
    assert found.to_json()["closest"]["at_peak"]


def test_a_factory_is_planned_without_a_config():
    assert plan(JOB | {"model": {"_target_": "mine.build"}}).plans


@pytest.mark.parametrize(
    ("find", "key", "direction"),
    [
        ("micro-batch", "training.micro_batch_size", 1),
        ("seq-len", "training.seq_len", 1),
        ("devices", "dry_run.virtual_world_size", -1),
    ],
)
def test_each_question_ends_between_a_fit_and_a_miss(find, key, direction):
    job = JOB | {"training": {"seq_len": 512}}
    found = plan(job, find=find)
    value, beyond = found.answer.value, found.answer.beyond
    assert 0 < direction * (beyond - value) <= max(1, 0.04 * value)
    assert toy(load_job(job, {key: value})).fits and not toy(load_job(job, {key: beyond})).fits
    assert found.plans[0].overrides == {key: value}
    assert found.simulated <= 8


def test_the_largest_micro_batch_keeps_a_given_global_batch():
    found = plan(JOB | {"training": {"seq_len": 64, "global_batch_size": 48}}, find="micro-batch")
    assert (found.answer.value, found.answer.beyond) == (6, None)
    assert "global batch allows no larger" in " ".join(found.notes)


def script(args):
    Path("train.py").touch()
    return {"script": "train.py", "args": args}


def test_a_scripts_argument_is_found_exactly_whatever_the_curve():
    choose = random.Random(0)
    for _ in range(40):
        largest, power = choose.choice([0, 1, 2, choose.randrange(3000), 10**7]), choose.choice([0.5, 1, 2])

        def simulate(job, largest=largest, power=power):
            usable = job.device.memory_bytes - GIB
            return result(job, usable * (0.3 + 0.7 * (int(job.args[1]) / (largest + 0.5)) ** power))

        found = plan(script(["--batch", str(choose.choice([1, 8, 512]))]), simulate, vary="batch")
        assert found.answer.value == (min(largest, 2**20) or None)
        assert found.simulated <= 30


@pytest.mark.parametrize(
    ("args", "vary", "expected"),
    [
        ("--n=4 -v", "--n", "--n=6 -v"),
        ("-n 4 -v", "n", "-n 6 -v"),
        ("data.n=4", "data.n", "data.n=6"),
        ("-v", "n", "-v --n 6"),
        ("a 4 b", "2", "a 6 b"),
    ],
)
def test_the_argument_is_rewritten_in_its_own_style(args, vary, expected):
    found = plan(script(args), lambda job: result(job, GIB), vary=vary, values="2:6:2")
    assert found.plans[0].overrides == {"args": expected.split()}


def test_a_script_that_fails_past_some_value_is_searched_below_it():
    def simulate(job):
        if int(job.args[1]) > 100:
            raise SimulationError("too long for the position table")
        return result(job, GIB + int(job.args[1]))

    found = plan(script("--n 8"), simulate, vary="n")
    assert (found.answer.value, found.answer.beyond) == (100, 101)


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"pins": ["tp_sise"]}, "tp_size"),
        ({"find": "device"}, "devices"),
        ({"vary": "n"}, "--find"),
        ({"top": 0}, "--top"),
        ({"headroom": "lots"}, "2GiB"),
        ({"values": "1:2"}, "--vary"),
    ],
)
def test_a_bad_request_gets_a_hint(options, hint):
    with pytest.raises(InputError, match=hint):
        plan(**options)


def test_the_cost_follows_the_documented_method():
    job = load_job(JOB | {"accelerator": {"tp_size": 2, "pp_size": 2}})
    calls = [
        Collective(op="all_gather", group_size=2, group_stride=2, bytes=600 * 10**9, count=2),
        Collective(op="all_reduce", group_size=2, group_stride=1, bytes=150 * 10**9),
    ]
    work = Work(flops={"bfloat16": 624e12}, collectives=calls, to_host_bytes=8 * 10**9)
    cost = traced_cost(job, result(job, GIB, work))
    parts = (cost.compute, cost.hidden_communication, cost.exposed_communication, cost.host, cost.bubble)
    assert parts == pytest.approx((2, 1, 0.5, 0.25, 1 / 8), rel=1e-4)
    assert cost.seconds == pytest.approx(2.75 * 9 / 8, rel=1e-4)
