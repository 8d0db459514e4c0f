// CNRT. All work runs when it is issued, so a queue holds nothing.
#pragma once
#include "elementwise.h"
#include "launches.h"

struct cnrtQueue {};
struct cnrtNotifier {
  double kernel_ns = -1, total_ns;
};

namespace oksim {

inline cnrtRet_t result(cnrtRet_t code) { return code ? last_error = code : code; }
inline cnrtRet_t unless_invalid(bool valid) {
  return result(valid ? cnrtSuccess : cnrtErrorArgsInvalid);
}

template <class T>
cnrtRet_t answer(T* pointer, T value) {
  if (pointer) *pointer = value;
  return unless_invalid(pointer);
}

inline cnrtRet_t refuse(uintptr_t site, const std::string& what, const char* hint) {
  tell({"out-of-bounds", kError, site}, [&] { return what; }, hint);
  return result(cnrtErrorArgsInvalid);
}

inline bool is_on_device(const void* pointer) {
  const uintptr_t address = uintptr_t(pointer);
  const Region* region = memory.near(address);
  return memory.is_device(address) || (region && region->holds(address, address + 1));
}

// Check one side of a copy or a fill. `region` is set for device memory.
inline cnrtRet_t check_side(const char* action, const void* pointer, size_t bytes, bool on_device,
                            Region*& region, uintptr_t site) {
  const uintptr_t begin = uintptr_t(pointer);
  region = memory.near(begin);
  bool is_inside = region && region->space == kGdram && region->holds(begin, begin + bytes);
  if (!is_inside && !memory.is_device(begin)) region = nullptr;
  if (on_device ? is_inside || is_in_a_module(begin) : pointer && !memory.is_device(begin))
    return cnrtSuccess;
  if (on_device && region)
    return refuse(site, action + (" " + place(begin, begin + bytes, *region)), "sizes count bytes");
  return refuse(
      site, format("%s %p, which is not %s memory", action, pointer, on_device ? "device" : "host"),
      "the destination comes first, and the direction must name both sides");
}

inline cnrtRet_t copy_for_host(void* to, void* from, size_t bytes, cnrtMemTransDir_t direction,
                               uintptr_t site) {
  std::lock_guard lock(device_lock);
  if (direction == cnrtMemcpyNoDirection)
    direction = is_on_device(to)     ? is_on_device(from) ? cnrtMemcpyDevToDev : cnrtMemcpyHostToDev
                : is_on_device(from) ? cnrtMemcpyDevToHost
                                     : cnrtMemcpyHostToHost;
  if (unsigned(direction) > cnrtMemcpyHostToHost) return result(cnrtErrorMemcpyDirectionInvalid);
  if (sticky_error || !bytes) return result(sticky_error);
  Region *out, *in;
  bool from_device = direction == cnrtMemcpyDevToDev || direction == cnrtMemcpyDevToHost;
  if (auto error = check_side("copies to", to, bytes, direction <= cnrtMemcpyDevToDev, out, site))
    return error;
  if (auto error = check_side("copies from", from, bytes, from_device, in, site)) return error;
  const uintptr_t begin = uintptr_t(from);
  if (in && checking && !in->written.covers(begin, begin + bytes))
    tell({"uninitialized", kWarning, site}, [&] {
      return format("copies %s, of which %zu were never written",
                    place(begin, begin + bytes, *in).c_str(),
                    bytes - in->written.count(begin, begin + bytes));
    }, "check that the tasks cover the whole output, the last tile too");
  host_guard.open(begin, begin + bytes), host_guard.open(uintptr_t(to), uintptr_t(to) + bytes);
  memmove(to, from, bytes);
  host_guard.close();
  if (out) out->written.add(uintptr_t(to), uintptr_t(to) + bytes);
  host_copy_ns += bytes / assumed::kHostBytesPerNs;
  return cnrtSuccess;
}

inline cnrtRet_t fill_for_host(void* pointer, int value, size_t bytes, uintptr_t site) {
  std::lock_guard lock(device_lock);
  Region* region;
  if (auto error = check_side("fills", pointer, bytes, true, region, site)) return error;
  host_guard.open(uintptr_t(pointer), uintptr_t(pointer) + bytes);
  memset(pointer, value, bytes);
  host_guard.close();
  if (region) region->written.add(uintptr_t(pointer), uintptr_t(pointer) + bytes);
  return result(sticky_error);
}

cnrtRet_t device_attribute(int* value, cnrtDeviceAttr_t attribute, int device, int arch) {
  const Device& d = device_for(arch);
  // Memory moves twice in a cycle, and the model has no L2 cache.
  const size_t memory_khz = llround(d.dram_bytes_per_ns * 1e6 * 8 / assumed::kBusBits / 2);
  const size_t values[] = {size_t(d.clusters),
                           kCoresPerCluster,
                           kWidestUnion,
                           kLargestDim,
                           kLargestDim,
                           kLargestDim,
                           size_t(d.arch),
                           d.nram,
                           d.wram,
                           d.sram,
                           kWidestUnion,
                           assumed::kCoreKhz,
                           memory_khz,
                           assumed::kBusBits,
                           0,
                           0};
  if (device) return result(cnrtErrorDeviceInvalid);
  return size_t(attribute) < std::size(values) ? answer(value, int(values[attribute]))
                                               : unless_invalid(false);
}

inline std::map<const void*, void (*)(void*, void**)> invokers;
void add_invoker(void* kernel, void (*invoke)(void*, void**)) { invokers[kernel] = invoke; }

inline cnrtRet_t between(cnrtNotifier_t start, cnrtNotifier_t end, double cnrtNotifier::* clock,
                         double unit_ns, float* time) {
  if (!start || !end) return unless_invalid(false);
  if (start->kernel_ns < 0 || end->kernel_ns < 0) return result(cnrtErrorCndrvFuncCall);
  return answer(time, float((end->*clock - start->*clock) / unit_ns));
}

struct ErrorText {
  cnrtRet_t code;
  const char *name, *meaning;
};
inline ErrorText text_of(cnrtRet_t code) {
  for (ErrorText text : std::initializer_list<ErrorText>{
           {cnrtSuccess, "cnrtSuccess", "no error"},
           {cnrtErrorNoDevice, "cnrtErrorNoDevice", "there is no device"},
           {cnrtErrorDeviceInvalid, "cnrtErrorDeviceInvalid", "there is no such device"},
           {cnrtErrorArgsInvalid, "cnrtErrorArgsInvalid", "an argument is invalid"},
           {cnrtErrorNoMem, "cnrtErrorNoMem", "the device is out of memory"},
           {cnrtErrorMemcpyDirectionInvalid, "cnrtErrorMemcpyDirectionInvalid",
            "the direction is invalid"},
           {cnrtErrorCndrvFuncCall, "cnrtErrorCndrvFuncCall", "a call of the driver failed"}})
    if (text.code == code) return text;
  return {code, "cnrtErrorUnknown", "an unknown error"};
}

}  // namespace oksim

using namespace oksim;

cnrtRet_t cnrtSetDevice(int device) {
  return result(device ? cnrtErrorDeviceInvalid : cnrtSuccess);
}
cnrtRet_t cnrtGetDevice(int* device) { return answer(device, 0); }
cnrtRet_t cnrtGetDeviceCount(unsigned* count) { return answer(count, 1u); }
cnrtRet_t cnrtSyncDevice() { return cnrtQueueSync(nullptr); }
cnrtRet_t cnrtGetLibVersion(int* major, int* minor, int* patch) {
  return *major = 7, *minor = *patch = 0, cnrtSuccess;
}

cnrtRet_t cnrtMalloc(void** pointer, size_t bytes) {
  std::lock_guard lock(device_lock);
  if (!pointer || !bytes) return unless_invalid(false);
  Region* region = memory.allocate(bytes);
  return region ? answer(pointer, (void*)region->start) : result(cnrtErrorNoMem);
}

cnrtRet_t cnrtFree(void* pointer) {
  std::lock_guard lock(device_lock);
  if (!pointer) return cnrtSuccess;
  Region* region = memory.near(uintptr_t(pointer));
  if (!memory.is_device(uintptr_t(pointer)) || !region || region->start != uintptr_t(pointer) ||
      region->space != kGdram || region->freed)
    return refuse(OKSIM_CALLER, format("frees %p, which is not a live allocation", pointer),
                  "free each allocation once");
  madvise(pointer, region->size, MADV_DONTNEED);
  memory.allocated -= region->size;
  memory.add(region->start, region->size, "freed allocation").freed = true;
  return cnrtSuccess;
}

cnrtRet_t cnrtHostMalloc(void** pointer, size_t bytes) {
  if (!pointer || !bytes) return unless_invalid(false);
  return (*pointer = malloc(bytes)) ? cnrtSuccess : result(cnrtErrorNoMem);
}
cnrtRet_t cnrtFreeHost(void* pointer) {
  if (!is_on_device(pointer)) return free(pointer), cnrtSuccess;
  return refuse(OKSIM_CALLER, "gives device memory to cnrtFreeHost", "use cnrtFree");
}

cnrtRet_t cnrtPointerGetAttributes(cnrtPointerAttributes_t* attributes, const void* pointer) {
  std::lock_guard lock(device_lock);
  const Region* region = is_on_device(pointer) ? memory.near(uintptr_t(pointer)) : nullptr;
  if (!region) return answer(attributes, {cnrtMemTypeUnregistered});
  return answer(attributes, {cnrtMemTypeDevice, 0, region->size, (void*)region->start});
}

cnrtRet_t cnrtMemset(void* pointer, int value, size_t bytes) {
  return fill_for_host(pointer, value, bytes, OKSIM_CALLER);
}
cnrtRet_t cnrtMemsetAsync(void* pointer, int value, size_t bytes, cnrtQueue_t) {
  return fill_for_host(pointer, value, bytes, OKSIM_CALLER);
}

cnrtRet_t cnrtMemcpy(void* to, void* from, size_t bytes, cnrtMemTransDir_t direction) {
  return copy_for_host(to, from, bytes, direction, OKSIM_CALLER);
}
cnrtRet_t cnrtMemcpyAsync(void* to, void* from, size_t bytes, cnrtQueue_t,
                          cnrtMemTransDir_t direction) {
  return copy_for_host(to, from, bytes, direction, OKSIM_CALLER);
}
cnrtRet_t cnrtMemcpyAsync_V2(void* to, void* from, size_t bytes, cnrtQueue_t,
                             cnrtMemTransDir_t direction) {
  return copy_for_host(to, from, bytes, direction, OKSIM_CALLER);
}
cnrtRet_t cnrtMemcpyToSymbol(const void* symbol, const void* from, size_t bytes, size_t offset,
                             cnrtMemTransDir_t direction) {
  if (direction == cnrtMemcpyNoDirection)
    direction = is_on_device(from) ? cnrtMemcpyDevToDev : cnrtMemcpyHostToDev;
  return copy_for_host((char*)symbol + offset, (void*)from, bytes, direction, OKSIM_CALLER);
}
cnrtRet_t cnrtMemcpyFromSymbol(void* to, const void* symbol, size_t bytes, size_t offset,
                               cnrtMemTransDir_t direction) {
  if (direction == cnrtMemcpyNoDirection)
    direction = is_on_device(to) ? cnrtMemcpyDevToDev : cnrtMemcpyDevToHost;
  return copy_for_host(to, (char*)symbol + offset, bytes, direction, OKSIM_CALLER);
}

cnrtRet_t cnrtCastDataType_V2(const void* from, cnrtDataType_V2_t from_type, void* to,
                              cnrtDataType_V2_t to_type, int count, cnrtQuantizedParam_t scale,
                              cnrtRoundingMode_t how) {
  // CNRT's names are not BANG C's: its rd is down, and its rm sends ties away from zero.
  const Round ways[] = {Round::rn, Round::tz, Round::dn, Round::up, Round::oz, Round::rd};
  if (!from || !to || scale || size_t(how) >= std::size(ways)) return unless_invalid(false);
  with_type(Type(from_type), [&](auto in) {
    with_type(Type(to_type), [&](auto out) {
      for (int i = 0; i < count; ++i) {
        const double value = static_cast<const decltype(in)*>(from)[i];
        static_cast<decltype(out)*>(to)[i] = rounded(value, Type(to_type), ways[how]);
      }
    });
  });
  return cnrtSuccess;
}

cnrtRet_t cnrtQueueCreate(cnrtQueue_t* queue) { return answer(queue, new cnrtQueue); }
cnrtRet_t cnrtQueueDestroy(cnrtQueue_t queue) { return delete queue, cnrtSuccess; }
cnrtRet_t cnrtQueueSync(cnrtQueue_t) {
  return result(sticky_error ? sticky_error : std::exchange(queue_error, cnrtSuccess));
}

cnrtRet_t cnrtInvokeKernel(const void* kernel, cnrtDim3_t dim, cnrtFunctionType_t type,
                           void** arguments, size_t, cnrtQueue_t) {
  auto found = invokers.find(kernel);
  if (found == invokers.end()) return unless_invalid(false);
  configurations.push_back({dim, type, OKSIM_CALLER});
  found->second(const_cast<void*>(kernel), arguments);
  return queue_error;
}

cnrtRet_t cnrtNotifierCreate(cnrtNotifier_t* notifier) {
  return answer(notifier, new cnrtNotifier);
}
cnrtRet_t cnrtNotifierDestroy(cnrtNotifier_t notifier) { return delete notifier, cnrtSuccess; }
cnrtRet_t cnrtWaitNotifier(cnrtNotifier_t notifier) { return unless_invalid(notifier); }
cnrtRet_t cnrtQueueWaitNotifier(cnrtNotifier_t notifier, cnrtQueue_t, unsigned) {
  return unless_invalid(notifier);
}
cnrtRet_t cnrtPlaceNotifier(cnrtNotifier_t notifier, cnrtQueue_t) {
  return answer(notifier, {kernel_clock_ns, kernel_clock_ns + host_copy_ns});
}
cnrtRet_t cnrtNotifierDuration(cnrtNotifier_t start, cnrtNotifier_t end, float* microseconds) {
  return between(start, end, &cnrtNotifier::kernel_ns, 1e3, microseconds);
}
cnrtRet_t cnrtNotifierElapsedTime(cnrtNotifier_t start, cnrtNotifier_t end, float* milliseconds) {
  return between(start, end, &cnrtNotifier::total_ns, 1e6, milliseconds);
}

cnrtRet_t cnrtGetLastError() { return std::exchange(last_error, sticky_error); }
cnrtRet_t cnrtPeekAtLastError() { return last_error; }
const char* cnrtGetErrorStr(cnrtRet_t code) { return text_of(code).meaning; }
const char* cnrtGetErrorName(cnrtRet_t code) { return text_of(code).name; }
