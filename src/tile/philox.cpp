#include "tile/philox.h"

#include <algorithm>

namespace rocke::tile {
namespace {

std::array<Value, 2> low_and_high(Value x) {
  if (x.type() == DType::I32) return {x, x.builder->op(Opcode::Ashr, {x, x.builder->integer(31)})};
  return {convert(x, DType::I32), convert(x >> 32, DType::I32)};
}

// The low and high words of an unsigned product. AMD's compiler joins the two ops; ptxas does not.
std::array<Value, 2> full_product(Value x, int64_t factor) {
  Builder& b = *x.builder;
  if (b.target() && b.target()->has(Feature::Ptx))
    return low_and_high(b.op(Opcode::Zext, {x}, {}, DType::I64) * factor);
  return {x * factor, b.op(Opcode::MulHi, {x, b.integer(factor)})};
}

Value bit_is_clear(Value offset, int bit) { return equal(convert(offset, DType::I32) & bit, 0); }

Value word_of_block(const PhiloxBlock& block, Value offset) {
  const Value even = bit_is_clear(offset, 1);
  return select(bit_is_clear(offset, 2), select(even, block[0], block[1]),
                select(even, block[2], block[3]));
}

// Each round of the loop makes one block, and serves all the offsets that lie in it.
std::vector<Value> words_of_any_group(Value seed, std::span<const Value> offsets) {
  Builder& b = *seed.builder;
  const auto size = static_cast<int>(offsets.size());
  std::vector<Value> words(size, b.integer(0));
  Value waiting = b.integer((1 << size) - 1);  // a bit for each offset
  b.loop_while(
      {&words, &waiting}, [&] { return waiting > 0; },
      [&] {
        Value first = offsets.back();
        for (int i = size - 2; i >= 0; --i)
          first = select(bit_is_clear(waiting, 1 << i), first, offsets[i]);
        const PhiloxBlock block = random_block(seed, first);
        for (int i = 0; i < size; ++i) {
          const Value served = equal(offsets[i] | 3, first | 3);
          words[i] = select(served, word_of_block(block, offsets[i]), words[i]);
          waiting = select(served, waiting & ~(1 << i), waiting);
        }
      });
  return words;
}

}  // namespace

std::array<PhiloxBlock, kPhiloxRounds> philox_rounds(PhiloxBlock counter,
                                                     std::array<Value, 2> key) {
  std::array<PhiloxBlock, kPhiloxRounds> after;
  for (PhiloxBlock& block : after) {
    const auto [low0, high0] = full_product(counter[0], 0xD2511F53);
    const auto [low2, high2] = full_product(counter[2], 0xCD9E8D57);
    block = counter = {high2 ^ counter[1] ^ key[0], low2, high0 ^ counter[3] ^ key[1], low0};
    key = {key[0] + int64_t{0x9E3779B9}, key[1] + int64_t{0xBB67AE85}};
  }
  return after;
}

PhiloxBlock philox(PhiloxBlock counter, std::array<Value, 2> key) {
  return philox_rounds(counter, key).back();
}

PhiloxBlock random_block(Value seed, Value offset) {
  Builder& b = *seed.builder;
  const auto [low, high] = low_and_high(b.op(Opcode::Ashr, {offset, b.integer(2, offset.type())}));
  return philox({low, high, b.integer(0), b.integer(0)}, low_and_high(seed));
}

Value random_word(Value seed, Value offset) {
  return word_of_block(random_block(seed, offset), offset);
}

std::vector<Value> random_words(Value seed, std::span<const Value> offsets, int group) {
  std::vector<Value> words;
  if (group == 1) {
    for (const Value offset : offsets) words.push_back(random_word(seed, offset));
    return words;
  }
  Builder& b = *seed.builder;
  Value stray = b.zero(offsets[0].type());  // has bits set if some group does not count up so
  for (size_t i = 0; i < offsets.size(); ++i) {
    const auto place = static_cast<int>(i % group);
    stray =
        stray | (place == 0 ? offsets[i] & (group - 1) : offsets[i] ^ (offsets[i - place] + place));
  }
  words.assign(offsets.size(), b.integer(0));
  b.branch(
      b.op(ir::opcode("seldom"), {convert(stray, DType::I1)}), {&words},
      [&] {
        for (size_t first = 0; first < offsets.size(); first += group)
          std::ranges::copy(words_of_any_group(seed, offsets.subspan(first, group)), &words[first]);
      },
      [&] {
        for (size_t first = 0; first < offsets.size(); first += group) {
          const PhiloxBlock block = random_block(seed, offsets[first]);
          for (int i = 0; i < group; ++i)
            words[first + i] =
                group == 4 ? block[i]
                           : select(bit_is_clear(offsets[first], 2), block[i], block[2 + i]);
        }
      });
  return words;
}

}  // namespace rocke::tile
