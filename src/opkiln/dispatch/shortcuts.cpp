// The native way in. It decides nothing: routes.py and direct.py tell it what they did with a call,
// and it does the same for later calls of that kind. Any other call it hands to them.
#include "request.h"
#include "sizes.h"

namespace ok {

// `Shortcut` in native.py.
struct Shortcut {
  PyObject *matches, *grad_mode, *target, *context, *recorder;
};
// A shortcut, behind the parts of a call that chose it.
struct Entry {
  PyObject *key, *op, *options, *backend, *variant, *shortcut;
};
// The CUDA context in which a shortcut's kernels were loaded, and the driver's ways to check it.
struct Context {
  void* handle;
  int (*get_current)(void** context);
  int (*get_of_stream)(void* stream, void** context);
  int (*set_current)(void* context);
};
// The plan and its numbers for sizes that came lately, so that these are not worked out again.
struct Recent {
  PyObject *plans, *plan;
  int64_t* words;  // the sizes, and then the numbers
  int size_count, capacity;
};

constexpr int kBucketBits = 11, kMostInBucket = 16, kRecentBits = 10;
static PyObject* buckets[1 << kBucketBits];  // Each is a tuple of entries, the newest first.
static Recent recents[1 << kRecentBits];

// Tells whether something wants to see calls that PyTorch's dispatch keys do not show.
static bool is_watched() {
  PyObject* level = value_of(python.forward_ad_level);
  return !level || PyLong_AsLong(level) >= 0 || value_of(python.is_profiling) != Py_False ||
         ask(python.is_torch_function_mode_enabled);
}

static bool read(Request& request, const Arguments& call, bool is_routed) {
  return !(is_routed && is_watched()) && request.read(call, is_routed);
}

static PyObject*& bucket_of(const Request& request) {
  return buckets[request.key.hash >> (64 - kBucketBits)];
}

static bool matches(const Entry& entry, const Arguments& call, const Request& request) {
  auto equal = [](PyObject* a, PyObject* b) {
    return a == b || PyObject_RichCompareBool(a, b, Py_EQ) > 0;
  };
  ArrayIn<int64_t> key(entry.key);
  auto& shortcut = fields_of<Shortcut>(entry.shortcut);
  return request.key.equals(key.data, key.count) && equal(entry.options, call.options) &&
         equal(entry.backend, call.backend) && equal(entry.variant, call.variant) &&
         (shortcut.grad_mode == Py_None ||
          ask(python.is_grad_enabled) == (shortcut.grad_mode == Py_True)) &&
         ask(shortcut.matches, request.distinct, request.distinct_count) > 0;
}

// Returns a new reference to the entry for this kind of call, or null.
static PyObject* find_entry(const Arguments& call, const Request& request) {
  Owned bucket(Py_XNewRef(bucket_of(request)));
  for (int i = 0; bucket && i < PyTuple_GET_SIZE(bucket.object) && !PyErr_Occurred(); ++i) {
    PyObject* entry = PyTuple_GET_ITEM(bucket.object, i);
    if (matches(fields_of<Entry>(entry), call, request)) return Py_NewRef(entry);
  }
  return nullptr;
}

static void remember(Recent& recent, PyObject* plans, PyObject* plan, const Request& request) {
  int sizes = request.sizes.count;
  int numbers = ArrayIn<int32_t>(fields_of<BoundPlan>(plan).results).count;
  if (sizes + numbers >= recent.capacity) {
    void* words = realloc(recent.words, (sizes + numbers + 1) * sizeof(int64_t));
    if (!words) return;
    recent.words = static_cast<int64_t*>(words);
    recent.capacity = sizes + numbers + 1;
  }
  memcpy(recent.words, request.sizes.at, sizes * sizeof(int64_t));
  memcpy(recent.words + sizes, request.values.numbers, numbers * sizeof(int64_t));
  Owned old_plans(recent.plans), old_plan(recent.plan);
  recent = {Py_NewRef(plans), Py_NewRef(plan), recent.words, sizes, recent.capacity};
}

// Returns a new reference to the plan for the call's sizes, and sets its numbers. Or returns null.
static PyObject* find_plan(PyObject* plans, Request& request) {
  request.sizes.mix(reinterpret_cast<uintptr_t>(plans));
  Recent& recent = recents[request.sizes.hash >> (64 - kRecentBits)];
  if (recent.plans == plans && request.sizes.equals(recent.words, recent.size_count)) {
    size_t numbers = ArrayIn<int32_t>(fields_of<BoundPlan>(recent.plan).results).count;
    memcpy(request.values.numbers, recent.words + recent.size_count, numbers * sizeof(int64_t));
    return Py_NewRef(recent.plan);
  }
  static Wide registers[kMostRegisters];  // The interpreter's lock is held all the while.
  for (int i = PyList_GET_SIZE(plans); i--;) {
    PyObject* candidate = PyList_GET_ITEM(plans, i);
    auto& plan = fields_of<BoundPlan>(candidate);
    ArrayIn<Instruction> code(plan.code);
    if (code.count > kMostRegisters ||
        !evaluate(code.data, code.count, request.sizes.at, registers))
      continue;
    if (!fits(plan, request.values.slots)) return nullptr;
    int64_t* number = request.values.numbers;
    for (int32_t result : ArrayIn<int32_t>(plan.results)) *number++ = registers[result];
    remember(recent, plans, Py_NewRef(candidate), request);
    return candidate;
  }
  return nullptr;
}

// A thread's stay in a context. One that has none, as autograd's may not, borrows it for the call.
struct Visit {
  const Context* borrowed = nullptr;
  ~Visit() {
    if (borrowed) borrowed->set_current(nullptr);
  }

  // Reads the current stream, and tells whether both it and the thread belong to the context.
  bool begin(const Context& context, Request& request) {
    void *&stream = request.values.stream, *current = nullptr;
    if (context.get_current(&current) || (current && current != context.handle)) return false;
    if (dlpack->current_work_stream(request.device.device_type, request.device.device_id, &stream))
      return false;
    if (!current && (borrowed = &context)->set_current(context.handle)) return false;
    return !stream || (!context.get_of_stream(stream, &current) && current == context.handle);
  }
};

static PyObject* run_into(const BoundPlan& plan, Request& request, PyObject* out) {
  Owned none(run(plan, request.values));
  if (!none) return nullptr;
  Owned outs(PyTuple_CheckExact(out) ? Py_NewRef(out) : PyTuple_Pack(1, out));
  return outs && ask(python.increment_versions, &outs.object, 1) >= 0 ? Py_NewRef(out) : nullptr;
}

static PyObject* shape_of(const DLTensor& tensor) {
  PyObject* shape = PyTuple_New(tensor.ndim);
  for (int dim = 0; shape && dim < tensor.ndim; ++dim)
    fill_in(shape, dim, PyLong_FromLong(tensor.shape[dim]));
  return shape;
}

// Does as `Recorder.record` in autograd.py.
static PyObject* run_and_record(const BoundPlan& plan, Request& request, PyObject* scalars,
                                PyObject* recorder) {
  PyObject* shapes = PyTuple_New(request.inputs);
  for (int i = 0; shapes && i < request.inputs; ++i) {
    bool is_absent = request.tensors[i] == Py_None;
    fill_in(shapes, i, is_absent ? Py_NewRef(Py_None) : shape_of(request.views[i]));
  }
  Owned kept(shapes), result(shapes ? run(plan, request.values) : nullptr);
  Owned call(result ? PyTuple_Pack(4, recorder, result.object, scalars, shapes) : nullptr);
  if (!call) return nullptr;
  PyObject* arguments[1 + kMostTensors] = {call};
  memcpy(arguments + 1, request.tensors, request.inputs * sizeof(PyObject*));
  return PyObject_Vectorcall(PyTuple_GET_ITEM(recorder, 0), arguments, 1 + request.inputs, nullptr);
}

template <bool kIsRouted>
static PyObject* enter(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  auto& call = *reinterpret_cast<const Arguments*>(arguments);
  Request request;
  Owned entry(count == 7 && read(request, call, kIsRouted) ? find_entry(call, request) : nullptr);
  if (entry) {
    auto& shortcut = fields_of<Shortcut>(fields_of<Entry>(entry).shortcut);
    if (!PyList_CheckExact(shortcut.target))
      return PyObject_Vectorcall(shortcut.target, arguments, count, nullptr);
    ArrayIn<Context> context(shortcut.context);
    Visit visit;
    if (!context.count || visit.begin(*context.data, request)) {
      if (Owned plan{find_plan(shortcut.target, request)}) {
        auto& bound = fields_of<BoundPlan>(plan);
        if (call.out != Py_None) return run_into(bound, request, call.out);
        if (shortcut.recorder == Py_None) return run(bound, request.values);
        return run_and_record(bound, request, call.scalars, shortcut.recorder);
      }
    }
  }
  if (PyErr_Occurred()) return nullptr;
  return PyObject_Vectorcall(kIsRouted ? python.call_slowly : python.launch_slowly, arguments,
                             count, nullptr);
}

// Takes a call's seven arguments, whether it came by `call`, and a function that makes its
// shortcut.
static PyObject* learn(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  auto& call = *reinterpret_cast<const Arguments*>(arguments);
  Request request;
  if (!read(request, call, arguments[7] == Py_True))
    return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
  Owned outdated(find_entry(call, request));
  if (PyErr_Occurred()) return nullptr;
  Owned shortcut(
      PyObject_Vectorcall(arguments[8], request.distinct, request.distinct_count, nullptr));
  if (!shortcut) return nullptr;
  Owned kept(Py_BuildValue("[(y#OOOOO)]", request.key.at, request.key.count * sizeof(int64_t),
                           call.op, call.options, call.backend, call.variant, shortcut.object));
  if (!kept) return nullptr;
  Owned old(Py_XNewRef(bucket_of(request)));
  for (int i = 0; old && i < PyTuple_GET_SIZE(old.object) && i + 1 < kMostInBucket; ++i) {
    PyObject* entry = PyTuple_GET_ITEM(old.object, i);
    if (entry != outdated && PyList_Append(kept, entry)) return nullptr;
  }
  PyObject* bucket = PyList_AsTuple(kept);
  if (!bucket) return nullptr;
  Py_XSETREF(bucket_of(request), bucket);
  Py_RETURN_NONE;
}

static PyObject* forget(PyObject*, PyObject* const*, Py_ssize_t) {
  for (PyObject*& bucket : buckets) Py_CLEAR(bucket);
  for (Recent& recent : recents) {
    Owned plans(recent.plans), plan(recent.plan);
    recent.plans = recent.plan = nullptr;
  }
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"call", PyCFunction(enter<true>), METH_FASTCALL},
    {"launch", PyCFunction(enter<false>), METH_FASTCALL},
    {"learn", PyCFunction(learn), METH_FASTCALL},
    {"forget", PyCFunction(forget), METH_FASTCALL},
};

// Returns the four functions above. The caller keeps `environment` alive.
extern "C" __attribute__((visibility("default"))) PyObject* ok_connect(PyObject* environment) {
  python = fields_of<Environment>(environment);
  dlpack =
      static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(python.dlpack, "dlpack_exchange_api"));
  if (!dlpack) return nullptr;
  if (dlpack->header.version.major != DLPACK_MAJOR_VERSION ||
      !dlpack->dltensor_from_py_object_no_sync)
    return PyErr_Format(PyExc_ValueError, "PyTorch's DLPack functions are not those of its header");
  auto function = [](int at) { return PyCFunction_New(&functions[at], nullptr); };
  return Py_BuildValue("(NNNN)", function(0), function(1), function(2), function(3));
}

}  // namespace ok
