import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryfit.errors import InputError
from dryfit.ops.calls import DTYPES, Call, Constant, TensorSpec, parse_call

shapes = st.lists(st.integers(0, 10**6), max_size=4).map(tuple)
leaves = st.one_of(
    st.builds(TensorSpec, st.sampled_from(list(DTYPES)), shapes),
    st.builds(TensorSpec, st.just("i64"), shapes, st.integers(1, 99)),
    st.sampled_from([None, True, ..., Constant("float16"), slice(1, None), "mean"]),
    st.integers(-99, 99),
    st.floats(allow_nan=False),
)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.tuples(inner), max_leaves=5)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(values, max_size=3), st.dictionaries(st.sampled_from(["dim", "out"]), values))
def test_a_printed_call_reads_back(args, kwargs):
    call = Call("torch.sum", tuple(args), kwargs)
    assert parse_call(str(call)) == call


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.text("torch.f32[](),=-idx'*é\0 ", max_size=24))
def test_any_text_is_read_or_refused(text):
    try:
        assert parse_call(text).name
    except InputError as error:
        assert "torch.sum(" in str(error)


def test_other_spellings():
    assert parse_call(" torch.nn.functional.relu(\n  float32[2, 3])") == parse_call("F.relu(f32[2,3])")
    assert parse_call("aten::mm.default").name == parse_call("torch.ops.aten.mm.default").name == "aten.mm.default"
    assert parse_call("mindspore.mint.sum(BF16[], dtype=mstype.float32)") == parse_call("mint.sum(bf16[], dtype=f32)")


@pytest.mark.parametrize(
    ("text", "pointed_at"),
    [
        ("torch.sum(f32[6,12], 1", "(f32"),
        ("torch.sum(f33[6,12])", "f33"),
        ("torch.sum(f32[6,-2])", "-2"),
        ("torch.sum(f32[6], true)", "true"),
        ("torch.sum(print('ran'))", "print"),
    ],
)
def test_a_malformed_call_is_pointed_at(text, pointed_at, capsys):
    with pytest.raises(InputError) as error:
        parse_call(text)
    _, shown, caret, _ = str(error.value).splitlines()
    assert shown[caret.index("^") :].startswith(pointed_at)
    assert not capsys.readouterr().out
