// What the native executor needs of Python and of PyTorch. It reaches PyTorch only through Python
// objects and DLPack's table of C functions, so it depends on no C++ interface.
#pragma once
#include <ATen/dlpack.h>
#include <Python.h>

namespace ok {

// Owns one reference, which may be null.
struct Owned {
  PyObject* object;
  explicit Owned(PyObject* taken = nullptr) : object(taken) {}
  Owned(const Owned&) = delete;
  ~Owned() { Py_XDECREF(object); }
  operator PyObject*() const { return object; }
};

// The items of a tuple, seen as a struct of as many object pointers.
template <class Fields>
const Fields& fields_of(PyObject* tuple) {
  return *reinterpret_cast<const Fields*>(&PyTuple_GET_ITEM(tuple, 0));
}

// Gives a new tuple one of its items. If that could not be made, the tuple becomes null too.
inline void fill_in(PyObject*& tuple, int at, PyObject* item) {
  PyTuple_SET_ITEM(tuple, at, item);
  if (!item) Py_CLEAR(tuple);
}

// The contents of a bytes object, seen as an array.
template <class T>
struct ArrayIn {
  const T* data;
  int count;
  explicit ArrayIn(PyObject* bytes)
      : data(reinterpret_cast<const T*>(PyBytes_AS_STRING(bytes))),
        count(PyBytes_GET_SIZE(bytes) / sizeof(T)) {}
  const T* begin() const { return data; }
  const T* end() const { return data + count; }
};

// Returns 1 or 0 for what `function(arguments...)` says, or -1 if it raises.
inline int ask(PyObject* function, PyObject* const* arguments = nullptr, int count = 0) {
  Owned answer(PyObject_Vectorcall(function, arguments, count, nullptr));
  return answer ? answer.object == Py_True : -1;
}

// `Environment` in native.py.
struct Environment {
  PyObject *tensor_type, *parameter_type, *dlpack;
  PyObject *is_grad_enabled, *get_num_threads, *is_torch_function_mode_enabled;
  PyObject *storage_offset, *increment_versions, *forward_ad_level, *is_profiling;
  PyObject *call_slowly, *launch_slowly;
};
static Environment python;
static const DLPackExchangeAPI* dlpack;

// Reads a variable that is given as (dictionary, key).
inline PyObject* value_of(PyObject* variable) {
  return PyDict_GetItemWithError(PyTuple_GET_ITEM(variable, 0), PyTuple_GET_ITEM(variable, 1));
}

inline char* address_of(const DLTensor& tensor) {
  return tensor.data ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr;
}

}  // namespace ok
