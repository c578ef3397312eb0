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

// A slot that is not seen may hold any scale, and gets zero.
void TokenScales::fetch(Value step, int ahead) {
  for (const size_t side : {0, 1}) {
    const TensorView& scales = work_.a[kTokenScales.at(side)];
    for (int column = 0; scales && column < scores_.shape()[1];
         column += team_.target().wave_size) {
      const RowRange rows = work_.keys(kTokenScales.at(side), step + ahead);
      const Value key = rows.first + team_.builder().op(Opcode::LaneId) + column;
      const Found found = look_up(work_.a, work_.job.sequence, rows, key);
      coming_.at(side).push_back(read_if(found.inside, ir::advance(scales.base, found.offset)));
    }
  }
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
