from mindspore._c_expression import ReverseV2Prim_


class _PyboostReverseV2Prim(ReverseV2Prim_):
    def __call__(self, input, axis): ...


reverse_v2_impl = _PyboostReverseV2Prim()
