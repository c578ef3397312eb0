// What a kernel launch consists of. Kernel families plan one; a Device carries it out.
#pragma once

#include <cstdint>
#include <cstring>
#include <variant>
#include <vector>

namespace rocke {

struct Dim3 {
  uint32_t x = 1, y = 1, z = 1;
  bool operator==(const Dim3&) const = default;
};

// An address on the device.
struct Pointer {
  uint64_t address = 0;
};

// A number or struct passed by value, as its bytes.
struct Scalar {
  std::vector<uint8_t> bytes;

  template <class T>
  static Scalar of(const T& value) {
    Scalar scalar{std::vector<uint8_t>(sizeof(T))};
    std::memcpy(scalar.bytes.data(), &value, sizeof(T));
    return scalar;
  }
};

// A tiled view of a tensor for the tensor memory accelerator (TMA). The device encodes it into the
// 128 bytes that the kernel takes by value. Elements outside `shape` read as zero and are not
// written. Axes are listed innermost first, and the innermost has a stride of one element.
struct TensorMap {
  uint64_t address = 0;
  uint32_t element_bytes = 0;
  std::vector<uint64_t> shape;
  std::vector<uint64_t> stride_bytes;  // of every axis but the innermost
  std::vector<uint32_t> box;           // elements moved by one copy
  uint32_t swizzle_bytes = 0;          // 0, 32, 64 or 128

  // Windows of a convolution start `stride` apart, from `lower` to before the axis's end + `upper`.
  struct Windows {
    int lower = 0, upper = 0;
    uint32_t stride = 1;
  };
  // For im2col, one for each axis between the channels and the batch. The box is then the channels
  // and the windows of one copy.
  std::vector<Windows> windows = {};
};

using Argument = std::variant<Pointer, Scalar, TensorMap>;

struct LaunchPlan {
  Dim3 grid;  // in workgroups
  Dim3 block;
  Dim3 cluster;               // workgroups of one cluster, on targets that have them
  uint32_t shared_bytes = 0;  // dynamic LDS
  std::vector<Argument> arguments;
};

}  // namespace rocke
