// Put the simulated GPU in the place of PyTorch's CUDA device, for the rest of the process.
#include "operators.h"

namespace opkiln {

using c10::DispatchKey;

void do_nothing(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  stack->resize(stack->size() - op.schema().arguments().size());
}

// Views and factories that are composed of other operators work on any device as they are.
bool needs_a_kernel(const c10::OperatorHandle& op) {
  if (op.hasKernelForDispatchKey(DispatchKey::CPU) || op.hasKernelForDispatchKey(DispatchKey::CUDA))
    return op.schema().name() != "aten::_efficientzerotensor";
  for (const c10::Argument& parameter : op.schema().arguments())
    if (parameter.name() == "device" ||
        (parameter.alias_info() && !parameter.alias_info()->isWrite()))
      return false;
  return op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
}

template <c10::KernelFunction::BoxedKernelFunction* kKernel>
void replace(const c10::OperatorName& name, DispatchKey key) {
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      name, key, c10::KernelFunction::makeFromBoxedFunction<kKernel>(), std::nullopt, nullptr,
      "opkiln's simulated GPU"));
}

void replace_kernels() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;  // PyTorch warns of a kernel that overrides another.
  c10::WarningUtils::WarningHandlerGuard silence(&silent);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    if (name.name == "aten::record_stream") {
      replace<do_nothing>(name, DispatchKey::CUDA);
    } else if (needs_a_kernel(*op)) {
      replace<run_on_host>(name, DispatchKey::CUDA);
    } else if (!op->schema().is_mutable() &&
               is_one_of(name.name, {"scaled_dot_product_attention", "rms_norm", "softmax",
                                     "log_softmax", "lstm", "gru", "lstm_cell", "gru_cell"})) {
      replace<run_on_copies>(name, DispatchKey::CUDA);
      replace<run_on_copies>(name, DispatchKey::AutogradCUDA);
    }
  }
}

}  // namespace opkiln

#pragma GCC visibility push(default)

extern "C" void opkiln_install(c10::GeneratorImpl* generator) {
  using namespace opkiln;
  default_generator =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
  // PyTorch makes its hooks once and has no setter, so ours are built in the same place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &device_allocator, 255);
  replace_kernels();
}

extern "C" int64_t opkiln_allocated_bytes() { return opkiln::allocated_bytes; }
extern "C" int64_t opkiln_peak_bytes() { return opkiln::peak_bytes; }
extern "C" void opkiln_reset_peak() { opkiln::peak_bytes = opkiln::allocated_bytes.load(); }

#pragma GCC visibility pop
