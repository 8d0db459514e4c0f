// Runs a bound plan: allocate, patch each step's record, launch. core/bound.py describes the data,
// and executor.py does the same in Python.
#pragma once
#include "python.h"

namespace ok {

constexpr int kMostSlots = 64, kMostScalars = 16, kMostNumbers = 512, kMostRecordBytes = 8192;
constexpr int kFewElements = 1024;

struct BoundPlan {
  PyObject *code, *results, *allocations, *steps, *returned;
};
struct Allocation {
  PyObject *allocate, *shape, *strides, *dtype;
};
struct BoundStep {
  PyObject *action, *record, *patches, *fail;
};

enum Blank : int32_t { kAddress, kNumber, kInteger, kReal, kImaginary, kStream, kTensorMap };
struct Patch {
  int32_t offset, nbytes;
  Blank blank;
  int32_t index;
};

// Each record starts with the function that it is for. A kernel's arguments follow the record.
enum Action { kHostCall, kHostFill, kDeviceLaunch, kDeviceFill };
struct HostCall {
  int (*function)(const void* arguments, int threads);
  int64_t most_threads;
};
struct Fill {
  int (*memset_on_device)(void* address, unsigned char byte, size_t nbytes, void* stream);
  void* address;
  int64_t byte, nbytes;
  void* stream;
};
struct DeviceLaunch {
  int (*launch)(const void* config, void* kernel, void** parameters, void** extra);
  void* kernel;
  size_t argument_bytes;
  uint64_t config[7];  // a CUlaunchConfig
};
struct TensorMapRecipe {
  int (*encode)(void* map, int type, uint32_t rank, void* address, const uint64_t* sizes,
                const uint64_t* byte_strides, const uint32_t* box, const uint32_t* steps,
                int interleave, int swizzle, int l2_fetch, int fill);
  void* address;
  uint64_t sizes[5], byte_strides[5];
  uint32_t box[5], steps[5], type, rank, interleave, swizzle, l2_fetch, fill;
};

// What one call fills a plan's blanks with.
struct Values {
  void* addresses[kMostSlots];
  int slots;
  struct {
    int64_t integer;
    double real, imaginary;
  } scalars[kMostScalars];
  int64_t numbers[kMostNumbers];
  bool has_numbers;
  bool is_small;  // Then a CPU kernel needs no other thread, and is over at once.
  void* stream;

  void add(const DLTensor& tensor) {
    addresses[slots++] = address_of(tensor);
    int64_t count = 1;
    for (int dim = 0; dim < tensor.ndim; ++dim) count *= tensor.shape[dim];
    is_small &= count <= kFewElements;
  }
};

inline bool fits(const BoundPlan& plan, int given_slots) {
  for (int i = 0; i < PyTuple_GET_SIZE(plan.steps); ++i) {
    auto& step = fields_of<BoundStep>(PyTuple_GET_ITEM(plan.steps, i));
    if (PyBytes_GET_SIZE(step.record) > kMostRecordBytes) return false;
  }
  return given_slots + PyTuple_GET_SIZE(plan.allocations) <= kMostSlots &&
         ArrayIn<int32_t>(plan.results).count <= kMostNumbers;
}

// Returns a shape or strides with the call's numbers in the places that stand for them.
inline PyObject* resolved(PyObject* sizes, const Values& values) {
  int rank = PyTuple_GET_SIZE(sizes);
  bool is_fixed = true;
  for (int i = 0; values.has_numbers && i < rank; ++i)
    is_fixed &= PyLong_AsLong(PyTuple_GET_ITEM(sizes, i)) >= 0;
  if (is_fixed) return Py_NewRef(sizes);
  PyObject* result = PyTuple_New(rank);
  for (int i = 0; result && i < rank; ++i) {
    long size = PyLong_AsLong(PyTuple_GET_ITEM(sizes, i));
    fill_in(result, i, PyLong_FromLong(size < 0 ? values.numbers[~size] : size));
  }
  return result;
}

// Allocates the next slot, and notes its address.
inline PyObject* allocate(const Allocation& allocation, Values& values) {
  Owned shape(resolved(allocation.shape, values)), strides(resolved(allocation.strides, values));
  if (!shape || !strides) return nullptr;
  PyObject* arguments[] = {shape, strides, allocation.dtype};
  Owned tensor(PyObject_Vectorcall(allocation.allocate, arguments, 3, nullptr));
  DLTensor view;
  if (!tensor || dlpack->dltensor_from_py_object_no_sync(tensor.object, &view)) return nullptr;
  values.add(view);
  return Py_NewRef(tensor.object);
}

inline int encode(const TensorMapRecipe& r, char* to) {
  alignas(64) char map[128];
  int status = r.encode(map, r.type, r.rank, r.address, r.sizes, r.byte_strides, r.box, r.steps,
                        r.interleave, r.swizzle, r.l2_fetch, r.fill);
  memcpy(to, map, sizeof(map));
  return status;
}

// Returns the driver's status, which is 0 for success.
inline int apply(const Patch& patch, const Values& values, char* record) {
  char* to = record + patch.offset;
  // On a little-endian machine, a narrow integer is the first bytes of a wide one.
  auto put = [&](auto value) {
    patch.nbytes == 8 ? memcpy(to, &value, sizeof(value)) : memcpy(to, &value, patch.nbytes);
    return 0;
  };
  auto put_real = [&](double value) { return patch.nbytes == 4 ? put(float(value)) : put(value); };
  switch (patch.blank) {
    case kAddress:
      return put(values.addresses[patch.index]);
    case kNumber:
      return put(values.numbers[patch.index]);
    case kInteger:
      return put(values.scalars[patch.index].integer);
    case kReal:
      return put_real(values.scalars[patch.index].real);
    case kImaginary:
      return put_real(values.scalars[patch.index].imaginary);
    case kStream:
      return put(values.stream);
    default:
      return encode(*reinterpret_cast<TensorMapRecipe*>(record + patch.index), to);
  }
}

// Does a patched record's work, and returns the driver's status.
inline int perform(Action action, char* record, int64_t threads) {
  if (action == kHostCall) {
    auto* call = reinterpret_cast<HostCall*>(record);
    return call->function(call + 1, threads < call->most_threads ? threads : call->most_threads);
  }
  if (action == kDeviceLaunch) {
    auto* call = reinterpret_cast<DeviceLaunch*>(record);
    // CU_LAUNCH_PARAM_BUFFER_POINTER, its value, CU_LAUNCH_PARAM_BUFFER_SIZE, its value, the end.
    void* extra[] = {(void*)1, call + 1, (void*)2, &call->argument_bytes, nullptr};
    return call->launch(call->config, call->kernel, nullptr, extra);
  }
  auto* fill = reinterpret_cast<Fill*>(record);
  if (action == kDeviceFill)
    return fill->memset_on_device(fill->address, fill->byte, fill->nbytes, fill->stream);
  memset(fill->address, fill->byte, fill->nbytes);
  return 0;
}

inline bool run(const BoundStep& step, const Values& values) {
  alignas(64) char record[kMostRecordBytes];
  memcpy(record, PyBytes_AS_STRING(step.record), PyBytes_GET_SIZE(step.record));
  int status = 0;
  for (const Patch& patch : ArrayIn<Patch>(step.patches))
    status = status ? status : apply(patch, values, record);

  Action action = Action(PyLong_AsLong(step.action));
  if (action == kHostCall && values.is_small) {
    status = perform(action, record, 1);
  } else if (!status) {
    long threads = 0;
    if (action == kHostCall) {
      Owned count(PyObject_CallNoArgs(python.get_num_threads));
      if (!count) return false;
      threads = PyLong_AsLong(count);
    }
    // A kernel can run for long, and a launch can wait for room in the queue.
    PyThreadState* state = PyEval_SaveThread();
    status = perform(action, record, threads);
    PyEval_RestoreThread(state);
  }
  if (status) Owned raised(PyObject_CallFunction(step.fail, "i", status));
  return !status;
}

// Returns the plan's outputs. `values` has the addresses of the tensors that were given.
inline PyObject* run(const BoundPlan& plan, Values& values) {
  int count = PyTuple_GET_SIZE(plan.allocations), made = 0;
  PyObject *fresh[kMostSlots], *result = nullptr;
  bool is_fine = true;
  values.has_numbers = PyBytes_GET_SIZE(plan.results);
  for (; is_fine && made < count; ++made) {
    auto& allocation = fields_of<Allocation>(PyTuple_GET_ITEM(plan.allocations, made));
    is_fine = (fresh[made] = allocate(allocation, values));
  }
  for (int i = 0; is_fine && i < PyTuple_GET_SIZE(plan.steps); ++i)
    is_fine = run(fields_of<BoundStep>(PyTuple_GET_ITEM(plan.steps, i)), values);
  if (is_fine) {
    long returned = PyLong_AsLong(plan.returned);
    result = returned < 0 ? Py_NewRef(fresh[0]) : PyList_New(returned);
    for (int i = 0; result && i < returned; ++i) PyList_SET_ITEM(result, i, Py_NewRef(fresh[i]));
  }
  for (int i = 0; i < made; ++i) Py_XDECREF(fresh[i]);
  return result;
}

}  // namespace ok
