// The builder, the text form and the passes, with no compiler.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "emit/llvm.h"
#include "ir/arithmetic.h"
#include "ir/text.h"
#include "ir/verifier.h"
#include "passes/passes.h"
#include "runtime/errors.h"
#include "support/error.h"

namespace rocke::ir::test {
namespace {

using rocke::testing::fails_with;

constexpr std::string_view kLoops =
    R"(kernel "loops" block=64 (%p "p": ptr<i32,global>, %n "n": i32) {
  %zero = const [0] : i32
  %one = const [1] : i32
  %t = thread_id_x : i32
  %sum %unused = for %zero %n %one %zero %t : i32 i32 @"loops.py":7 (%i: i32, %s: i32, %u: i32) {
    %square = mul %t %t : i32
    %ratio = udiv %t %n : i32
    %both = add %square %ratio : i32
    %next = add %s %both : i32
    %waste = xor %u %i : i32
    yield %next %waste
  }
  %small = cmp_lt %sum %n : i1
  %pair = if %small : i32x2 () {
    %a = pack %sum %t : i32x2
    yield %a
  } () {
    %b = const [-1] : i32x2
    yield %b
  }
  store %p %pair [8, 4]
}
)";

int count_ops(const Region& region, Opcode code) {
  int found = 0;
  walk(region, [&](const Op& op) { found += op.code == code; });
  return found;
}

// The ops that remain of storing make(x), for a parameter x, less the store.
std::string simplified(Type type, const std::function<Value(Value)>& make) {
  Builder b("k");
  const Value out = b.parameter("out", Type::pointer(DType::I8, Space::Global));
  b.op(Opcode::Store, {out, make(b.parameter("x", type))}, {0, 4});
  KernelDef kernel = std::move(b).finish();
  optimize(kernel);
  verify(kernel);
  kernel.body.ops.pop_back();
  std::string text;
  for (const Op& op : kernel.body.ops)
    text += op.code == Opcode::Const ? format("{} ", op.attributes[0]) : info(op.code).name + ' ';
  return text;
}

std::string folded(Opcode code, int64_t a, int64_t b, DType type) {
  return simplified(type, [&](Value x) {
    return x.builder->op(code, {x.builder->integer(a, type), x.builder->integer(b, type)});
  });
}

TEST(IrBuilder, RefusesAMistakeWhereItIsWritten) {
  Builder b("k", &target("sm_90a"));
  const Value i = b.op(Opcode::ThreadIdX);
  Value inner;
  b.when(i < 4, [&] { inner = i + 1; });
  EXPECT_TRUE(fails_with<ValueError>("is used after it", [&] { inner * 2; }));
  EXPECT_TRUE(fails_with<TypeError>("must be i32", [&] { b.op(Opcode::Add, {i, b.real(1)}); }));
  EXPECT_TRUE(fails_with<ValueError>("does not fit", [&] { b.integer(256, DType::I8); }));
  EXPECT_TRUE(fails_with<ValueError>("has no op", [&] { b.op(Opcode::SetPriority, {}, {1}); }));
  EXPECT_EQ(count_ops(std::move(b).finish().body, Opcode::Add), 1);
}

TEST(IrText, ReadsWhatItPrints) {
  const std::string text = print(parse(kLoops));
  EXPECT_EQ(print(parse(text)), text);
  for (const Target& gpu : targets())
    EXPECT_EQ(lower_to_llvm(parse(text), gpu), lower_to_llvm(parse(kLoops), gpu));
}

TEST(IrText, RefusesADamagedKernelOrGivesOneThatThePassesKeepValid) {
  std::mt19937 random(1);
  const std::string text = print(parse(kLoops));
  int accepted = 0;
  constexpr int kTries = 1500;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    std::string damaged = text;
    const size_t at = random() % text.size();
    if (attempt % 4 == 0)
      damaged.erase(at, random() % 40);
    else if (const size_t digit = text.find_first_of("0123456789", at); digit != text.npos)
      damaged[digit] = static_cast<char>('0' + random() % 10);
    KernelDef kernel;
    try {
      kernel = parse(damaged);
    } catch (const ValueError&) {
      continue;
    } catch (const TypeError&) {
      continue;
    }
    ++accepted;
    optimize(kernel);
    EXPECT_NO_THROW(verify(kernel)) << damaged;
  }
  EXPECT_GT(accepted, kTries / 20);
  EXPECT_LT(accepted, kTries / 2);
}

TEST(Passes, FoldIntegersAtTheirOwnWidth) {
  EXPECT_EQ(folded(Opcode::Add, 127, 1, DType::I8), "-128 ");
  EXPECT_EQ(folded(Opcode::Mul, INT64_MAX, 2, DType::I64), "-2 ");
  EXPECT_EQ(folded(Opcode::Shl, -1, 63, DType::I64), format("{} ", INT64_MIN));
  EXPECT_EQ(folded(Opcode::Lshr, -1, 12, DType::I16), "15 ");
  EXPECT_EQ(folded(Opcode::Ashr, -32, 4, DType::I16), "-2 ");
  EXPECT_EQ(folded(Opcode::Div, -7, 2, DType::I32), "-3 ");
  EXPECT_EQ(folded(Opcode::Udiv, -2, 2, DType::I8), "127 ");
  EXPECT_EQ(folded(Opcode::Umin, -1, 5, DType::I32), "5 ");
}

TEST(Passes, LeaveWhatIsUndefinedToTheDevice) {
  EXPECT_TRUE(folded(Opcode::Div, 1, 0, DType::I32).ends_with("div "));
  EXPECT_TRUE(folded(Opcode::Mod, INT64_MIN, -1, DType::I64).ends_with("mod "));
  EXPECT_TRUE(folded(Opcode::Shl, 1, 64, DType::I64).ends_with("shl "));
}

TEST(Passes, ApplyIdentitiesToIntegersAndVectorsButNotToFloats) {
  EXPECT_EQ(simplified(DType::I32, [](Value x) { return (x + 1) + 2; }), "3 add ");
  EXPECT_EQ(simplified(DType::I32, [](Value x) { return (x * 1 | 0) / 8; }), "3 lshr ");
  EXPECT_EQ(simplified(DType::I32, [](Value x) { return slice(splat(x, 4), 2); }), "");
  EXPECT_EQ(simplified(DType::F32, [](Value x) { return x + 0.0; }), "0 fadd ");
}

TEST(Passes, HoistWhatIsSafeAndDropWhatALoopCarriesInVain) {
  KernelDef kernel = parse(kLoops);
  optimize(kernel);
  verify(kernel);
  const auto loop = std::ranges::find(kernel.body.ops, Opcode::For, &Op::code);
  ASSERT_NE(loop, kernel.body.ops.end());
  EXPECT_EQ(loop->results.size(), 1U);
  EXPECT_EQ(count_ops(kernel.body, Opcode::Xor), 0);
  EXPECT_EQ(count_ops(kernel.body, Opcode::Mul), 1);
  EXPECT_EQ(count_ops(loop->regions[0], Opcode::Mul), 0);
  // The loop does not run when the divisor is zero.
  EXPECT_EQ(count_ops(loop->regions[0], Opcode::Udiv), 1);
}

}  // namespace
}  // namespace rocke::ir::test
