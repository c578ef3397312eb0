// Writes a machine kernel. Each instruction is checked against the target as it is written.
//
//   Builder b("twice", target("gfx942"));
//   const Operand p = b.sgpr(2), at = b.vgpr(), x = b.vgpr();
//   b.argument(p, b.parameter("p", Builder::kPointer));
//   b.thread_id(at, 0);
//   b.op("v_lshlrev_b32", {at, Operand::integer(2), at});
//   b.op("global_load_dword", {x, at, p});
//   b.op("v_add_f32", {x, x, x});
//   b.op("global_store_dword", {at, x, p});
//   const std::vector<uint8_t> hsaco = compile(std::move(b).finish());
#pragma once

#include <functional>

#include "machine/kernel.h"

namespace rocke::machine {

class Builder {
 public:
  static constexpr int kPointer = 0;

  Builder(std::string name, const Target& target);

  // The block size and the budgets may be set through this.
  Kernel& kernel() { return kernel_; }
  // Adds the final s_endpgm if the code could run past its end.
  Kernel finish() &&;

  // These give the index of what they declare.
  int parameter(std::string name, int64_t bytes);
  int lds(std::string name, int64_t bytes, int64_t alignment = 16);

  Operand declare(File file, int64_t count, std::string name = {}, Operand pin = {});
  Operand vgpr(int count = 1) { return declare(File::Vgpr, count); }
  Operand agpr(int count = 1) { return declare(File::Agpr, count); }
  Operand sgpr(int count = 1) { return declare(File::Sgpr, count); }

  // The result's stage and buffer may be set, until the next instruction is written.
  Instruction& op(std::string_view mnemonic, std::span<const Operand> operands,
                  std::string_view modifiers = {}, int64_t offset = 0);
  Instruction& op(std::string_view mnemonic, std::initializer_list<Operand> operands = {},
                  std::string_view modifiers = {}, int64_t offset = 0) {
    return op(mnemonic, std::span(operands), modifiers, offset);
  }
  // Any instruction, pseudo-instructions included.
  Instruction& append(Instruction instruction);
  void copy(Operand to, Operand from);

  // What the hardware passes. These read s[0:4] and v0.
  void argument(Operand to, int parameter);
  void thread_id(Operand to, int axis);
  void block_id(Operand to, int axis);
  void grid_size(Operand to, int axis);
  void workgroup_size(Operand to, int axis);

  // A workgroup barrier, after which all waves see what was written to `buffer`, or with none
  // given to any memory.
  void barrier(int buffer = Instruction::kAnyBuffer);

  // for (index = lower; index < upper; index += step), in scalar registers.
  void loop(Operand index, Operand lower, Operand upper, Operand step,
            const std::function<void()>& body);
  // On SCC if there is no mask, else with EXEC narrowed to the mask and then to the other lanes.
  void branch(Operand mask, const std::function<void()>& then,
              const std::function<void()>& otherwise = {});

  // Of the instructions that follow.
  uint32_t line = 0;
  uint8_t stage = 0;

 private:
  void check(const Operand& operand, bool aligned) const;
  void check_pseudo(const Instruction& instruction);

  Kernel kernel_;
  std::vector<Instruction> open_;  // the loops and conditions that have not ended
};

}  // namespace rocke::machine
