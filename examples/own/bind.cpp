#include <torch/extension.h>

void add(torch::Tensor a, torch::Tensor b, torch::Tensor out, int n);

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("add_cuda", &add, "out = a + b"); }
