// One call of an op: its tensors and options by name. It needs no device, and has a text form:
//
//   gemm a=bf16[64,32] b=bf16[32,16]/[1,32]+2 activation=relu
//
// After a shape may come strides in elements, and the address's bytes past a multiple of 16.
// Then `@a` says that it is the same view as the earlier tensor a, and `~a` that it overlaps a. For
// a port that `aliases`, the two then have the same address, type and strides.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "support/dtype.h"

namespace rocke {

using Extents = std::vector<int64_t>;

inline constexpr size_t kMaxRank = 32;

// A tensor's tie to an earlier one of its call, with which it may share memory.
struct Overlap {
  size_t port;
  bool same_view;  // each index names the same element of both
  bool operator==(const Overlap&) const = default;
};

struct TensorArg {
  uint64_t address = 0;
  DType dtype = DType::F32;
  Extents shape;
  Extents strides;                      // in elements; may be zero or negative
  std::optional<Overlap> overlap = {};  // see orders_overlaps and Port::aliases

  // Row-major. A size that no memory holds is a ValueError.
  static TensorArg dense(DType dtype, Extents shape, uint64_t address = 0);

  int rank() const { return static_cast<int>(shape.size()); }
  // A negative axis counts from the end.
  int from_start(int axis) const { return axis < 0 ? rank() + axis : axis; }
  int64_t size(int axis) const { return shape.at(from_start(axis)); }
  int64_t stride(int axis) const { return strides.at(from_start(axis)); }
  int64_t elements() const;
  // Of its distinct elements, which is what a kernel must move.
  double size_in_bytes() const;
};

// In the order of Option's alternatives.
enum class OptionKind : uint8_t { Flag, Integer, Real, Text, Integers, Type };
using Option = std::variant<bool, int64_t, double, std::string, Extents, DType>;

struct Operation;

class Call {
 public:
  explicit Call(const Operation& operation);

  const Operation& operation() const { return *operation_; }

  // An unknown name, or an option of the wrong kind, is an error.
  void set(std::string_view name, TensorArg tensor);
  void set_option(std::string_view name, Option value);

  // Whether that tensor or option is present.
  bool has(std::string_view name) const;
  const TensorArg& operator[](std::string_view name) const;
  const TensorArg* find(std::string_view name) const;
  // The option, or else `absent`. T is one of Option's alternatives.
  template <class T>
  T get(std::string_view name, T absent = {}) const {
    const std::optional<Option>& held = options[option_index(name)];
    return held ? std::get<T>(*held) : absent;
  }

  // For Operation::check. The caller's tensor must have this shape, and if `exactly`, this type. If
  // the caller gave none, a dense one is made.
  const TensorArg& output(std::string_view name, DType dtype, const Extents& shape,
                          bool exactly = true);

  size_t port_index(std::string_view name) const;
  size_t option_index(std::string_view name) const;

  std::vector<std::optional<TensorArg>> tensors;  // by port
  std::vector<std::optional<Option>> options;

 private:
  const Operation* operation_;
};

// "(2, 3)"
std::string shape_text(const Extents& shape);

std::string to_string(const Call& call);
// `text` is what follows the op's name.
Call parse_call(const Operation& operation, std::string_view text);
// With the name of a registered op first.
Call parse_call(std::string_view text);

}  // namespace rocke
