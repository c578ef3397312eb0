#include "tile/widen.h"

namespace rocke::tile {

Value floats_in(Value words, DType dtype) {
  const int count = words.type().count * 4 / bytes(dtype);
  if (dtype != DType::BF16)
    return convert(bitcast(words, ir::Type::vector(dtype, count)), DType::F32);
  // One instruction for each, where LLVM and ptxas would first take the word apart.
  std::vector<Value> each;
  for (int i = 0; i < count / 2; ++i)
    for (const Value high : {slice(words, i) << 16, slice(words, i) & -65536})
      each.push_back(bitcast(high, DType::F32));
  return ir::pack(each);
}

Tile widened_bytes(const Tile& narrow, const Layout& layout, DType to) {
  const Target& target = *narrow.chunks()[0].builder->target();
  // Whole words, or LLVM would take the bytes apart and join them again.
  const Tile whole = map(narrow, [&](Value x) {
    return target.has(Feature::Ptx) && x.type().count % 4 == 0 ? pinned(x) : x;
  });
  return map(convert(whole, DType::F32).rearranged(layout, 2), [&](Value pair) {
    if (to != DType::BF16 || target.has(Feature::PackedConversions)) return convert(pair, to);
    // Nothing is rounded, so these are the upper halves.
    const Value halves = bitcast(pair, ir::Type::vector(DType::I16, 4));
    return bitcast(ir::pack(std::array{slice(halves, 1), slice(halves, 3)}),
                   ir::Type::vector(to, 2));
  });
}

}  // namespace rocke::tile
