// The state of instruction selection. Each file of this folder adds the ops of one kind.
#pragma once

#include <set>

#include "ir/kernel.h"
#include "machine/select/integers.h"
#include "passes/uniformity.h"

namespace rocke::machine {

// An element of up to 32 bits, or half of a wider one: it starts at bit `shift` of `word`, whose
// other bits may hold anything. For an i1, `word` is a condition.
struct Piece {
  Operand word;
  int shift = 0;
};

// A value is a list of pieces, so slicing and packing vectors costs nothing until an instruction
// needs them side by side.
using Pieces = std::vector<Piece>;

inline constexpr int32_t kOne = 0x3f800000;  // as an f32

// The bits of each of a type's pieces.
int piece_bits(ir::Type type);
int piece_count(ir::Type type);

inline std::string_view eight_bit_name(DType type) {
  return type == DType::FP8E4M3 || type == DType::FP8E4M3FNUZ ? "fp8" : "bf8";
}

struct Location {
  ir::Space space;
  Operand lanes;  // each lane's address, or its offset from `base`
  Operand base;   // a descriptor, a pointer in SGPRs, or `off`
  int offset = 0;

  // A load or store of `size` bytes, `at` bytes further on. With `high`, a store takes them from
  // the upper half of its word.
  Instruction access(const Kernel& kernel, Operand data, int size, int at, bool store,
                     std::string_view caching, bool high = false) const;
};

class Selector {
 public:
  Selector(const ir::KernelDef& source, Builder& builder);
  void run();

 private:
  using Op = ir::Op;
  using ValueId = ir::ValueId;
  using Values = std::span<const ValueId>;

  // selector.cpp
  void select(const Op& op);
  // Gives what the region yields.
  Values select(const ir::Region& region);
  bool select_structure(const Op& op);
  bool select_input(const Op& op);
  [[noreturn]] void unsupported(const Op& op) const;
  void survey(const ir::Region& region);

  ir::Type type_of(ValueId value) const { return source_.types[value]; }
  bool is_uniform(ValueId value) const { return variation_[value] != Varies::ByLane; }
  const Pieces& pieces(ValueId value);
  Pieces& result(const Op& op) { return values_[op.results[0]]; }
  // The op that made a value, if it is a `code`.
  const Op* made_by(ValueId value, ir::Opcode code) const;
  // As made_by, if nothing else uses the value and both are in one region.
  const Op* made_only_for(const Op& user, ValueId value, ir::Opcode code) const;

  // The element in the low bits of a word.
  Operand low(ValueId value, size_t element = 0);
  Pair pair(ValueId value, size_t element = 0);
  // As it lies in memory. Conditions become words of 0 or 1.
  Operands words(ValueId value);
  Operands pack(std::span<const Piece> pieces, int bits);
  Pieces unpack(std::span<const Operand> words, ir::Type type);
  Pieces unpack(Operand range, ir::Type type);

  // control.cpp
  using Homes = std::vector<Operands>;  // the registers of each value that control flow carries
  void select_if(const Op& op);
  void select_for(const Op& op);
  void select_while(const Op& op);
  Operands make_home(ValueId result, File file);
  Homes enter_loop(const Op& op);
  void bind(const Homes& homes, Values values);
  void assign(const Homes& homes, std::vector<Operands> values);
  std::vector<Operands> words(Values values);
  bool is_sum(ValueId value) const;
  File file_for(ValueId result, ValueId yielded) const;

  // integer_ops.cpp
  bool select_integer(const Op& op);
  bool select_fused_integer(const Op& op);
  Operand extended(ValueId value, size_t element, bool is_signed);
  Pair widened(ValueId value, size_t element, bool is_signed);
  void append_integer(const Op& op, Pair value);
  void select_binary(const Op& op, ir::Opcode binary);

  // float_ops.cpp
  bool select_float(const Op& op);
  // As an f32, or an f64 in two registers.
  Operand real(ValueId value, size_t element, bool modifiers = true);
  Operand compute(const Op& op, size_t element);
  Operand quotient(Operand a, Operand b, bool wide);
  Operand square_root(Operand x);
  Operand wide_square_root(Operand x);
  void select_sign(const Op& op);

  // conversions.cpp
  bool select_conversion(const Op& op);
  void round_to_result(const Op& op, const Operands& reals);
  Operand narrowed(Operand x, bool to_odd);
  Operand from_integer(const Op& op, size_t element);
  Pair to_integer(const Op& op, size_t element);

  // memory_ops.cpp
  enum class Caching : uint8_t { Normal, Once, Coherent };
  bool select_memory(const Op& op);
  bool select_ordering(const Op& op);
  bool may_change_memory(const Op& op) const;
  bool select_scalar_load(const Op& op);
  Location address_of(ValueId pointer, int64_t offset, int span);
  Location buffer_address(ValueId buffer, ValueId offset);
  std::string_view caching_bits(Caching caching, bool store) const;
  void load(const Op& op, const Location& address, int alignment, Caching caching);
  void store(ValueId value, const Location& address, int alignment, Caching caching);

  // atomics.cpp
  bool select_atomic(const Op& op);
  // Gives the old value, or nothing if the target has no such instruction.
  Operand atomic(ir::Opcode code, ir::Type type, const Location& address, Operands data,
                 const Operands& expected, bool returns);
  void add_by_swapping(const Op& op, const Location& address);

  // wave_ops.cpp
  bool select_cross_lane(const Op& op);
  bool select_product(const Op& op);

  struct Origin {
    const Op* op = nullptr;
    const ir::Region* region = nullptr;
    int uses = 0;
    const ir::Region* used_in = nullptr;  // if all its uses are in one region
  };

  const ir::KernelDef& source_;
  Emitter e_;
  Integers i_;
  std::vector<Varies> variation_;
  std::vector<Origin> origins_;
  // A part of an `if` that the whole wave may skip, and the pure ops that wait for it because only
  // it uses them.
  struct Branch {
    const ir::Region* parent = nullptr;
    std::vector<const Op*> waiting;
  };
  std::map<const ir::Region*, Branch> branches_;
  std::vector<Pieces> values_;
  std::set<const Op*> fusable_;  // the minima and maxima that took two operands
  bool sums_in_agprs_ = false;
  bool memory_changed_ = false;  // whether a write to global memory may come before this point
  // The kernel waits for its own loads into LDS, so they go to a buffer that no read names.
  int16_t lds_ = 0, incoming_ = 0;
};

}  // namespace rocke::machine
