"""An extension that needs PyTorch's own headers."""

import pytest
import torch
from torch.utils.cpp_extension import load_inline

KERNELS = """
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

template <class T>
__global__ void twice(torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits> x) {
  x[blockIdx.x][threadIdx.x] *= 2;
}
void twice_(torch::Tensor x, int64_t rows) {
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "twice", [&] {
    twice<<<rows, x.size(1), 0, at::cuda::getCurrentCUDAStream()>>>(
        x.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>());
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}
"""
BINDINGS = """
void twice_(torch::Tensor x, int64_t rows);
double total(std::vector<torch::Tensor> parts, double start) {
  torch::Tensor x = torch::cat(parts) + 1;
  twice_(x, x.size(0));
  return start + x.sum().item<double>();
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("total", &total, py::arg("parts"), py::arg("start") = 0.5);
}
TORCH_LIBRARY(whole, m) { m.def("twice_(Tensor(a!) x, int rows) -> ()"); }
TORCH_LIBRARY_IMPL(whole, CUDA, m) { m.impl("twice_", &twice_); }
"""


@pytest.fixture(scope="module")
def module():
    return load_inline("whole", BINDINGS, KERNELS)


def test_lists_arithmetic_and_defaults(module):
    parts = [torch.ones(1, 3, device="cuda", dtype=torch.half)] * 2
    assert (module.total(parts), module.total(start=1, parts=parts)) == (24.5, 25)
    with pytest.raises(RuntimeError, match="non-CUDA DeviceType"):
        module.total([torch.ones(1, 3)])


def test_an_operator_is_dispatched_and_checked(module):
    x = torch.ones(3, 2, device="cuda")
    torch.ops.whole.twice_(x.T, 1)
    assert x.tolist() == [[2, 1]] * 3
    with pytest.raises(RuntimeError, match=r"inside_pytorchs_headers.py:13: error: out-of-bounds"):
        torch.ops.whole.twice_(x, 4)
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        torch.ops.whole.twice_(x.cpu(), 1)
