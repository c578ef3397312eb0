// Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (2011).
//
// A seed has one stream of 32-bit words. The word at `offset` is word offset % 4 of the block whose
// counter is offset // 4. That number is the low two words of the counter, and the seed is the key,
// each as a signed 64-bit integer with its low word first.
#pragma once

#include <array>

#include "tile/team.h"

namespace rocke::tile {

using PhiloxBlock = std::array<Value, 4>;

// All are i32.
PhiloxBlock philox(PhiloxBlock counter, std::array<Value, 2> key);
// The block after each round, of which that is the last.
inline constexpr int kPhiloxRounds = 10;
std::array<PhiloxBlock, kPhiloxRounds> philox_rounds(PhiloxBlock counter, std::array<Value, 2> key);

// The seed and the offsets below are scalars, of i32 or i64.
//
// The block that holds the word at `offset`.
PhiloxBlock random_block(Value seed, Value offset);
Value random_word(Value seed, Value offset);
// The words at `offsets`, which come in groups of 1, 2 or 4. They may be any, but it is quickest
// where each group counts up by one from a multiple of its size: one block then serves a group.
std::vector<Value> random_words(Value seed, std::span<const Value> offsets, int group);

}  // namespace rocke::tile
