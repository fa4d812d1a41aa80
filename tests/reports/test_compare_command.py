import pytest
from request_scripts import MIB, as_from_a_gpu, save_run, training_snapshot

from dryfit.trace import write_snapshot


@pytest.fixture(autouse=True)
def base(tmp_path):
    return save_run(tmp_path / "base", training_snapshot())


def real(stacks=True, **changes):
    """As on a GPU, backward has no Python stack."""
    snapshot = training_snapshot(**changes)
    for row in snapshot["device_traces"][0]:
        if row.get("phase") == "backward":
            row["frames"] = []
    write_snapshot("real.pickle", as_from_a_gpu(snapshot, stacks=stacks))
    return "real.pickle"


def test_what_moved_is_found_by_role_module_and_line(dryfit, tmp_path):
    save_run(tmp_path / "larger", training_snapshot(activation=60 * MIB))
    result = dryfit("compare", "base", "larger", "--json").json
    moved = {"a_bytes": 160 * MIB, "b_bytes": 240 * MIB}
    assert result["by_role"] == [{"name": "activation", **moved}]
    assert result["by_site"] == [{"name": "model.py:20", **moved}]
    assert result["by_module"] == [{"name": "model.layers.*.mlp", "a_bytes": 400 * MIB, "b_bytes": 480 * MIB}]
    assert (result["allocated_ratio"], result["reconciliation"]) == (580 / 500, None)
    assert "activation 160.00 MiB 240.00 MiB +80.00 MiB" in dryfit("compare", "base", "larger").words


@pytest.mark.parametrize("stacks", [True, False])
def test_a_faithful_simulation_reconciles(dryfit, stacks):
    outcome = dryfit("compare", "base", real(stacks), "--tolerance", "0", "--json")
    result = outcome.json["reconciliation"]
    assert (outcome.status, result["allocated_ratio"], result["reserved_ratio"], result["mismatches"]) == (0, 1, 1, [])
    assert result["sites_checked"] == (5 if stacks else 1)
    assert outcome.json["by_role"] is None


@pytest.mark.parametrize("order", [1, -1])
def test_lacking_and_differently_sized_sites_are_listed(dryfit, order):
    pair = ["base", real(activation=50 * MIB, leak=2 * MIB)][::order]
    result = dryfit("compare", *pair, "--json").json["reconciliation"]
    assert result["mismatches"] == [
        {
            "where": "model.py:20",
            "status": "different",
            "real_bytes": 50 * MIB,
            "count": 12,
            "simulated_bytes": 40 * MIB,
        },
        {"where": "model.py:35", "status": "missing", "real_bytes": 2 * MIB, "count": 3, "simulated_bytes": None},
    ]
    assert result["allocated_ratio"] == pytest.approx(500 / 544, rel=0.005)
    assert "model.py:35 2.00 MiB 3 missing" in dryfit("compare", *pair).words


@pytest.mark.parametrize(
    ("tolerance", "status"), [("2%", 3), ("0.02", 3), ("50%", 0), ("2", 2), ("-1%", 2), ("nan", 2)]
)
def test_tolerance_sets_the_exit_status(dryfit, tolerance, status):
    assert dryfit("compare", "base", real(activation=50 * MIB), f"--tolerance={tolerance}").status == status


def test_the_worst_ranks_are_compared_unless_one_is_named(dryfit, base):
    save_run(base, training_snapshot(rank=1, activation=60 * MIB))
    assert dryfit("compare", "base", real(), "--json").json["a"]["rank"] == 1
    assert dryfit("compare", "base", real(), "--rank", 0, "--tolerance", 0).status == 0
    assert "holds only rank 0, 1" in dryfit("compare", "base", "base", "--rank", 5).err
