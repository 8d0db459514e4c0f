// The loaded modules, and what the runtime knows of each kernel in them.
#pragma once
#include <deque>

#include "state.h"

namespace oksim {

struct Kernel {
  const LoadedModule* module = nullptr;
  const KernelTraits* traits = nullptr;
  size_t static_shared = 0;
  // cudaFuncSetAttribute sets these two.
  long long dynamic_limit = -1;
  bool allows_large_clusters = false;
  // How many words its launches of each shape have had checked.
  std::map<std::pair<u64, u32>, u64> checked_words;

  size_t most_dynamic_shared() const {
    return dynamic_limit < 0 ? kDefaultShared - std::min(static_shared, kDefaultShared)
                             : dynamic_limit;
  }
};

inline std::deque<LoadedModule>& modules = *new std::deque<LoadedModule>;

// linking.py marks the device's symbols of a module that also has host code.
int add_module(const Card* card, bool has_host_code) {
  std::lock_guard lock(device_lock);
  LoadedModule& module = modules.emplace_back(LoadedModule{Module::around(card), card});
  module.read_symbols();
  auto is_hosts = [&](const Symbol& symbol) {
    return has_host_code && symbol.mangled.find(".device") == std::string::npos;
  };
  auto& locals = module.thread_locals;
  locals.erase(std::remove_if(locals.begin(), locals.end(), is_hosts), locals.end());
  for (const Symbol& symbol : module.variables) {
    if (is_hosts(symbol)) {
      module.host_variables.push_back(symbol);
    } else {
      memory.add(module.bias + symbol.offset, symbol.size, Space::kVariable,
                 "variable " + symbol.name());
    }
  }
  report.module = &module;
  return 0;
}

// The card that the code at `address` was built for.
inline const Card& card_for(uintptr_t address) {
  std::lock_guard lock(device_lock);
  for (const LoadedModule& module : modules)
    if (module.holds(address)) return *module.card;
  return *modules.back().card;
}

// The kernel whose code holds `address`, or null.
inline Kernel* kernel_at(uintptr_t address) {
  static auto& kernels = *new std::map<uintptr_t, Kernel>;
  static auto& known = *new std::map<uintptr_t, Kernel*>;
  if (known.count(address)) return known[address];
  for (const LoadedModule& module : modules) {
    const Symbol* function = module.holds(address) ? module.function_at(address) : nullptr;
    if (!function) continue;
    Kernel& kernel = kernels[module.bias + function->offset];
    if (kernel.module) return known[address] = kernel.traits ? &kernel : nullptr;
    kernel.module = &module;
    // The mangled name of a local variable holds that of its function.
    const std::string name = function->stem();
    const std::string scope = name.rfind("_Z", 0) ? format("_ZZ%zu%sE", name.size(), name.c_str())
                                                  : "_ZZ" + name.substr(2) + "E";
    // Static kernels of two files may have one name, and linking.py gives each its file's number.
    const std::string suffix = function->mangled.substr(name.size());
    auto is_of_file = [&](const Symbol& symbol) {
      return symbol.mangled.find(suffix) != std::string::npos;
    };
    for (const Symbol& symbol : module.thread_locals)
      if (!symbol.is_guard() && is_of_file(symbol) &&
          symbol.mangled.find(scope.substr(2)) != std::string::npos)
        kernel.static_shared += symbol.size;
    for (const Symbol& symbol : module.variables)
      if (symbol.stem() == scope + "12oksim_traits" && is_of_file(symbol))
        kernel.traits = reinterpret_cast<const KernelTraits*>(module.bias + symbol.offset);
    return known[address] = kernel.traits ? &kernel : nullptr;
  }
  return nullptr;
}

// Registers are not counted, so they never limit this.
inline int blocks_per_processor(const Card& card, u32 threads, size_t shared_bytes) {
  int by_threads = card.threads_per_processor / ((threads + 31) / 32 * 32);
  size_t taken = shared_bytes + (card.arch >= 80 ? kReservedShared : 0);
  int by_shared = card.shared_kib_per_processor * 1024 / std::max<size_t>(taken, 1);
  return std::min({card.blocks_per_processor, by_threads, by_shared});
}

}  // namespace oksim
