#include "toolchain/decoder.h"

#include <gtest/gtest.h>

#include "support/format.h"

namespace rocke {
namespace {

TEST(Decoder, AMultiplyAddKeepsAConstantThatLooksLikeAnOperandsCode) {
  const std::vector<std::tuple<std::string_view, std::vector<uint32_t>, std::string_view>> cases = {
      {"gfx942", {0x48121309}, "v_madmk_f16 v9, v9, K, v9"},
      {"gfx942", {0x30121309}, "v_fmaak_f32 v9, v9, v9, K"},
      {"gfx1100", {0x70121309}, "v_fmaak_f16 v9.l, v9.l, v9.l, K"},
      {"gfx1201", {0xa2810302}, "s_fmaak_f32 s1, s2, s3, K"},
      {"gfx1201",
       {0xc8500501, 0x00020104},
       "v_dual_fmaak_f32 v0, v1, v2, K :: v_dual_mov_b32 v3, v4"}};
  for (const auto& [arch, start, text] : cases) {
    for (const uint32_t constant : {0x7f, 0x80, 0xa8, 0xf2, 0xff, 0x100, 0x1234}) {
      std::vector<uint32_t> words = start;
      words.push_back(constant);
      const auto code = isa::decode(
          {reinterpret_cast<const uint8_t*>(words.data()), 4 * words.size()}, 0, arch, 32);
      std::string wanted(text);
      wanted.replace(wanted.find('K'), 1, format("{:#x}", constant));
      EXPECT_EQ(code.at(0).text, wanted);
    }
  }
}

}  // namespace
}  // namespace rocke
