#include "kernels/signature.h"

#include <gtest/gtest.h>

#include <random>

#include "kernels/common/alignment.h"
#include "support/error.h"

namespace rocke {
namespace {

template <class T>
T number_in(const Argument& argument) {
  const std::vector<uint8_t>& held = std::get<Scalar>(argument).bytes;
  EXPECT_EQ(held.size(), sizeof(T));
  T value{};
  std::memcpy(&value, held.data(), std::min(held.size(), sizeof(T)));
  return value;
}

TEST(Signature, PacksByNameInTheOrderThatItDeclares) {
  const Signature signature =
      Signature().integers({"n"}).tensor("x", DType::F16, 2, {}, {1}).real("eps");
  ir::Builder b("k", &target("gfx942"));
  const Parameters p = signature.declare(b);
  const tile::TensorView& x = p.tensor("x");
  const std::vector<ir::ValueId> declared = {p["n"].id,       x.base.id,       x.strides[0].id,
                                             x.strides[1].id, x.extents[1].id, p["eps"].id};
  EXPECT_EQ(declared, std::move(b).finish().body.arguments);
  EXPECT_FALSE(p["other"]);

  const std::vector<Argument> packed = signature.pack(
      {{"eps", 0.5}, {"unused", 1}, {"x", TensorArg{64, DType::F16, {3, 5}, {7, 1}}}, {"n", 9}});
  ASSERT_EQ(packed.size(), declared.size());
  EXPECT_EQ(number_in<int32_t>(packed[0]), 9);
  EXPECT_EQ(std::get<Pointer>(packed[1]).address, 64U);
  EXPECT_EQ(number_in<int64_t>(packed[2]), 7);
  EXPECT_EQ(number_in<int32_t>(packed[4]), 5);
  EXPECT_EQ(number_in<float>(packed[5]), 0.5F);
}

TEST(Signature, RefusesAnArgumentThatIsMissingOfAnotherKindOrTooLarge) {
  const Signature signature = Signature().integers({"n"});
  EXPECT_THROW(signature.pack({{"m", 1}}), InternalError);
  EXPECT_THROW(signature.pack({{"n", 1.0}}), InternalError);
  EXPECT_THROW(signature.pack({{"n", int64_t{1} << 31}}), ValueError);
}

TEST(Signature, ADivisorGivesExactQuotients) {
  std::mt19937 random(1);
  for (int i = 0; i < 2000; ++i) {
    const uint32_t by = std::max<uint32_t>(random() >> (1 + i % 31), 1);
    const std::vector<Argument> packed = Signature().divisor("d").pack({{"d", int64_t{by}}});
    for (const uint32_t n : {by - 1, by, static_cast<uint32_t>(random() >> 1), 0x7fffffffU}) {
      const auto high = static_cast<uint32_t>(uint64_t{n} * number_in<uint32_t>(packed[1]) >> 32);
      ASSERT_EQ((high + n) >> number_in<uint32_t>(packed[2]), n / by);
    }
  }
}

TEST(Signature, AMapRepeatsAnAxisOnlyIfItsKernelKnows) {
  const TensorArg repeated{256, DType::BF16, {6, 40, 64}, {0, 72, 1}};
  MapForm form{{2, 1, 0}, {64, 8}};
  EXPECT_FALSE(fits_tma(repeated, -1));
  EXPECT_THROW(Signature().map("x", form).pack({{"x", repeated}}), ValueError);

  form.broadcasts = true;
  EXPECT_TRUE(fits_tma(repeated, -1, true));
  const auto map = std::get<TensorMap>(Signature().map("x", form).pack({{"x", repeated}})[0]);
  EXPECT_EQ(map.shape, (std::vector<uint64_t>{64, 40, 1, 1}));
  EXPECT_EQ(map.stride_bytes, (std::vector<uint64_t>{144, 16, 16}));
  EXPECT_EQ(map.swizzle_bytes, 128U);
}

TEST(Signature, LabelsGiveOneTensorSeveralMaps) {
  const Signature signature =
      Signature().map("x", {{1, 0}, {64, 8}}, "wide").map("x", {{1, 0}, {32, 8}}, "narrow");
  ir::Builder b("k", &target("sm_90a"));
  const Parameters p = signature.declare(b);
  const std::vector<ir::ValueId> declared = {p.tensor("wide").map.id, p.tensor("narrow").map.id};
  EXPECT_EQ(declared, std::move(b).finish().body.arguments);

  const auto packed = signature.pack({{"x", TensorArg::dense(DType::F16, {40, 64})}});
  EXPECT_EQ(std::get<TensorMap>(packed[0]).box[0], 64U);
  EXPECT_EQ(std::get<TensorMap>(packed[1]).box[0], 32U);
}

TEST(Alignment, OnlyASingleRowIsGivenAPitch) {
  const TensorArg one{0, DType::F16, {1, 24}, {3, 1}};
  EXPECT_TRUE(form_of(one, 0, 1).far);
  EXPECT_EQ(form_of(with_pitch(one, 0, 1), 0, 1), (tile::MemoryForm{1, 8}));
  EXPECT_EQ(with_pitch({0, DType::F16, {2, 24}, {3, 1}}, 0, 1).stride(0), 3);
}

}  // namespace
}  // namespace rocke
