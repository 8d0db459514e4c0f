"""An extension that the small header serves."""

from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import load_inline

import opkiln

KERNELS = r"""
__global__ void shift(const float* x, float* y, int by) {
  y[threadIdx.x] = x[threadIdx.x + by];  // the read
}
torch::Tensor shifted(torch::Tensor x, int by) {
  auto y = torch::empty_like(x);
  shift<<<1, x.numel()>>>(x.data_ptr<float>(), y.data_ptr<float>(), by);
  return y;
}
torch::Tensor forgets_the_device(torch::Tensor x) { return torch::zeros({SIZE}, x.scalar_type()); }
"""
BINDINGS = """
torch::Tensor shifted(torch::Tensor x, int by);
torch::Tensor forgets_the_device(torch::Tensor x);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("shifted", &shifted, "Read further on.", py::arg("x"), py::arg("by"));
  m.def("forgets_the_device", torch::wrap_pybind_function(forgets_the_device));
}
"""
READ = next(n for n, s in enumerate(Path(__file__).read_text().split("\n"), 1) if "the read" in s)


@pytest.fixture(scope="module")
def module():
    return load_inline("shifts", BINDINGS, KERNELS, extra_cuda_cflags=["-O3", "-D", "SIZE=7"])


def test_it_runs_on_device_tensors(module):
    x = torch.arange(8.0, device="cuda")
    assert torch.equal(module.shifted(by=2, x=x[:6]), x[2:])
    assert torch.equal(module.forgets_the_device(x), torch.zeros(7))
    with pytest.raises(TypeError, match=r"takes \(Tensor, int\), got \(Tensor, step=int\)"):
        module.shifted(x, step=1)


@pytest.mark.parametrize(
    "make, by, words",
    [
        (lambda: torch.ones(8, device="cuda"), 1, "out-of-bounds.*32-byte tensor"),
        (lambda: torch.ones(8), 0, "out-of-bounds.*not device memory"),
        (lambda: torch.empty(8, device="cuda"), 0, "uninitialized"),
    ],
)
def test_a_fault_is_raised_with_the_scripts_line(module, make, by, words):
    with pytest.raises(RuntimeError, match=f"inside_load_inline.py:{READ}: error: {words}"):
        module.shifted(make(), by)
    assert module.shifted(torch.ones(2, device="cuda"), 0).tolist() == [1, 1]


def test_opkilns_own_operators_feed_it(module):
    x = torch.tensor([-1.0, 2.0], device="cuda")
    assert module.shifted(opkiln.relu(x), 0).tolist() == [0, 2]
