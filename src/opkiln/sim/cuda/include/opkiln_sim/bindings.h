// As much of pybind11 as binds functions of tensors and numbers. small_torch.h includes it.
#pragma once

namespace pybind11 {

struct arg {
  const char* name;
  arg(const char* name) : name(name) {}
  template <class T> void operator=(const T& default_value) = delete;
};
inline std::string name_in(const arg& note) { return std::string(" ") + note.name; }
inline std::string name_in(const char* docstring) { return ""; }

struct Binding {
  std::string name, kinds;  // a `Value::kind` for each parameter, and then any of their names
  std::function<void(const at::Value*, std::vector<at::Value>&)> call;
};

template <class T>
constexpr char kKind = std::is_same_v<T, at::Tensor> ? 't'
                       : std::is_same_v<T, bool>     ? 'b'
                       : std::is_integral_v<T>       ? 'i'
                                                     : 'f';

template <class T>
T taken(const at::Value& value) {
  static_assert(std::is_arithmetic_v<T> || kKind<T> == 't',
                "the simulator binds only functions of tensors and numbers");
  if constexpr (kKind<T> == 't') return {value};
  else return kKind<T> == 'f' ? T(value.number) : T(value.integer);
}

inline void give(std::vector<at::Value>& results, const at::Tensor& x) { results.push_back(x.value); }
template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
void give(std::vector<at::Value>& results, T x) {
  results.push_back({kKind<T>, int64_t(x), double(x)});
}
// A sequence starts with a mark: 'l'ist, or 'p' for a tuple.
template <class T>
void give(std::vector<at::Value>& results, const std::vector<T>& items) {
  results.push_back({'l'});
  for (const T& item : items) give(results, item);
}
template <class... T>
void give(std::vector<at::Value>& results, const std::tuple<T...>& items) {
  results.push_back({'p'});
  std::apply([&](const T&... item) { (give(results, item), ...); }, items);
}

struct module_ {
  std::vector<Binding> bindings;
  std::string text;
  std::string& doc() { return text; }

  template <class F, class... Notes>
  module_& def(const char* name, F function, const Notes&... notes) {
    add(name, std::function(function));
    ((bindings.back().kinds += name_in(notes)), ...);
    return *this;
  }

 private:
  template <class R, class... P>
  void add(const char* name, std::function<R(P...)> function) {
    auto call = [=](const at::Value* values, std::vector<at::Value>& results) {
      std::tuple<std::decay_t<P>...> arguments{taken<std::decay_t<P>>(*values++)...};
      if constexpr (std::is_void_v<R>) std::apply(function, arguments);
      else give(results, std::apply(function, arguments));
    };
    bindings.push_back({name, {kKind<std::decay_t<P>>...}, call});
  }
};
using module = module_;

inline module_ bound;

}  // namespace pybind11
namespace py = pybind11;

#define OKSIM_VISIBLE extern "C" __attribute__((visibility("default")))
#define PYBIND11_MODULE(ignored, variable)                                                    \
  static void oksim_bind(py::module_&);                                                       \
  /* One line for each function: its name, and the kinds of its parameters. */                \
  OKSIM_VISIBLE const char* oksim_open(decltype(at::ask_python) ask) {                        \
    static std::string listing;                                                               \
    at::ask_python = ask, oksim_bind(py::bound);                                              \
    for (auto& each : py::bound.bindings) listing += each.name + " " + each.kinds + "\n";     \
    return listing.c_str();                                                                   \
  }                                                                                           \
  /* Returns the message of what was thrown, or null. */                                      \
  OKSIM_VISIBLE const char* oksim_call(int which, const at::Value* arguments,                 \
                                       const at::Value** results, int* count) {               \
    static std::vector<at::Value> given;                                                      \
    static std::string thrown;                                                                \
    given.clear();                                                                            \
    try {                                                                                     \
      py::bound.bindings[which].call(arguments, given);                                       \
    } catch (const std::exception& error) {                                                   \
      return (thrown = error.what()).c_str();                                                 \
    }                                                                                         \
    *results = given.data(), *count = given.size();                                           \
    return nullptr;                                                                           \
  }                                                                                           \
  static void oksim_bind(py::module_& variable)
