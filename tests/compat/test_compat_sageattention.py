import pytest
import torch

import softfuse
from softfuse.compat.sageattention import sageattn
from tests.helpers import inputs
from tests.helpers.checks import assert_same_bits


@pytest.mark.parametrize("is_causal", [False, True])
def test_both_layouts(device, is_causal):
    tensors = inputs.dense(70, 70, batch=2, heads=(4, 2))
    out, lse = softfuse.attention(
        *tensors, causal=is_causal, scale=0.2, precision="fp8", return_lse=True
    )
    assert_same_bits(sageattn(*tensors, "NHD", is_causal, 0.2, True), (out, lse))
    heads_first = [tensor.transpose(1, 2).contiguous() for tensor in tensors]
    result = sageattn(*heads_first, is_causal=is_causal, sm_scale=0.2, smooth_k=True)
    assert result.is_contiguous()
    assert_same_bits(result, out.transpose(1, 2))


def test_what_would_differ_is_refused():
    tensors = inputs.dense(5, 7)
    for name, value in (("attn_mask", torch.ones(5, 7)), ("dropout_p", 0.1), ("is_causal", True)):
        with pytest.raises(NotImplementedError, match=name):
            sageattn(*tensors, "NHD", **{name: value})
    with pytest.raises(ValueError, match="tensor_layout is 'BSHD'"):
        sageattn(*tensors, "BSHD")
