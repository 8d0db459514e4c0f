// Run a kernel of PHI's registry on memory that Python owns. phi.py builds and calls this.
#include <cstring>
#include <map>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace {

using Kernels = std::map<std::string, phi::Kernel>;  // by the name of the dtype
std::map<std::string, Kernels> originals;
std::string text;

Kernels registered(const std::string& name) {
  Kernels found;
  for (auto& [key, kernel] : phi::KernelFactory::Instance().SelectKernelMap(name))
    if (key.backend() == phi::Backend::CPU && key.layout() == phi::DataLayout::ALL_LAYOUT)
      found[phi::DataTypeToString(key.dtype())] = kernel;
  return found;
}

Kernels kernels_of(const std::string& name, bool own) {
  return own ? registered(name) : originals[name];
}

phi::Attribute attribute(phi::AttributeType type, const std::vector<double>& values) {
  using Type = phi::AttributeType;
  const std::vector<int64_t> integers(values.begin(), values.end());
  if (type == Type::INT_ARRAY) return phi::IntArray(integers);
  if (type == Type::INT64S) return integers;
  if (type == Type::INT32S) return std::vector<int>(values.begin(), values.end());
  if (type == Type::BOOL) return values.at(0) != 0;
  if (type == Type::INT32) return int(values.at(0));
  if (type == Type::INT64) return integers.at(0);
  if (type == Type::FLOAT32) return float(values.at(0));
  if (type == Type::FLOAT64) return values.at(0);
  if (type == Type::SCALAR) return phi::Scalar(values.at(0));
  throw std::runtime_error("the kernel has an attribute that is no number and no list of integers");
}

// `words` are the numbers of inputs and outputs, and each one's address, element size, rank and
// sizes. `numbers` are the number of attributes, and each one's length and values.
void run(const phi::Kernel& kernel, phi::DataType dtype, const int64_t* words, const double* numbers) {
  const size_t inputs = *words++, outputs = *words++, attributes = *numbers++;
  const auto& defined = kernel.args_def();
  if (defined.input_defs().size() != inputs || defined.output_defs().size() != outputs ||
      defined.attribute_defs().size() > attributes)
    throw std::runtime_error("the kernel must take " + std::to_string(inputs) + " tensors, up to " +
                             std::to_string(attributes) + " attributes and " +
                             std::to_string(outputs) + " outputs, in the contract's order");
  std::vector<phi::DenseTensor> tensors, given;
  while (tensors.size() < inputs + outputs) {
    void* data = reinterpret_cast<void*>(*words++);
    const int64_t size = *words++, rank = *words++;
    const phi::DDim dims = common::make_ddim(std::vector<int64_t>(words, words + rank));
    words += rank;
    auto memory = std::make_shared<phi::Allocation>(data, size * common::product(dims), phi::CPUPlace());
    tensors.emplace_back(memory, phi::DenseTensorMeta(dtype, dims));
  }
  given = tensors;

  phi::KernelContext context(phi::DeviceContextPool::Instance().Get(phi::CPUPlace()));
  for (size_t i = 0; i < inputs; ++i) context.EmplaceBackInput(&tensors[i]);
  for (const auto& each : defined.attribute_defs()) {
    const size_t length = *numbers++;
    context.EmplaceBackAttr(attribute(each.type_index, {numbers, numbers + length}));
    numbers += length;
  }
  for (size_t i = inputs; i < tensors.size(); ++i) context.EmplaceBackOutput(&tensors[i]);
  kernel(&context);

  // Alloc keeps the memory that it finds, but a kernel may also hand back other memory.
  for (size_t i = inputs; i < tensors.size(); ++i) {
    if (tensors[i].numel() != given[i].numel() || tensors[i].dtype() != dtype)
      throw std::runtime_error("the kernel gave an output of shape [" + tensors[i].dims().to_str() +
                               "], where the contract has [" + given[i].dims().to_str() + "]");
    if (tensors[i].data() != given[i].data())
      std::memcpy(given[i].data(), tensors[i].data(), given[i].Holder()->size());
  }
}

}  // namespace

// Takes Paddle's own kernels of this name out of the registry, so that what is there afterwards is
// the user's.
extern "C" void opkiln_keep_originals(const char* name) {
  originals.emplace(name, registered(name));
  phi::KernelFactory::Instance().kernels().erase(name);
}

extern "C" const char* opkiln_dtypes(const char* name, bool own) {
  text.clear();
  for (auto& each : kernels_of(name, own)) text += each.first + " ";
  return text.c_str();
}

// Returns the message of what was thrown, or null.
extern "C" const char* opkiln_run(const char* name, bool own, const char* dtype,
                                  const int64_t* words, const double* numbers) {
  try {
    run(kernels_of(name, own).at(dtype), phi::StringToDataType(dtype), words, numbers);
    return nullptr;
  } catch (const std::exception& error) {
    return (text = error.what()).c_str();
  }
}
