// Texture and surface objects. Each is the address of a `Texture`.
#pragma once
#include "api_copies.h"
#include "opkiln_sim/textures.h"
#include "ptx/floats.h"

namespace oksim {

struct Texture {
  char* data;
  cudaChannelFormatDesc format;
  long size[3];  // The last counts layers or faces, if there are any.
  size_t pitch;
  cudaTextureDesc sampling;

  size_t element_bytes() const { return (format.x + format.y + format.z + format.w) / 8; }
  char* row(long y, long z) const { return data + (z * size[1] + y) * pitch; }

  // The channels of one element, as numbers. Outside the texture they are the border's.
  void read(const long (&at)[3], double (&channels)[4], uintptr_t site) const {
    std::copy_n(sampling.borderColor, 4, channels);
    for (int d = 0; d < 3; ++d)
      if (at[d] < 0 || at[d] >= size[d]) return;
    const char* element = row(at[1], at[2]) + at[0] * element_bytes();
    if (checking) check(uintptr_t(element), element_bytes(), false, Access::kPlain, site, false);
    const bool is_float = format.f == cudaChannelFormatKindFloat;
    static const ptx::Type kHalf = ptx::type_named("f16"), kFloat = ptx::type_named("f32");
    const ptx::Type integer{
        format.f == cudaChannelFormatKindSigned ? ptx::Type::kSigned : ptx::Type::kUnsigned,
        u8(format.x)};
    std::fill_n(channels, 4, 0);
    for (size_t i = 0, each = format.x / 8; i < element_bytes() / each; ++i) {
      u64 bits = 0;
      memcpy(&bits, element + i * each, each);
      channels[i] =
          is_float ? decode(each == 2 ? kHalf : kFloat, bits) : (long long)integer.extended(bits);
      if (!is_float && sampling.readMode == cudaReadModeNormalizedFloat)
        channels[i] = std::max(channels[i] / (long long)integer.most(), -1.0);
    }
  }

  // Brings an index into the texture. Wrapping and mirroring need normalized coordinates.
  long addressed(long index, int d) const {
    const cudaTextureAddressMode mode = sampling.addressMode[d];
    if (mode == cudaAddressModeBorder) return index;
    if (mode == cudaAddressModeClamp || !sampling.normalizedCoords)
      return std::clamp(index, 0l, size[d] - 1);
    const long period = mode == cudaAddressModeWrap ? size[d] : 2 * size[d],
               within = (index % period + period) % period;
    return within < size[d] ? within : period - 1 - within;
  }

  // Samples at `point`, which has `rank` coordinates. Weights have 8 fractional bits, as on a GPU.
  void sample(const float* point, int rank, long layer, double (&sum)[4], uintptr_t site) const {
    const bool blends = sampling.filterMode == cudaFilterModeLinear;
    long first[3];
    double weights[3];
    for (int d = 0; d < rank; ++d) {
      double x = (sampling.normalizedCoords ? point[d] * size[d] : point[d]) - (blends ? 0.5 : 0);
      x = x == x ? std::clamp(blends ? rint(x * 256) / 256 : x, -0x1p40, 0x1p40) : 0;
      first[d] = floor(x), weights[d] = blends ? x - first[d] : 0;
    }
    std::fill_n(sum, 4, -0.0);
    for (int corner = 0; corner < 1 << rank; ++corner) {
      long at[3] = {0, 0, std::clamp(layer, 0l, size[2] - 1)};
      double weight = 1, channels[4];
      for (int d = 0; d < rank; ++d) {
        at[d] = addressed(first[d] + (corner >> d & 1), d);
        weight *= corner >> d & 1 ? weights[d] : 1 - weights[d];
      }
      if (weight == 0) continue;
      read(at, channels, site);
      for (int i = 0; i < 4; ++i) sum[i] += weight * channels[i];
    }
  }

  // A direction's longest component picks the face, and the other two the place on it.
  void sample_cube(const float* v, long layer, double (&sum)[4], uintptr_t site) const {
    const int axis = fabs(v[2]) >= std::max(fabs(v[0]), fabs(v[1])) ? 2 : fabs(v[1]) >= fabs(v[0]);
    const float sign = v[axis] < 0 ? -1 : 1, length = fabs(v[axis]);
    const float s = axis == 0   ? -sign * v[2]
                    : axis == 1 ? v[0]
                                : sign * v[0],
                t = axis == 1 ? sign * v[2] : -v[1];
    Texture face = *this;
    face.sampling.normalizedCoords = true;
    face.sampling.addressMode[0] = face.sampling.addressMode[1] = cudaAddressModeClamp;
    const float point[] = {(s / length + 1) / 2, (t / length + 1) / 2};
    face.sample(point, 2, 6 * layer + 2 * axis + (sign < 0), sum, site);
  }
};

inline cudaError_t make_texture(u64* handle, const cudaResourceDesc& from,
                                const cudaTextureDesc& sampling, uintptr_t site) {
  Texture t{};
  if (from.resType == cudaResourceTypeArray) {
    const cudaArray& a = *from.res.array.array;
    t = {a.data,
         a.format,
         {long(a.size.width), long(a.rows()), std::max<long>(a.size.depth, 1)},
         a.pitch(),
         sampling};
  } else if (from.resType == cudaResourceTypePitch2D) {
    const auto& p = from.res.pitch2D;
    t = {static_cast<char*>(p.devPtr),
         p.desc,
         {long(p.width), long(p.height), 1},
         p.pitchInBytes,
         sampling};
  } else if (from.resType == cudaResourceTypeLinear) {
    t = {static_cast<char*>(from.res.linear.devPtr), from.res.linear.desc, {0, 1, 1}, 0, sampling};
    t.size[0] = from.res.linear.sizeInBytes / std::max<size_t>(t.element_bytes(), 1);
  }
  if (!t.data || t.format.f > cudaChannelFormatKindFloat || sampling.sRGB)
    fail_unsupported(site, "a kind of texture that the simulator does not model");
  if (t.format.x != 8 && t.format.x != 16 && t.format.x != 32)
    return status(cudaErrorInvalidChannelDescriptor);
  *handle = uintptr_t(new Texture(t));
  return status();
}

inline const Texture& texture_of(u64 handle, uintptr_t site) {
  require_kernel(site);
  if (handle < 4096) fail_illegal(site, "uses a texture or surface object that was never created");
  return *reinterpret_cast<const Texture*>(handle);
}

void fetch_texture(const char* kind, u64 handle, const double* given, double* channels) {
  using namespace ptx;
  const uintptr_t site = OKSIM_CALLER;
  const Texture& t = texture_of(handle, site);
  const float point[] = {float(given[0]), float(given[1]), float(given[2])};
  double (&sum)[4] = *reinterpret_cast<double (*)[4]>(channels);
  switch (form_of(kind).opcode()) {
    case "__itex1Dfetch"_w:
      if (given[0] < 0 || given[0] >= t.size[0]) return void(std::fill_n(sum, 4, 0));
      return t.read({long(given[0]), 0, 0}, sum, site);
    case "__itex1D"_w:
      return t.sample(point, 1, 0, sum, site);
    case "__itex2D"_w:
      return t.sample(point, 2, 0, sum, site);
    case "__itex3D"_w:
      return t.sample(point, 3, 0, sum, site);
    case "__itex1DLayered"_w:
      return t.sample(point, 1, given[1], sum, site);
    case "__itex2DLayered"_w:
      return t.sample(point, 2, given[2], sum, site);
    case "__itexCubemap"_w:
      return t.sample_cube(point, 0, sum, site);
    case "__itexCubemapLayered"_w:
      return t.sample_cube(point, given[3], sum, site);
    default:
      fail_unsupported(site, format("%s, which the simulator does not model", kind + 3));
  }
}

// `given` has x in bytes, the other coordinates, and then the boundary mode.
void access_surface(const char* kind, u64 handle, const double* given, int count, void* value,
                    size_t bytes) {
  const uintptr_t site = OKSIM_CALLER;
  const Texture& t = texture_of(handle, site);
  const bool writes = strstr(kind, "write");
  const auto mode = cudaSurfaceBoundaryMode(given[count - 1]);
  long at[3] = {long(given[0]), count > 2 ? long(given[1]) : 0, count > 3 ? long(given[2]) : 0};
  if (strstr(kind, "1DLayered")) std::swap(at[1], at[2]);
  const long last[3] = {long(t.size[0] * t.element_bytes() - bytes), t.size[1] - 1, t.size[2] - 1};
  for (int d = 0; d < 3; ++d) {
    if (at[d] >= 0 && at[d] <= last[d]) continue;
    if (mode == cudaBoundaryModeZero) return void(writes || memset(value, 0, bytes));
    if (mode == cudaBoundaryModeTrap)
      fail({"out-of-bounds", kError, site},
           format("uses coordinate %ld of a surface whose last is %ld", at[d], last[d]),
           "x counts bytes, and not elements", cudaErrorIllegalAddress);
    at[d] = std::clamp(at[d], 0l, last[d]);
  }
  char* element = t.row(at[1], at[2]) + at[0];
  if (at[0] % bytes) fail_misaligned(uintptr_t(element), bytes, site);
  if (checking) check(uintptr_t(element), bytes, writes, Access::kPlain, site, false);
  writes ? memcpy(element, value, bytes) : memcpy(value, element, bytes);
}

}  // namespace oksim

cudaError_t cudaCreateTextureObject(cudaTextureObject_t* texture, const cudaResourceDesc* from,
                                    const cudaTextureDesc* sampling,
                                    const cudaResourceViewDesc* view) {
  if (view)
    oksim::fail_unsupported(OKSIM_CALLER, "a resource view, which the simulator does not model");
  return oksim::make_texture(texture, *from, *sampling, OKSIM_CALLER);
}
cudaError_t cudaCreateSurfaceObject(cudaSurfaceObject_t* surface, const cudaResourceDesc* from) {
  return oksim::make_texture(surface, *from, {}, OKSIM_CALLER);
}
cudaError_t cudaDestroyTextureObject(cudaTextureObject_t texture) {
  return delete reinterpret_cast<oksim::Texture*>(texture), oksim::status();
}
cudaError_t cudaDestroySurfaceObject(cudaSurfaceObject_t surface) {
  return cudaDestroyTextureObject(surface);
}
