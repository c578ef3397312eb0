// gfx950's scaled conversions to and from fp6 and bf6, which take 32 values a lane.
#include <cmath>

#include "emulator/isa/binder.h"

namespace rocke::emu {
namespace {

constexpr unsigned kValues = 32;
using Words = std::array<uint32_t, kValues + 1>;  // the spare one lets a field span two

uint32_t field(const Words& words, unsigned index, unsigned bits) {
  const unsigned word = index * bits / 32;
  return static_cast<uint32_t>((words[word] | uint64_t{words[word + 1]} << 32) >>
                               index * bits % 32);
}

void set_field(Words& words, unsigned index, unsigned bits, uint32_t value) {
  const uint64_t shifted = uint64_t{value} << index * bits % 32;
  words[index * bits / 32] |= static_cast<uint32_t>(shifted);
  words[index * bits / 32 + 1] |= static_cast<uint32_t>(shifted >> 32);
}

struct Conversion {
  FloatFormat to, from;
  uint16_t result = 0, source = 0;
  uint16_t odd_source = 0;  // the 2xpk16 forms interleave two sources
  std::optional<Source> random;
  Source scale;

  void run(Wave& wave, int lane) const {
    Words in{}, out{};
    for (int i = 0; i < from.bits(); ++i)
      in[i] = wave.v(odd_source == 0 ? source + i : (i % 2 ? odd_source : source) + i / 2)[lane];
    const double power = decode_scale(scale.at(wave, lane) >> 23);
    const bool flushes = from.bits() == 32 && (wave.mode >> 4 & 1) == 0;
    const Rounding rounding = to.exponent_bits == 5 && (wave.mode & kModeSaturate) != 0
                                  ? Rounding::Saturate
                                  : Rounding::NearestEven;
    uint32_t bits = random ? random->at(wave, lane) : 0;
    for (unsigned i = 0; i < kValues; ++i, bits = next_random(bits)) {
      double value = decode_float(field(in, i, from.bits()), from);
      if (flushes && std::fabs(value) < 0x1p-126) value = std::copysign(0, value);
      value = to.bits() == 6 ? value / power : value * power;
      if (random) value = round_stochastically(value, bits, to);
      set_field(out, i, to.bits(), encode_float(value, to, rounding));
    }
    for (int i = 0; i < to.bits(); ++i) wave.v(result + i)[lane] = out[i];
  }
};

}  // namespace

bool bind_six_bit_conversion(Binder& b) {
  static const Table<FloatFormat> kFormats = {
      {"f32", kF32}, {"f16", kF16}, {"bf16", kBf16}, {"fp6", kFp6}, {"bf6", kBf6}};
  std::string name = b.name;
  if (!strip_prefix(name, "v_cvt_scalef32_")) return false;
  const bool stochastic = strip_prefix(name, "sr_"), interleaves = strip_prefix(name, "2xpk16_");
  if (!interleaves && !strip_prefix(name, "pk32_")) return false;
  const auto types = split(name, "_");
  const FloatFormat* to = kFormats.find(std::string(types.front()));
  const FloatFormat* from = kFormats.find(std::string(types.back()));
  if (!to || !from) return false;

  // With 32 values a lane, an operand has as many registers as a value has bits.
  Conversion conversion{*to, *from, b.vector_result(0, to->bits())};
  size_t next = 1;
  conversion.source = b.vector_source(next++, interleaves ? 16 : from->bits());
  if (interleaves) conversion.odd_source = b.vector_source(next++, 16);
  if (stochastic) conversion.random = b.source(next++);
  conversion.scale = b.source(next, Type::F32);
  b.op.kind = InstructionClass::Vector;
  b.op.pure = true;
  b.op.run = [conversion, halves = b.op.mentions("_f16")](Wave& wave) {
    if (halves) require_usual_mode(wave, kModeHalfSubnormals);
    for (const int lane : EachLane{wave.exec()}) conversion.run(wave, lane);
  };
  return true;
}

}  // namespace rocke::emu
