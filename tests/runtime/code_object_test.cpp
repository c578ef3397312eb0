#include "runtime/code_object.h"

#include <elf.h>

#include <random>

#include "runtime/errors.h"
#include "runtime/kernel_metadata.h"
#include "runtime/sample_kernels.h"
#include "support/error.h"

namespace rocke {
namespace {

using testing::fails_with;
using testing::sample_code_object;

TEST(CodeObject, DescribesItsKernels) {
  for (const char* arch : {"gfx942", "gfx950", "gfx1151", "gfx1201"}) {
    const CodeObject object = read_code_object(sample_code_object(arch));
    EXPECT_EQ(object.arch, arch);
    EXPECT_EQ(object.version, 5);
    const KernelMetadata& fill = object.kernel("fill");
    EXPECT_EQ(fill.wave_size, target(arch).wave_size);
    EXPECT_EQ(fill.max_block_size, 256);
    EXPECT_EQ(fill.parameters.at(0).kind, "global_buffer");
    EXPECT_EQ(fill.parameters.at(1).offset, 8);
    EXPECT_EQ(fill.entry_address % 256, 0);
    EXPECT_LE(fill.entry_address + fill.code_bytes, object.kernel("share").entry_address);
    EXPECT_EQ(object.kernel("share").lds_bytes, 1024);
    EXPECT_TRUE(object.kernel("share").parameters.at(1).hidden());
    ASSERT_EQ(object.relocations.size(), 1);
    EXPECT_EQ(object.image.at(object.relocations[0].value + 4), 2);
  }
}

TEST(CodeObject, ListsItsKernelsForAnUnknownName) {
  const CodeObject object = read_code_object(sample_code_object("gfx942"));
  EXPECT_TRUE(fails_with<ValueError>(R"("fill", "share")", [&] { object.kernel("full"); }));
}

TEST(CodeObject, SaysWhatAForeignFileIs) {
  const auto changed = [good = sample_code_object("gfx942")](size_t at, uint8_t value) {
    return [bytes = good, at, value]() mutable {
      bytes[at] = value;
      read_code_object(bytes);
    };
  };
  EXPECT_TRUE(fails_with<ValueError>("not an ELF file", changed(0, '/')));
  EXPECT_TRUE(fails_with<ValueError>("another platform",
                                     changed(offsetof(Elf64_Ehdr, e_machine), EM_X86_64)));
  EXPECT_TRUE(fails_with<ValueError>("not linked", changed(offsetof(Elf64_Ehdr, e_type), ET_REL)));
  EXPECT_TRUE(fails_with<ValueError>("version 3", changed(EI_ABIVERSION, 1)));
}

TEST(CodeObject, RefusesEveryTruncation) {
  const std::vector<uint8_t> whole = sample_code_object("gfx942");
  for (size_t size = 0; size < whole.size(); size += 7) {
    const std::vector<uint8_t> cut(whole.data(), whole.data() + size);
    EXPECT_THROW(read_code_object(cut), ValueError) << size;
  }
}

TEST(CodeObject, RefusesDeeplyNestedMetadata) {
  const std::vector<uint8_t> lists_of_one(1 << 20, 0x91);
  EXPECT_TRUE(fails_with<ValueError>("nests deeper", [&] { read_metadata_note(lists_of_one); }));
}

TEST(CodeObject, KeepsItsPromisesOrRefusesAfterDamage) {
  const std::vector<uint8_t> good = sample_code_object("gfx942");
  std::mt19937 random(1);
  int refused = 0;
  constexpr int kRounds = 1000;
  for (int round = 0; round < kRounds; ++round) {
    std::vector<uint8_t> bytes = good;
    for (int i = 0; i <= round % 4; ++i) bytes[random() % bytes.size()] = random();
    try {
      const CodeObject object = read_code_object(bytes);
      for (const KernelMetadata& kernel : object.kernels) {
        EXPECT_LE(kernel.entry_address + kernel.code_bytes, object.image.size());
        for (const KernelParameter& parameter : kernel.parameters)
          EXPECT_LE(uint64_t{parameter.offset} + parameter.size, kernel.kernarg_bytes);
      }
    } catch (const ValueError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kRounds);
}

class PackLaunch : public ::testing::Test {
 protected:
  std::function<void()> packing() {
    return [this] { pack_launch(object, object.kernel("fill"), plan); };
  }

  CodeObject object = read_code_object(sample_code_object("gfx942"));
  LaunchPlan plan{.block = {256}, .arguments = {Pointer{0x0102}, Scalar::of(int32_t{7})}};
};

TEST_F(PackLaunch, PutsArgumentsAtTheirOffsets) {
  std::vector<uint8_t> expected = {2, 1, 0, 0, 0, 0, 0, 0, 7};
  expected.resize(object.kernel("fill").kernarg_bytes);
  EXPECT_EQ(pack_launch(object, object.kernel("fill"), plan), expected);
}

TEST_F(PackLaunch, RefusesAnEmptyGrid) {
  plan.grid.y = 0;
  EXPECT_TRUE(fails_with<ValueError>("no axis may be zero", packing()));
}

TEST_F(PackLaunch, RefusesMoreThreadsThanAnAxisHolds) {
  plan.grid.x = (1 << 24) - 1;
  EXPECT_NO_THROW(packing()());
  plan.grid.x = (1 << 24) + 1;
  EXPECT_TRUE(fails_with<ValueError>("4294967552 threads", packing()));
}

TEST_F(PackLaunch, RefusesABlockLargerThanTheKernelAllows) {
  for (const Dim3 block : {Dim3{257}, Dim3{16, 16, 2}, Dim3{1U << 31, 1U << 31, 4}}) {
    plan.block = block;
    EXPECT_TRUE(fails_with<ValueError>("allows 256", packing()));
  }
}

TEST_F(PackLaunch, CountsStaticAndDynamicLdsTogether) {
  plan = {.shared_bytes = 63 << 10, .arguments = {Pointer{}}};
  const auto pack = [&] { pack_launch(object, object.kernel("share"), plan); };
  EXPECT_NO_THROW(pack());
  ++plan.shared_bytes;
  EXPECT_TRUE(fails_with<ValueError>("65536 bytes", pack));
}

TEST_F(PackLaunch, RefusesClusters) {
  plan.grid = plan.cluster = {2};
  EXPECT_TRUE(fails_with<ValueError>("cluster", packing()));
}

TEST_F(PackLaunch, RefusesWrongArguments) {
  plan.arguments[1] = Scalar::of(int64_t{7});
  EXPECT_TRUE(fails_with<TypeError>("takes 4 bytes, but was given a value of 8", packing()));
  plan.arguments[1] = TensorMap{};
  EXPECT_TRUE(fails_with<TypeError>("tensor map", packing()));
  plan.arguments.pop_back();
  EXPECT_TRUE(fails_with<TypeError>("takes 2 arguments, but was given 1", packing()));
}

}  // namespace
}  // namespace rocke
