#include "kernels/attention/token_scales.h"

#include <map>

#include "kernels/common/access.h"
#include "support/numbers.h"

namespace rocke::attention {

using namespace tile;

constexpr std::array kTokenScales = {Role::KTokenScale, Role::VTokenScale};

TokenScales::TokenScales(const Team& team, const Assignment& work, const Layout& scores,
                         const Mma& product)
    : team_(team), work_(work), scores_(scores), product_(product) {
  if (work.a[Role::VTokenScale] && product.atom().input == DType::F16) range_.emplace(team, scores);
}

Carried TokenScales::carried() {
  Carried all = range_ ? range_->carried() : Carried();
  for (std::vector<Value>& scales : coming_) all.emplace_back(&scales);
  return all;
}

// A slot that is not seen may hold any scale, and gets zero. All are looked up before any is read.
void TokenScales::fetch(Value step, int ahead) {
  const Arguments& a = work_.a;
  const int lanes = team_.target().wave_size;
  std::vector<std::pair<size_t, Found>> places;
  for (const size_t side : {0, 1}) {
    for (int column = 0; a[kTokenScales.at(side)] && column < scores_.shape()[1]; column += lanes) {
      const RowRange rows = work_.keys(kTokenScales.at(side), step + ahead);
      const Value key = rows.first + team_.builder().op(Opcode::LaneId) + column;
      places.emplace_back(side, look_up(a, work_.job.sequence, rows, key));
    }
  }
  for (const auto& [side, found] : places)
    coming_.at(side).push_back(
        read_if(found.inside, ir::advance(a[kTokenScales.at(side)].base, found.offset)));
}

void TokenScales::fetch(const Slot& slot) {
  for (const size_t side : {0, 1})
    if (const TensorView& scales = work_.a[kTokenScales.at(side)])
      coming_.at(side).push_back(
          read_if(slot.exists, scales.pointer({slot.page, work_.job.kv_head, slot.row})));
}

// No thread's first column is past 32, nor adds a carry to it.
Tile TokenScales::times(const Tile& tile, const std::vector<Value>& scales) const {
  if (scales.empty()) return tile;
  const int lanes = team_.target().wave_size;
  const Value own = team_.origin(tile.layout())[1];
  std::map<int, Value> by_column;
  return each_element(tile, [&](Value x, Coord at) {
    Value& scale = by_column[at[1]];
    if (!scale) {
      const Value word = bitcast(convert(scales[at[1] / lanes], DType::F32), DType::I32);
      scale = bitcast(team_.builder().op(Opcode::Shuffle, {word, own + at[1] % lanes}), DType::F32);
    }
    return x * scale;
  });
}

Tile TokenScales::of_keys(const Tile& scores) {
  for (const size_t side : {0, 1}) {
    std::vector<Value>& all = coming_.at(side);
    if (all.empty()) continue;
    const auto end = all.begin() + ceil_div(scores_.shape()[1], team_.target().wave_size);
    present_.at(side).assign(all.begin(), end);
    all.erase(all.begin(), end);
  }
  return times(scores, present_[0]);
}

Tile TokenScales::of_values(const Tile& weights, Tile& sums) {
  const Tile scaled = times(weights, present_[1]);
  return range_ ? range_->apply(scaled, product_, sums) : scaled;
}

Tile TokenScales::finish(const Tile& sums) {
  if (!range_) return sums;
  Tile plain = range_->undo(sums);
  range_.emplace(team_, scores_);
  return plain;
}

}  // namespace rocke::attention
