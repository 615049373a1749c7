"""A case of the family `kernel/` says which kernel ran, and is no pass if it missed its own."""

from typing import get_args

import pytest
from components import result_of

from conformance import spec
from conformance.adapters.torch import ADAPTER
from conformance.cases import catalogue

torch = pytest.importorskip("torch")
kernels = pytest.importorskip("conformance.adapters.torch.kernels")


def test_every_kernel_has_a_case_and_a_way_to_tell_it():
    assert {case.kernel for case in catalogue().values()} == set(get_args(spec.Kernel))
    assert kernels.TARGETS.keys() == set(get_args(spec.Kernel)) - {"any"}


def test_the_profiler_names_what_ran():
    assert result_of(ADAPTER, "kernel/softmax-bf16").evidence == "forward ran aten::_log_softmax"


def test_attention_that_falls_back_to_the_math_kernel_is_inconclusive():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        result = result_of(ADAPTER, "kernel/flash-attention-bf16")
    assert result.status == "inconclusive"
    assert result.message.startswith("the case missed its kernel, flash-attention")


# As the profiler prints them on NVIDIA's GPUs: the kernel that a case is for, and the one beside it.
@pytest.mark.parametrize(
    ("kernel", "reached", "missed"),
    [
        (
            "wide-softmax",
            "void at::native::(anonymous namespace)::cunn_SoftMaxForwardReg<float, float, 3>(float*, long)",
            "void (anonymous namespace)::softmax_warp_forward<float, float, float, 11, true, false>(float*)",
        ),
        (
            "multi-tensor",
            "void at::native::(anonymous namespace)::multi_tensor_apply_kernel<Meta<2>, float>(int)",
            "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float> >(int)",
        ),
        (
            "tensor-cores",
            "void cutlass::Kernel2<cutlass_80_wmma_tensorop_bf16_s161616gemm_bf16_32x32_tn_align8>(Params)",
            "void cutlass::Kernel2<cutlass_80_simt_sgemm_128x256_8x4_nt_align1>(Params)",
        ),
        (
            "tensor-cores",
            "ampere_bf16_s16816gemm_bf16_256x128_ldg8_f2f_stages_32x3_nn",
            "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x64x8_stage3_warpsize2x2x1_ffma",
        ),
        ("split-k", "nvjet_tst_64x24_64x16_4x1_v_bz_splitK_TNT", "nvjet_tst_128x24_64x11_2x1_v_bz_TNT"),
    ],
)
def test_on_cuda_a_kernel_is_told_by_its_name(kernel, reached, missed):
    def holds(name):
        return kernels.what_ran(kernel, torch.device("cuda"), [kernels.Event(name, True)], owed=True).holds

    assert (holds(reached), holds(missed)) == (True, False)
