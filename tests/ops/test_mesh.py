import itertools

import pytest
import torch

from dryfit import explain_op
from dryfit.errors import InputError
from dryfit.ops.calls import TensorSpec
from dryfit.ops.mesh import local_shape, parse_layout, parse_mesh, redistribution
from dryfit.ops.placements import shard_dim

AXES = {"dp": 2, "tp": 4}
MATRIX = TensorSpec("f32", (8, 16))


@pytest.mark.parametrize(
    ("texts", "placements"),
    [
        (["S(0),S(1)", "dp,tp", '("dp", "tp")', "[Shard(0), Shard(-1)]"], ("S(0)", "S(1)")),
        (["R,S(0)", "tp,None"], ("R", "S(0)")),
        (["S(1),S(1)", "None,dp+tp", "(None, (dp, tp))"], ("S(1)", "S(1)")),
        (["P(sum),R", "[Partial(), Replicate()]"], ("P(sum)", "R")),
    ],
)
def test_both_notations_are_read(texts, placements):
    assert {parse_layout(text, AXES, "x", MATRIX) for text in texts} == {placements}


@pytest.mark.parametrize("text", ["S(0)", "S(2),R", "dp,dp", "cp,None", "None,tp+dp", "dp", "", "P(mean),R"])
def test_a_layout_that_does_not_suit_is_refused(text):
    with pytest.raises(InputError, match="does not suit x"):
        parse_layout(text, AXES, "x", MATRIX)


@pytest.mark.parametrize("text", ["", "dp", "dp=0", "dp=2,dp=2", "dp=-1", "dp=2.5", "dp=99999999"])
def test_a_bad_mesh_is_refused(text):
    with pytest.raises(InputError, match="--mesh"):
        parse_mesh(text)


def distributed(whole, placements):
    """Each rank's tensor, by mesh coordinate."""
    held = {}
    for place in itertools.product(*map(range, AXES.values())):
        local = whole
        for placement, ranks, index in zip(placements, AXES.values(), place, strict=True):
            local = local / ranks if placement == "P(sum)" else local
            local = local if shard_dim(placement) is None else local.chunk(ranks, shard_dim(placement))[index]
        held[place] = local
    return held


def carried_out(held, step):
    axis, ranks = list(AXES).index(step.axis), AXES[step.axis]
    old, new = step.change.split(" to ")
    after = {}
    for place, local in held.items():
        group = [held[(*place[:axis], other, *place[axis + 1 :])] for other in range(ranks)]
        joined = local if old == "R" else sum(group) if old == "P(sum)" else torch.cat(group, shard_dim(old))
        after[place] = joined if new == "R" else joined.chunk(ranks, shard_dim(new))[place[axis]]
    return after


def test_the_planned_collectives_really_reach_the_layout():
    whole = torch.arange(128.0).view(8, 16)
    layouts = list(itertools.product(["R", "S(0)", "S(1)", "P(sum)"], repeat=2))
    pairs = [
        (a, b) for a in layouts for b in layouts if all(n != "P(sum)" or o == n for o, n in zip(a, b, strict=True))
    ]
    for old, new in pairs:
        held = distributed(whole, old)
        for step in redistribution("x", MATRIX, old, new, AXES):
            assert step.buffer_bytes == held[0, 0].nbytes
            held = carried_out(held, step)
        torch.testing.assert_close(held, distributed(whole, new))
        assert held[0, 0].shape == local_shape(MATRIX.shape, new, AXES)


def test_a_row_parallel_linear_at_full_size():
    call = "F.linear(bf16[8192,4096], bf16[1024,4096], bf16[1024])"
    plan = explain_op(call, mesh="dp=2,tp=4", layouts=["dp,tp", "P(sum),S(1)", "None"]).mesh
    [output] = plan.outputs
    assert output.dtensor == '[Shard(0), Partial("sum")]'
    assert output.hyper_parallel == 'layout("dp", "None"), partial sum on tp'
    assert output.local_shape == (4096, 1024)
    assert [(step.tensor, step.collective, step.axis) for step in plan.collectives] == [("weight", "all_reduce", "dp")]
    assert plan.sent_bytes == 1024 * 1024 * 2
    assert plan.rewrites == ("on tp, divide bias by the number of ranks",)


def test_a_rule_is_not_used_on_a_mesh_where_it_fails():
    """Windows of 2 fit shards of 6 and 4, but not of 3."""
    outputs = [explain_op("F.avg_pool1d(f32[1,1,12], 2)", mesh={"tp": n}, layouts="S(2)").mesh.outputs for n in (3, 4)]
    assert [own[0].placements for own in outputs] == [("S(2)",), ("R",)]
