from dryfit.trace import Recorder, write_snapshot

OPERATORS = [
    ("aten.mm.default", "layers.0.mlp"),
    ("aten.relu.default", "layers.0.act"),
    ("aten.clamp.Tensor", "head"),
    ("aten.histogram.bin_ct", "layers.0.router"),
    ("aten.histogram.bin_ct", "layers.1.router"),
    ("aten.threshold_backward.default", "layers.0.act"),
    ("aten.zeros.default", "head"),
    ("c10d.allreduce_.default", "head"),
    ("mine.fused.default", "head"),
]


def saved_run(folder, summary):
    (folder / "run/rank_0").mkdir(parents=True)
    write_snapshot(folder / "run/rank_0/memory.pickle", Recorder("", None).snapshot({"rank": 0}, summary))
    return folder / "run"


def test_operators_without_a_rule_are_listed_with_their_places(op, checkout, tmp_path):
    rows = [{"op": name, "module": module, "where": "train.py:7", "count": 2} for name, module in OPERATORS]
    status, found = op("coverage", saved_run(tmp_path, {"operators": rows}), "--hyper-parallel", checkout(1), "--json")
    in_dtensor = {gap["op"]: gap["uses"] for gap in found["dtensor"]["missing"]}
    assert status == 0
    assert set(in_dtensor) == {"aten.histogram.bin_ct", "mine.fused.default"}
    assert in_dtensor["aten.histogram.bin_ct"] == [{"module": "layers.*.router", "where": "train.py:7", "count": 4}]
    assert {gap["op"] for gap in found["hyper_parallel"]["missing"]} == {*in_dtensor, "aten.mm.default"}
    assert "train.py:7" in op("coverage", tmp_path / "run")[1]


def test_what_is_no_dry_run_is_refused(op, tmp_path):
    assert "not a saved run" in op("coverage", tmp_path)[1]
    status, text = op("coverage", saved_run(tmp_path, {}))
    assert status == 2
    assert "lists no operators" in text
