// Run a kernel of PHI's registry on memory that Python owns. kernels.py builds and calls this.
#include <map>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

// kernels.py has the same three structs.
struct Tensor {
  int64_t parameter;  // A list has an entry for each member, and an absent tensor has none.
  void* data;
  const char* dtype;
  int64_t rank, sizes[9];
};

struct Attribute {
  const char* text;
  int64_t count;
  const int64_t* integers;  // null, unless every number is whole
  const double* reals;
};

struct Arguments {
  Tensor *inputs, *outputs;
  int64_t num_inputs, num_outputs;
  const Attribute* attributes;
  void* (*allocate)(size_t bytes);
};

namespace {

using Kernels = std::map<std::string, phi::Kernel>;  // by the name of the dtype
std::vector<Kernels> taken;
std::string text;

// Python owns what it hands out, and keeps it until the call is over.
struct Allocator : phi::Allocator {
  void* (*allocate)(size_t);
  AllocationPtr Allocate(size_t bytes) override {
    void* data = allocate(bytes);
    if (!data) throw std::runtime_error("the kernel asks for " + std::to_string(bytes) + " bytes");
    return {new phi::Allocation(data, bytes, phi::CPUPlace()),
            [](phi::Allocation* a) { delete a; }};
  }
};

const char* kind_of(std::type_index type) {
  using T = phi::DenseTensor;
  if (type == typeid(T) || type == typeid(T*)) return "Tensor";
  if (type == typeid(paddle::optional<T>)) return "Tensor?";
  if (type == typeid(std::vector<const T*>) || type == typeid(std::vector<T*>)) return "Tensor[]";
  return type == typeid(paddle::optional<std::vector<const T*>>) ? "Tensor[]?" : "other";
}

bool is_gpu(phi::Backend backend) {
  using phi::Backend;
  return backend == Backend::GPU || backend == Backend::GPUDNN || backend == Backend::KPS;
}

template <class T>
std::vector<T> numbers(const Attribute& a) {
  return a.integers ? std::vector<T>(a.integers, a.integers + a.count)
                    : std::vector<T>(a.reals, a.reals + a.count);
}

phi::Attribute attribute(phi::AttributeType type, const Attribute& a) {
  using Type = phi::AttributeType;
  if (type == Type::BOOL) return bool(numbers<bool>(a).at(0));
  if (type == Type::INT32) return numbers<int>(a).at(0);
  if (type == Type::INT64) return numbers<int64_t>(a).at(0);
  if (type == Type::FLOAT32) return numbers<float>(a).at(0);
  if (type == Type::FLOAT64) return numbers<double>(a).at(0);
  if (type == Type::BOOLS) return numbers<bool>(a);
  if (type == Type::INT32S) return numbers<int>(a);
  if (type == Type::INT64S) return numbers<int64_t>(a);
  if (type == Type::FLOAT32S) return numbers<float>(a);
  if (type == Type::FLOAT64S) return numbers<double>(a);
  if (type == Type::INT_ARRAY) return phi::IntArray(numbers<int64_t>(a));
  if (type == Type::SCALAR) return a.integers ? phi::Scalar(*a.integers) : phi::Scalar(*a.reals);
  if (type == Type::DATA_LAYOUT) return common::StringToDataLayout(a.text);
  if (type == Type::DATA_TYPE)
    return *a.text ? phi::StringToDataType(a.text) : phi::DataType::UNDEFINED;
  return std::string(a.text);
}

// An output has the dtype and the shape that InferMeta would give it, and no memory.
phi::DenseTensor dense(const Tensor& x) {
  const phi::DenseTensorMeta meta(phi::StringToDataType(x.dtype), phi::DDim(x.sizes, x.rank));
  phi::DenseTensor result;
  result.set_meta(meta);
  if (x.data)
    result.ResetHolder(std::make_shared<phi::Allocation>(
        x.data, phi::SizeOf(meta.dtype) * result.numel(), phi::CPUPlace()));
  return result;
}

// The tensors that go to one parameter. One that takes a single tensor gets null for none.
template <class Pointer>
paddle::small_vector<Pointer> members(std::vector<phi::DenseTensor>& made, const Tensor* described,
                                      int64_t parameter, const std::string& kind) {
  paddle::small_vector<Pointer> found;
  for (size_t i = 0; i < made.size(); ++i)
    if (described[i].parameter == parameter) found.push_back(&made[i]);
  if (found.empty() && kind != "Tensor[]") found.push_back(nullptr);
  return found;
}

phi::CPUContext& context_with(void* (*allocate)(size_t)) {
  static Allocator allocator;
  static phi::CPUContext& context = []() -> phi::CPUContext& {
    auto* own = new phi::CPUContext;
    own->SetAllocator(&allocator), own->SetHostAllocator(&allocator);
    own->SetZeroAllocator(&allocator), own->SetHostZeroAllocator(&allocator);
    own->SetGenerator(phi::DeviceContextPool::Instance().Get(phi::CPUPlace())->GetGenerator());
    return *own;
  }();
  allocator.allocate = allocate;
  return context;
}

void run(const phi::Kernel& kernel, const Arguments& a) {
  // What a kernel made must last until Python has read it.
  static std::vector<phi::DenseTensor> inputs, outputs;
  static std::vector<std::string> dtypes;
  inputs.clear(), outputs.clear(), dtypes.resize(a.num_outputs);
  for (int64_t i = 0; i < a.num_inputs; ++i) inputs.push_back(dense(a.inputs[i]));
  for (int64_t i = 0; i < a.num_outputs; ++i) outputs.push_back(dense(a.outputs[i]));

  const auto& defined = kernel.args_def();
  phi::KernelContext context(&context_with(a.allocate));
  for (size_t i = 0; i < defined.input_defs().size(); ++i)
    context.EmplaceBackInputs(members<const phi::TensorBase*>(
        inputs, a.inputs, i, kind_of(defined.input_defs()[i].type_index)));
  for (size_t i = 0; i < defined.attribute_defs().size(); ++i)
    context.EmplaceBackAttr(attribute(defined.attribute_defs()[i].type_index, a.attributes[i]));
  for (size_t i = 0; i < defined.output_defs().size(); ++i)
    context.EmplaceBackOutputs(members<phi::TensorBase*>(
        outputs, a.outputs, i, kind_of(defined.output_defs()[i].type_index)));
  kernel(&context);

  for (int64_t i = 0; i < a.num_outputs; ++i) {
    const phi::DenseTensor& made = outputs[i];
    Tensor& told = a.outputs[i];
    const bool has_memory =
        made.initialized() &&
        made.capacity() >= made.meta().offset + made.numel() * phi::SizeOf(made.dtype());
    told.data = has_memory ? const_cast<void*>(made.data()) : nullptr;
    told.dtype = (dtypes[i] = phi::DataTypeToString(made.dtype())).c_str();
    told.rank = made.dims().size();
    for (int dim = 0; dim < told.rank; ++dim) told.sizes[dim] = made.dims()[dim];
  }
}

}  // namespace

// Takes a device's kernels of this name out of the registry, and returns a number for them.
extern "C" int opkiln_take(const char* name, bool on_gpu) {
  Kernels& found = taken.emplace_back();
  auto& registry = phi::KernelFactory::Instance();
  for (auto& [key, kernel] : registry.SelectKernelMap(name))
    if ((on_gpu ? is_gpu(key.backend()) : key.backend() == phi::Backend::CPU) &&
        key.layout() == phi::DataLayout::ALL_LAYOUT) {
      found[phi::DataTypeToString(key.dtype())] = kernel;
      registry.kernels()[name].erase(key);
    }
  return taken.size() - 1;
}

// Returns four lines of words: the dtypes, and the kinds of the inputs, attributes and outputs.
extern "C" const char* opkiln_describe(int kernels) {
  text.clear();
  if (taken[kernels].empty()) return "\n\n\n";
  for (auto& each : taken[kernels]) text += each.first + " ";
  const auto& defined = taken[kernels].begin()->second.args_def();
  text += "\n";
  for (auto& each : defined.input_defs()) text += kind_of(each.type_index) + std::string(" ");
  text += "\n";
  for (auto& each : defined.attribute_defs()) text += std::to_string(int(each.type_index)) + " ";
  text += "\n";
  for (auto& each : defined.output_defs()) text += kind_of(each.type_index) + std::string(" ");
  return text.c_str();
}

// Returns the message of what was thrown, or null.
extern "C" const char* opkiln_run(int kernels, const char* dtype, const Arguments* arguments) {
  try {
    run(taken[kernels].at(dtype), *arguments);
    return nullptr;
  } catch (const std::exception& error) {
    return (text = error.what()).c_str();
  }
}
