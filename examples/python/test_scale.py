"""An extension and its test, which need no GPU under: opkiln run -m pytest examples/python"""

import pytest
import torch
from torch.utils.cpp_extension import load_inline

CUDA = """
__global__ void scale_kernel(const float* x, float* y, float factor, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * factor;
}

torch::Tensor scale(torch::Tensor x, float factor) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be a contiguous CUDA tensor");
  auto y = torch::empty_like(x);
  int n = x.numel();
  scale_kernel<<<(n + 255) / 256, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), factor, n);
  return y;
}
"""


@pytest.fixture(scope="module")
def extension():
    declaration = "torch::Tensor scale(torch::Tensor x, float factor);"
    return load_inline("scale", declaration, CUDA, functions=["scale"])


@pytest.mark.parametrize("n", [1, 256, 1000])
def test_scale(extension, n):
    x = torch.randn(n, device="cuda")
    torch.testing.assert_close(extension.scale(x, 2.5), x * 2.5)


def test_a_tensor_of_the_host_is_refused(extension):
    with pytest.raises(RuntimeError, match="CUDA tensor"):
        extension.scale(torch.ones(3), 2.5)
