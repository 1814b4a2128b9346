"""What the names of an engine's layers tell of its attention."""

import pytest

from planforge.backends.protocol import Layer
from planforge.release import attention_fusion

FUSED = ["__myl_Fc_myl0_2", "_gemm_mha_v2_myl0_3", "/self_mha/out/MatMul_myl0_4"]
APART = ["/qk/MatMul_myl0_7", "__myl_MulAddMaxrSubExpSumDivMul_myl0_8", "/pv/MatMul_myl0_9"]
HEAD = ["/head/Gemm_myl0_20", "__myl_MaxrSubExpSumDivMul_myl0_21"]


@pytest.mark.parametrize(
    ("names", "summary"),
    [
        (FUSED * 2 + HEAD, "Attention is fused in 2 of 2 blocks."),
        (FUSED + APART + FUSED + HEAD, "Attention is fused in 2 of 3 blocks, and not in 2."),
        (["/stem/Conv + /stem/Relu", *HEAD], ""),
    ],
)
def test_tensorrts_kernels(names, summary):
    assert attention_fusion.read([Layer(name, "", 1) for name in names]).summary == summary


def test_onnx_runtimes_op_types_count_and_the_users_names_do_not():
    kinds = "MatMul Softmax MatMul Add MultiHeadAttention Gemm Softmax".split()
    fusion = attention_fusion.read([Layer("gemm_mha_attention", kind, 1) for kind in kinds])
    assert (fusion.fused, fusion.unfused) == ((False, True), [1])


def test_a_region_that_is_shown_as_one_layer_tells_nothing():
    names = ["{ForeignNode[/embed/Gather.../attention/Softmax]}", "/head/Gemm"]
    fusion = attention_fusion.read([Layer(name, "", 1) for name in names])
    assert (fusion.fused, "cannot be told" in fusion.summary) == ((), True)
