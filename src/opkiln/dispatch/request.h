// Reads a call from Python: its tensors, its scalars, and the key that says what kind of call it
// is.
#pragma once
#include "executor.h"

namespace ok {

constexpr int kMostTensors = 32, kMostRank = 16, kAlignment = 16;

// The arguments of `call` in routes.py.
struct Arguments {
  PyObject *op, *tensors, *scalars, *options, *backend, *variant, *out;
};

template <int kMost>
struct Words {
  int64_t at[kMost];
  int count = 0;
  uint64_t hash = 0;

  void mix(uint64_t word) { hash = (hash ^ hash >> 29 ^ word) * 0x9e3779b97f4a7c15; }
  void add(int64_t word) { mix(at[count++] = word); }
  bool equals(const int64_t* others, int other_count) const {
    return count == other_count && !memcmp(at, others, count * sizeof(int64_t));
  }
};

struct Request {
  Words<4 + 2 * kMostTensors + 2 * kMostScalars> key;  // It leaves out sizes and strides.
  Words<2 * kMostRank * kMostTensors> sizes;           // of each tensor: its shape, its strides
  PyObject *tensors[kMostTensors], *distinct[kMostTensors];
  DLTensor views[kMostTensors];
  int inputs = 0, distinct_count = 0;
  DLDevice device;
  Values values;

  // Returns false for any call that is out of the ordinary. Python then decides what to do.
  bool read(const Arguments& call, bool is_routed) {
    if (!PyTuple_CheckExact(call.tensors) || !PyTuple_CheckExact(call.scalars) ||
        !PyTuple_CheckExact(call.options))
      return false;
    values.slots = 0;
    values.stream = nullptr;
    values.is_small = true;
    key.add(reinterpret_cast<intptr_t>(call.op) + is_routed);
    if (!read_tensors(call.tensors, true)) return false;
    key.add(inputs = values.slots);
    if (call.out != Py_None && !read_outs(call.out)) return false;
    return distinct_count && read_scalars(call.scalars) && read_options(call);
  }

 private:
  bool read_tensors(PyObject* tuple, bool may_be_absent) {
    for (int i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
      PyObject* item = PyTuple_GET_ITEM(tuple, i);
      if ((item == Py_None && !may_be_absent) || !read_tensor(item)) return false;
    }
    return true;
  }

  bool read_tensor(PyObject* tensor) {
    int slot = values.slots;
    if (slot == kMostTensors) return false;
    tensors[slot] = tensor;
    if (tensor == Py_None) {
      values.add({});
      key.add(-1);
      return true;
    }

    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    if (type != python.tensor_type && type != python.parameter_type) return false;
    int first = 0;
    while (tensors[first] != tensor) ++first;
    DLTensor& view = views[slot];
    if (first < slot) {
      view = views[first];
    } else if (dlpack->dltensor_from_py_object_no_sync(tensor, &view)) {
      return PyErr_Clear(), false;
    } else {
      distinct[distinct_count++] = tensor;
    }
    char* address = address_of(view);
    if (!has_memory(tensor, view) || view.ndim > kMostRank) return false;
    values.add(view);
    device = view.device;
    int64_t misalignment = reinterpret_cast<uintptr_t>(address) % kAlignment;
    key.add(first | view.ndim << 8 | misalignment << 16 | int64_t(view.dtype.code) << 24 |
            int64_t(view.dtype.bits) << 32 | int64_t(device.device_type) << 40 |
            int64_t(device.device_id) << 48);
    for (int dim = 0; dim < view.ndim; ++dim) sizes.add(view.shape[dim]);
    for (int dim = 0; dim < view.ndim; ++dim) sizes.add(view.strides[dim]);
    return true;
  }

  // Once its storage is freed, a tensor's address is just its offset. That is never a terabyte.
  static bool has_memory(PyObject* tensor, const DLTensor& view) {
    int64_t address = reinterpret_cast<intptr_t>(address_of(view));
    if (address >> 40) return true;
    Owned offset(PyObject_CallOneArg(python.storage_offset, tensor));
    if (!offset) return PyErr_Clear(), false;
    return address > PyLong_AsLong(offset) * (view.dtype.bits / 8);
  }

  // An output must lie apart from every other tensor, or be exactly one of the inputs.
  bool read_outs(PyObject* out) {
    if (!(PyTuple_CheckExact(out) ? read_tensors(out, false) : read_tensor(out))) return false;
    bool in_place = false;
    for (int slot = inputs; slot < values.slots; ++slot) {
      for (int other = 0; other < slot; ++other) {
        if (tensors[other] == Py_None || lie_apart(views[slot], views[other])) continue;
        if (other >= inputs || !are_same(views[slot], views[other])) return false;
        in_place = true;
      }
    }
    key.add(in_place);
    return values.slots > inputs;
  }

  static char* end_of(const DLTensor& x) {
    int64_t span = 1;
    for (int dim = 0; dim < x.ndim; ++dim) span += (x.shape[dim] - 1) * x.strides[dim];
    return address_of(x) + span * (x.dtype.bits * x.dtype.lanes / 8);
  }
  static bool lie_apart(const DLTensor& a, const DLTensor& b) {
    return end_of(a) <= address_of(b) || end_of(b) <= address_of(a);
  }
  static bool are_same(const DLTensor& a, const DLTensor& b) {
    size_t nbytes = a.ndim * sizeof(int64_t);
    return address_of(a) == address_of(b) && a.ndim == b.ndim &&
           !memcmp(&a.dtype, &b.dtype, sizeof(a.dtype)) && !memcmp(a.shape, b.shape, nbytes) &&
           !memcmp(a.strides, b.strides, nbytes);
  }

  bool read_scalars(PyObject* tuple) {
    if (PyTuple_GET_SIZE(tuple) > kMostScalars) return false;
    for (int i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
      PyObject* item = PyTuple_GET_ITEM(tuple, i);
      key.add(reinterpret_cast<intptr_t>(Py_TYPE(item)));
      if (PyFloat_CheckExact(item)) {
        values.scalars[i] = {0, PyFloat_AS_DOUBLE(item), 0};
      } else if (PyComplex_CheckExact(item)) {
        values.scalars[i] = {0, PyComplex_RealAsDouble(item), PyComplex_ImagAsDouble(item)};
      } else if (PyLong_CheckExact(item) || PyBool_Check(item)) {
        int overflow;
        int64_t whole = PyLong_AsLongLongAndOverflow(item, &overflow);
        if (overflow) return false;
        values.scalars[i] = {whole, double(whole), 0};
      } else {
        return false;
      }
    }
    return true;
  }

  // Options are compared by value later. Their types count too, since True == 1 == 1.0.
  bool read_options(const Arguments& call) {
    int count = PyTuple_GET_SIZE(call.options);
    if (count > kMostScalars) return false;
    for (int i = 0; i < count; ++i)
      key.add(reinterpret_cast<intptr_t>(Py_TYPE(PyTuple_GET_ITEM(call.options, i))));
    PyObject* hashed[] = {count ? call.options : Py_None, call.backend, call.variant};
    for (PyObject* each : hashed) {
      Py_hash_t hash = each == Py_None ? 0 : PyObject_Hash(each);
      if (hash == -1) return PyErr_Clear(), false;
      key.mix(hash);
    }
    return true;
  }
};

}  // namespace ok
