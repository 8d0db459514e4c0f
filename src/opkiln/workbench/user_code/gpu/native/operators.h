// Run an ATen operator on device tensors: the CPU's kernel computes, on views of the same memory.
#pragma once
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include "device.h"

namespace opkiln {

using at::Tensor;
using c10::IValue;
using c10::Storage;

inline bool is_one_of(const std::string& name, std::initializer_list<const char*> names) {
  for (const char* each : names)
    if (name.compare(strlen("aten::"), std::string::npos, each) == 0) return true;
  return false;
}

// Applies `change` to a tensor, or to each tensor of a list. Other values stay as they are.
inline IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> change) {
  if (value.isTensor())
    return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

inline Tensor view_of(Storage storage, c10::DispatchKey key, const Tensor& like) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                    like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

// The device's tensors and storages of one call, each with the host's view of it.
class Views {
 public:
  Storage on_host(const Storage& storage) {
    if (storage.device_type() != c10::kCUDA) return storage;
    for (const auto& [device, host] : storages_)
      if (device.is_alias_of(storage)) return host;
    Storage host({}, storage.nbytes(), {storage.mutable_data(), c10::kCPU}, c10::GetCPUAllocator(),
                 true);
    return storages_.emplace_back(storage, host).second;
  }

  Tensor on_host(const Tensor& x) {
    if (!x.is_cuda()) return x;
    for (const auto& [device, host] : tensors_)
      if (device.is_same(x)) return host;
    return tensors_.emplace_back(x, view_of(on_host(x.storage()), c10::DispatchKey::CPU, x)).second;
  }

  // A storage that the CPU's kernel made is copied, unless its contents are undefined.
  Storage on_device(const Storage& storage, bool is_defined = true) {
    for (const auto& [device, host] : storages_)
      if (host.is_alias_of(storage)) return device;
    Storage device({}, storage.nbytes(), &device_allocator, true);
    if (storage.nbytes() && is_defined)
      memcpy(device.mutable_data(), storage.data(), storage.nbytes());
    if (storage.nbytes() && !is_defined)
      oksim_set_undefined(device.mutable_data(), storage.nbytes());
    return storages_.emplace_back(device, storage).first;
  }

  Tensor on_device(const Tensor& x, bool is_defined) {
    for (const auto& [device, host] : tensors_)
      if (host.is_same(x)) return device;
    TORCH_CHECK_NOT_IMPLEMENTED(x.layout() == c10::kStrided && !x.is_quantized() && !x.is_nested(),
                                "the simulated GPU has only dense tensors");
    return view_of(on_device(x.storage(), is_defined), c10::DispatchKey::CUDA, x);
  }

  // The kernel may have resized a storage, or changed a tensor's shape or storage.
  void write_back() {
    for (const auto& [device, host] : storages_) {
      if (host.data() == device.data()) continue;
      device.set_data_ptr_noswap(device_allocator.allocate(host.nbytes()));
      device.set_nbytes(host.nbytes());
      if (host.nbytes()) memcpy(device.mutable_data(), host.data(), host.nbytes());
    }
    for (const auto& [device, host] : tensors_) {
      c10::TensorImpl& own = *device.unsafeGetTensorImpl();
      if (Storage storage = on_device(host.storage()); !storage.is_alias_of(device.storage()))
        own.set_storage_keep_dtype(storage);
      if (own.sizes() != host.sizes() || own.strides() != host.strides() ||
          own.storage_offset() != host.storage_offset())
        own.set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

 private:
  std::vector<std::pair<Storage, Storage>> storages_;
  std::vector<std::pair<Tensor, Tensor>> tensors_;
};

// A GPU takes a tensor of the host only as a single number, as an index or as one side of a copy.
inline void refuse_host_tensor(const c10::FunctionSchema& schema, const c10::Argument& parameter,
                               const IValue& value, const Tensor& x) {
  const bool is_written = parameter.alias_info() && parameter.alias_info()->isWrite();
  const bool is_allowed =
      (x.dim() == 0 && !is_written) || (parameter.name() == "indices" && value.isList()) ||
      parameter.name().ends_with("lengths") ||
      is_one_of(schema.name(), {"copy_", "copy", "_foreach_copy_", "is_same_size", "is_set_to",
                                "resize_as_", "_has_same_storage_numel"});
  TORCH_CHECK(is_allowed,
              "Expected all tensors to be on the same device, but found at least two devices, "
              "cuda:0 and ",
              x.device(), "! (the argument `", parameter.name(), "` of ", schema.name(), ")");
}

inline void set_written(const Tensor& x) {
  if (!x.numel()) return;
  int64_t span = 1;
  for (int64_t dim = 0; dim < x.dim(); ++dim) span += (x.size(dim) - 1) * x.stride(dim);
  oksim_set_written(x.const_data_ptr(), span * x.itemsize());
}

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK_NOT_IMPLEMENTED(
      op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU), op.operator_name(),
      " does not run on the simulated GPU, since PyTorch has no kernel of it for the CPU");
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  oksim_open_to_host();

  // Most CPUs multiply 16-bit matrices very slowly. Like a GPU, these sum in float32 instead.
  const bool widens = !schema.is_mutable() &&
                      is_one_of(schema.name(), {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv",
                                                "convolution", "convolution_backward"});
  const size_t first = stack->size() - schema.arguments().size();
  std::optional<c10::ScalarType> narrow;
  if (const IValue& x = (*stack)[first];
      widens && c10::isReducedFloatingType(x.toTensor().scalar_type()))
    narrow = x.toTensor().scalar_type();

  Views views;
  std::vector<Tensor> written;
  for (size_t at = first; at < stack->size(); ++at) {
    const c10::Argument& parameter = schema.arguments()[at - first];
    IValue& value = (*stack)[at];
    if (value.isDevice() && value.toDevice().is_cuda()) {
      Guard().setDevice(value.toDevice());
      value = c10::Device(c10::kCPU);
    } else if (value.isStorage()) {
      value = views.on_host(value.toStorage());
    } else if (value.isNone() && parameter.name() == "generator") {
      value = default_generator;
    } else {
      value = map_tensors(value, [&](const Tensor& x) {
        if (!x.is_cuda()) refuse_host_tensor(schema, parameter, value, x);
        if (parameter.alias_info() && parameter.alias_info()->isWrite()) written.push_back(x);
        TORCH_CHECK(!narrow || x.scalar_type() == narrow, schema.name(),
                    ": expected the tensors to have ", "the same dtype, but got ", *narrow, " and ",
                    x.scalar_type());
        return narrow ? views.on_host(x).to(c10::kFloat) : views.on_host(x);
      });
    }
  }

  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  views.write_back();
  for (const Tensor& x : written)
    if (x.is_cuda() && !op.hasTag(at::Tag::inplace_view)) set_written(x);
  const bool is_defined = !schema.name().starts_with("aten::empty");
  for (size_t at = first; at < stack->size(); ++at)
    (*stack)[at] = map_tensors((*stack)[at], [&](const Tensor& x) {
      for (const Tensor& own : written)
        if (own.is_same(x)) return x;
      return views.on_device(narrow ? x.to(*narrow) : x, is_defined);
    });
}

// A few composite operators pick kernels that only a GPU has. Those run on copies of their
// arguments, above autograd, so that their gradients are the CPU's too.
inline void run_on_copies(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  for (size_t at = first; at < stack->size(); ++at)
    (*stack)[at] = map_tensors((*stack)[at], [&](const Tensor& x) {
      const c10::Argument& parameter = schema.arguments()[at - first];
      if (!x.is_cuda() && parameter.name() != "batch_sizes")
        refuse_host_tensor(schema, parameter, {}, x);
      return x.cpu();
    });
  // A script may have chosen a kind of attention that the CPU lacks.
  at::Context& context = at::globalContext();
  auto restore =
      c10::make_scope_exit([&, was = context.userEnabledMathSDP()] { context.setSDPUseMath(was); });
  context.setSDPUseMath(true);
  op.callBoxed(stack);
  for (size_t at = first; at < stack->size(); ++at)
    (*stack)[at] = map_tensors((*stack)[at], [](const Tensor& x) { return x.to(kDevice); });
}

}  // namespace opkiln
