#include "machine/builder.h"

#include <gtest/gtest.h>

#include "machine/compile.h"
#include "machine/text.h"
#include "runtime/code_object.h"

namespace rocke::machine {
namespace {

Kernel doubling(const Target& gpu) {
  Builder b("twice", gpu);
  const Operand p = b.sgpr(2), at = b.vgpr(), x = b.vgpr(), mask = b.sgpr(gpu.wave_size / 32);
  b.argument(p, b.parameter("p", Builder::kPointer));
  b.thread_id(at, 0);
  b.op("v_lshlrev_b32", {at, number(2), at});
  b.loop(b.sgpr(), number(0), number(4), number(1), [&] {
    b.op("global_load_dword", {x, at, p});
    b.op("v_cmp_gt_f32", {mask, x, number(0)});
    b.branch(mask, [&] { b.op("v_add_f32", {x, x, x}); }, [&] { b.copy(x, number(0)); });
    b.op("global_store_dword", {at, x, p});
  });
  return std::move(b).finish();
}

TEST(MachineBuilder, GivesTheSameCodeObjectAsItsText) {
  for (const char* arch : {"gfx942", "gfx950", "gfx1151", "gfx1201"}) {
    const Kernel kernel = doubling(target(arch));
    const std::vector<uint8_t> binary = compile(kernel);
    EXPECT_EQ(binary, compile(parse(print(kernel), target(arch))));
    const CodeObject object = read_code_object(binary);
    EXPECT_EQ(object.arch, arch);
    EXPECT_EQ(object.kernel("twice").parameters.at(0).kind, "global_buffer");
    EXPECT_EQ(object.kernel("twice").vgprs, 2U);
  }
}

TEST(InstructionTable, LearnsWhatAnInstructionReadsAndWritesFromLlvm) {
  Builder b("k", target("gfx942"));
  const Operand x = b.vgpr(), s = b.sgpr();
  const Form& fmac = *b.op("v_fmac_f32", {x, b.vgpr(), b.vgpr()}).form;
  EXPECT_EQ(fmac.reads, 0b111);
  EXPECT_EQ(fmac.writes, 0b001);
  const Form& carry = *b.op("s_addc_u32", {s, s, number(1000)}).form;
  EXPECT_EQ(carry.named_reads, mc::kScc);
  EXPECT_EQ(carry.named_writes, mc::kScc);
  EXPECT_EQ(
      b.op("v_mfma_f32_32x32x8_f16", {b.agpr(16), b.vgpr(2), b.vgpr(2), number(0)}).form->passes,
      8);
  EXPECT_THROW(b.op("v_add_f32", {s, x, x}), CompileError);
}

}  // namespace
}  // namespace rocke::machine
