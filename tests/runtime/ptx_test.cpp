#include "runtime/ptx.h"

#include <gtest/gtest.h>

namespace rocke {
namespace {

TEST(Ptx, GivesTheSizeOfEachParameterHoweverItIsSpelled) {
  const PtxModule module = read_ptx(R"(.version 8.7
.func (.param .b32 result) helper(.param .b64 x) { ret; }
.entry k(.param .u8 b16, .param.f16 half, .param .s32 n, .param .f64 x,
         .param .u64 .ptr .shared .align 1 p, .param .u32.ptr.global.align 16 q,
         .param .align 64 .b8 map[128], .param .align 4 .b32 words [ 3 ], .param .texref t)
.maxntid 128, 1, 1
{ .param .b64 passed; ret; })");
  ASSERT_EQ(module.entries.size(), 1U);
  EXPECT_EQ(module.entries[0].parameter_bytes, (std::vector<size_t>{1, 2, 4, 8, 8, 4, 128, 12, 8}));
  EXPECT_EQ(module.oldest_driver, 12080);
}

}  // namespace
}  // namespace rocke
