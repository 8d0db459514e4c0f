// cuRAND's host API. NVIDIA's own library can make each of its sequences on the CPU, so these
// functions take the place of the few that need a GPU, and the rest are the library's.
#include <curand.h>
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "operation.h"

namespace {

// The stream of each generator that stands for one on the device.
std::map<curandGenerator_t, cudaStream_t> streams;
std::mutex mutex;

template <class Function>
Function* real(Function*, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

template <class Value, class... Rest>
curandStatus_t generate(const char* name, const void* caller,
                        curandStatus_t (*ours)(curandGenerator_t, Value*, size_t, Rest...),
                        curandGenerator_t generator, Value* to, size_t count, Rest... rest) {
  auto function = real(ours, name);
  std::unique_lock lock(mutex);
  if (!streams.count(generator)) return function(generator, to, count, rest...);
  cudaStream_t stream = streams[generator];
  lock.unlock();
  static thread_local curandStatus_t status;
  status = CURAND_STATUS_SUCCESS;
  bool is_issued = oksim::issue(name, stream, false, [=] {
    oksim::will_use(to, count * sizeof(Value), false, true, caller);
    status = function(generator, to, count, rest...);
  });
  return is_issued ? status : CURAND_STATUS_LAUNCH_FAILURE;
}

}  // namespace

curandStatus_t curandCreateGenerator(curandGenerator_t* generator, curandRngType_t type) {
  curandStatus_t status = curandCreateGeneratorHost(generator, type);
  std::lock_guard lock(mutex);
  if (!status) streams[*generator] = nullptr;
  return status;
}

curandStatus_t curandDestroyGenerator(curandGenerator_t generator) {
  std::lock_guard lock(mutex);
  streams.erase(generator);
  return real(curandDestroyGenerator, __func__)(generator);
}

curandStatus_t curandSetStream(curandGenerator_t generator, cudaStream_t stream) {
  std::lock_guard lock(mutex);
  if (streams.count(generator)) streams[generator] = stream;
  return CURAND_STATUS_SUCCESS;
}

curandStatus_t curandGenerateSeeds(curandGenerator_t) { return CURAND_STATUS_SUCCESS; }

#define OKSIM_CALL(name, ...)                                                \
  {                                                                          \
    return generate(#name, __builtin_return_address(0), name, generator, to, \
                    count, ##__VA_ARGS__);                                   \
  }
#define OKSIM_UNIFORM(name, Value) \
  curandStatus_t name(curandGenerator_t generator, Value* to, size_t count) OKSIM_CALL(name)
#define OKSIM_NORMAL(name, Value)                                                       \
  curandStatus_t name(curandGenerator_t generator, Value* to, size_t count, Value mean, \
                      Value spread) OKSIM_CALL(name, mean, spread)
OKSIM_UNIFORM(curandGenerate, unsigned)
OKSIM_UNIFORM(curandGenerateLongLong, unsigned long long)
OKSIM_UNIFORM(curandGenerateUniform, float)
OKSIM_UNIFORM(curandGenerateUniformDouble, double)
OKSIM_NORMAL(curandGenerateNormal, float)
OKSIM_NORMAL(curandGenerateNormalDouble, double)
OKSIM_NORMAL(curandGenerateLogNormal, float)
OKSIM_NORMAL(curandGenerateLogNormalDouble, double)
curandStatus_t curandGeneratePoisson(curandGenerator_t generator, unsigned* to, size_t count,
                                     double mean) OKSIM_CALL(curandGeneratePoisson, mean)
