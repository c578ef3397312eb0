#include "ops/tensor.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "rocke/runtime.h"
#include "support/error.h"

namespace rocke {
namespace {

constexpr int kMostAxes = 64;

// DLPack's numbers, so that the engine builds without its header. Distributions have an old one.
enum TypeCode : uint8_t {
  kDLInt = 0,
  kDLUInt = 1,
  kDLFloat = 2,
  kDLBfloat = 4,
  kDLBool = 6,
  kDLFloat8_e4m3fn = 10,
  kDLFloat8_e4m3fnuz = 11,
  kDLFloat8_e5m2 = 12,
  kDLFloat8_e5m2fnuz = 13,
  kDLFloat8_e8m0fnu = 14,
  kDLFloat4_e2m1fn = 17,
};
enum DeviceCode : uint8_t {
  kDLCPU = 1,
  kDLCUDA = 2,
  kDLCUDAHost = 3,
  kDLROCM = 10,
  kDLROCMHost = 11,
  kDLCUDAManaged = 13,
};

constexpr auto kDlpackTypes = std::to_array<std::pair<TypeCode, DType>>({
    {kDLFloat, DType::F16},
    {kDLBfloat, DType::BF16},
    {kDLFloat, DType::F32},
    {kDLFloat, DType::F64},
    {kDLFloat8_e4m3fn, DType::FP8E4M3},
    {kDLFloat8_e5m2, DType::BF8E5M2},
    {kDLFloat8_e4m3fnuz, DType::FP8E4M3FNUZ},
    {kDLFloat8_e5m2fnuz, DType::BF8E5M2FNUZ},
    {kDLFloat8_e8m0fnu, DType::E8M0},
    {kDLBool, DType::I1},
    {kDLInt, DType::I8},
    {kDLInt, DType::I16},
    {kDLInt, DType::I32},
    {kDLInt, DType::I64},
    {kDLUInt, DType::U8},
    {kDLUInt, DType::U16},
    {kDLUInt, DType::U32},
    {kDLUInt, DType::U64},
});

DType element_type(decltype(rocke_dltensor::dtype) type) {
  if (type.code == kDLFloat4_e2m1fn && type.bits == 4 && type.lanes == 2) return DType::FP4E2M1X2;
  for (const auto& [code, dtype] : kDlpackTypes)
    if (type.code == code && type.bits == 8 * bytes(dtype) && type.lanes == 1) return dtype;
  fail<TypeError>("rocke has no such element type (DLPack code {}, {} bits, {} lanes)", type.code,
                  type.bits, type.lanes);
}

std::optional<GpuId> location(decltype(rocke_dltensor::device) device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost: return std::nullopt;
    case kDLCUDA:
    case kDLCUDAManaged: return GpuId{DeviceKind::Cuda, device.device_id};
    case kDLROCM: return GpuId{DeviceKind::Hip, device.device_id};
    default:
      fail<TypeError>("it is on a device (DLPack type {}) that is not the host, HIP or CUDA",
                      static_cast<int>(device.device_type));
  }
}

}  // namespace

Tensor from_dlpack(const void* dltensor) {
  rocke_dltensor from;
  std::memcpy(&from, dltensor, sizeof(from));
  if (from.ndim < 0 || from.ndim > kMostAxes || (from.ndim > 0 && from.shape == nullptr))
    fail("it has {} axes or no shape; a tensor has 0 to {} axes", from.ndim, kMostAxes);
  Tensor tensor{.address = reinterpret_cast<uint64_t>(from.data) + from.byte_offset,
                .dtype = element_type(from.dtype),
                .shape = {from.shape, from.shape + from.ndim},
                .gpu = location(from.device)};
  if (from.strides != nullptr) {
    tensor.strides.assign(from.strides, from.strides + from.ndim);
  } else {
    tensor.strides.assign(tensor.shape.size(), 1);
    for (size_t i = tensor.shape.size(); i > 1; --i)
      if (__builtin_mul_overflow(tensor.strides[i - 1], tensor.shape[i - 1],
                                 &tensor.strides[i - 2]))
        fail("no memory holds its shape");
  }
  if (from.data == nullptr && std::ranges::count(tensor.shape, 0) == 0)
    fail<TypeError>("it has a shape but no memory");
  return tensor;
}

}  // namespace rocke
