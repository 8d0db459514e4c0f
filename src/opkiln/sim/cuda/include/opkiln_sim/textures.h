// The one built-in function behind all of NVIDIA's wrappers for textures and surfaces.
#pragma once
#include "abi.h"

#pragma GCC visibility push(default)
namespace oksim {
// `kind` is the wrapper's name for the access, such as "__itex2D".
void fetch_texture(const char* kind, unsigned long long texture, const double* given,
                   double* channels);
void access_surface(const char* kind, unsigned long long surface, const double* given, int count,
                    void* value, size_t bytes);
}  // namespace oksim
#pragma GCC visibility pop

namespace oksim {

template <class Value> OKSIM_INLINE double as_coordinate(Value value) { return value; }
template <class Value> OKSIM_INLINE double as_coordinate(Value*) { return 0; }

template <class Vector> auto channel_of(Vector* vector, int) -> decltype(vector->x);
template <class Scalar> Scalar channel_of(Scalar*, long);

}  // namespace oksim

template <class Value, class... Given>
OKSIM_INLINE void __nv_tex_surf_handler(const char* kind, Value* value, unsigned long long object,
                                        Given... given) {
  const double numbers[8] = {oksim::as_coordinate(given)...};
  if (kind[3] == 's')
    return oksim::access_surface(kind, object, numbers, sizeof...(given), value, sizeof *value);
  using Channel = decltype(oksim::channel_of(value, 0));
  double channels[4];
  oksim::fetch_texture(kind, object, numbers, channels);
  for (size_t i = 0; i < sizeof *value / sizeof(Channel); ++i)
    reinterpret_cast<Channel*>(value)[i] =
        Channel(0.5) ? Channel(channels[i]) : Channel((long long)channels[i]);
}
