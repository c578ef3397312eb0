// A kernel's parameters. A family makes one Signature from a spec, and both sides use it by name,
// so that no order is ever matched by hand:
//
//   Signature signature_of(const Spec& spec) {
//     return Signature().integers({"rows"}).real("eps").tensor("x", spec.dtype, 2, spec.form);
//   }
//
//   const Parameters p = signature_of(spec).declare(builder);   // in the builder
//   ... p["rows"], p["eps"], p.tensor("x") ...
//
//   launch.arguments = signature_of(spec).pack({{"rows", n}, {"eps", 1e-5}, {"x", call["x"]}});
#pragma once

#include <map>

#include "kernels/call.h"
#include "support/launch.h"
#include "tile/view.h"

namespace rocke {

// How TMA sees a tensor.
struct MapForm {
  std::vector<int> axes;     // two to four of the tensor's, innermost first
  std::array<int, 2> box{};  // the elements of one copy, along the first two
  bool swizzled = true;      // in LDS, over a row of the box
  // A map cannot have a stride of zero. With this, such an axis gets one entry, and the kernel must
  // ask for no other. Without it, such a tensor is refused.
  bool broadcasts = false;

  bool operator==(const MapForm&) const = default;
};

// A tensor whose map gathers the windows of a convolution.
struct WindowedTensor {
  TensorArg tensor;
  std::vector<TensorMap::Windows> windows;
};

// What a launch is packed from. Those that a signature does not ask for are left out of it, so the
// kernels of one op can share a set.
class NamedArguments {
 public:
  using Given = std::variant<int64_t, double, TensorArg, WindowedTensor>;
  using Entry = std::pair<std::string, Given>;

  NamedArguments(std::initializer_list<Entry> entries = {}) : entries_(entries) {}
  // Replaces any of that name.
  NamedArguments& set(std::string name, Given value);
  const Given& operator[](std::string_view name) const;

 private:
  std::vector<Entry> entries_;
};

// Divides numbers below 2^31 by a parameter, with a product and a shift.
struct Divisor {
  ir::Value value, factor, shift;

  ir::Value quotient(ir::Value n) const;
  // The quotient and the remainder.
  std::array<ir::Value, 2> divide(ir::Value n) const;
};

// A signature's parameters inside the kernel. A name that it lacks gives an empty value or view.
class Parameters {
 public:
  // A number, or a tensor's address.
  ir::Value operator[](std::string_view name) const { return tensor(name).base; }
  const tile::TensorView& tensor(std::string_view name) const;
  Divisor divisor(const std::string& name) const;
  void replace(std::string_view name, tile::TensorView view);

 private:
  friend class Signature;
  std::map<std::string, tile::TensorView, std::less<>> values_;
};

class Signature {
 public:
  // One parameter of the IR, and the part of an argument that it gets.
  struct Parameter {
    enum class Part : uint8_t { Number, Factor, Shift, Address, Extent, Stride, Map };
    Part part;
    std::string argument;
    DType dtype = DType::I32;  // of the number, or of the tensor's elements
    int axis = 0;              // of an extent or a stride
    tile::MemoryForm form = {};
    MapForm map = {};
    std::string label = {};  // in the IR, if not that which follows from the argument and the part
  };

  // A value that does not fit the type is a ValueError when it is packed.
  Signature& integers(std::initializer_list<std::string_view> names, DType dtype = DType::I32);
  Signature& real(std::string_view name, DType dtype = DType::F32);
  Signature& divisor(std::string_view name);
  // The address, the stride of each axis, and the extents of the axes listed. With rank 0 it is a
  // plain pointer to a tensor of any rank.
  Signature& tensor(std::string_view name, DType dtype, int rank = 0,
                    tile::MemoryForm form = tile::kAnyStrides,
                    const std::vector<int>& extents = {});
  // It becomes the map of the view of that name, which need have no other part. With a label it is
  // a view of its own under that label, so that one tensor can have several maps.
  Signature& map(std::string_view name, MapForm form, std::string label = {});

  // Where a kernel can start while the one before it still runs, this also fetches the tensor maps
  // and then waits for that one. A kernel with more to set up leaves the wait out, and calls
  // wait_for_earlier_kernels before it touches global memory.
  Parameters declare(ir::Builder& builder, bool waits = true) const;
  // Adds one more and declares it, for a builder that finds its parameters as it goes.
  ir::Value declare(ir::Builder& builder, Parameter parameter);

  std::vector<Argument> pack(const NamedArguments& arguments) const;

  const std::vector<Parameter>& parameters() const { return parameters_; }

 private:
  std::vector<Parameter> parameters_;
};

void wait_for_earlier_kernels(ir::Builder& builder);

// How the IR holds a tensor's element: a format that it lacks as a byte, and integers with no sign.
DType storage_type(DType dtype);

}  // namespace rocke
