#include "kernels/gemm/early_inputs.h"

#include <algorithm>

#include "support/numbers.h"

namespace rocke {

using namespace tile;

namespace {

constexpr int kDealtColumns = 64;  // two for each lane of a wave

}  // namespace

std::vector<int> stageable_inputs(const GemmForm& form) {
  std::vector<int> indices;
  for (int i = kResidual; i < kInputKinds; ++i)
    if ((form.inputs_like_c >> i & 1) != 0) indices.push_back(i);
  return indices;
}

void EarlyInputs::request(const GemmTile& job, MainLoopJob& work) {
  const std::vector<int> staged = stageable_inputs(form_);
  for (int i = 0; i < plan_.staged_inputs; ++i)
    work.inputs.emplace_back(
        [&job, view = job.of(p_.inputs[staged[i]])](const Point& within, Shape shape) {
          return view.window({job.origin[0] + within[0], job.origin[1] + within[1]}, shape);
        });
  // Scaled sums leave no registers for them.
  if (plan_.mma.atom().asynchronous && plan_.config.waves[1] == 1 && !plan_.promotes &&
      plan_.config.store == StorePath::Tma && !form_.interleaved && !job.blank)
    work.before = [this, &job] { load_vectors(job); };
}

void EarlyInputs::load_vectors(const GemmTile& job) {
  constexpr int kMostRegisters = 12;
  const Team& team = loop_.team();
  const int lanes = team.target().wave_size;
  const Layout dealt(
      {{lanes, 1, 2}, {team.threads() / lanes, 0, 0}},
      {{2, 1, 1},
       {ceil_div(plan_.config.tile[1] / form_.halves(), kDealtColumns), 1, kDealtColumns}});
  vectors_.clear();
  int registers = 0;
  for (int index = 0; index < kInputKinds; ++index) {
    const std::optional<GemmInput>& input = form_.inputs[index];
    if (!input || index == kScaleOut || (input->varies[0] && input->varies[1])) continue;
    const Layout layout = input->varies[1]   ? dealt
                          : input->varies[0] ? plan_.mma.c().collapsed(1)
                                             : plan_.mma.c().collapsed(1).collapsed(0);
    for (int half = 0; half < (index == kBias ? form_.halves() : 1); ++half) {
      registers += layout.slot_count() * (input->varies[1] ? bytes(input->matrix.dtype) : 4) / 4;
      if (registers > kMostRegisters) return;
      Point at = {job.origin[0], job.origin[1] + p_.n * half};
      for (const int axis : {0, 1})
        if (!input->varies[axis]) at[axis] = team.builder().integer(0);
      vectors_[{index, half}] =
          load(team, job.input(p_, index, half).window(at, layout.shape()), layout);
    }
  }
}

// A thread of wgmma has two of every eight columns, and the four lanes of a row have them all.
Tile EarlyInputs::from_lanes(const Tile& held, const Layout& layout, int column) const {
  const Team& team = loop_.team();
  std::vector<Value> pairs;
  for (int slot = 0; slot < layout.slot_count(); slot += 2) {
    const int first = column + place(layout.slots(), slot)[1];
    const Value lane = team.thread() % 4 + first % kDealtColumns / 2;
    const auto traded = [&](Value x) {
      return bitcast(team.builder().op(Opcode::Shuffle, {bitcast(x, DType::I32), lane}), x.type());
    };
    const Value pair = held.slots(first / kDealtColumns * 2, 2);
    pairs.push_back(bytes(held.dtype()) == 2
                        ? traded(pair)
                        : ir::pack(std::array{traded(slice(pair, 0)), traded(slice(pair, 1))}));
  }
  return {layout, std::move(pairs)};
}

GemmTile EarlyInputs::piece_of(GemmTile job, Coord within) const {
  job.fetched = [this, within](int index, int half, const Layout& layout) -> std::optional<Tile> {
    const std::vector<int> staged = stageable_inputs(form_);
    if (const auto i = std::ranges::find(staged, index) - staged.begin(); i < plan_.staged_inputs)
      return loop_.staged_input(static_cast<int>(i), layout, within);
    const auto found = vectors_.find({index, half});
    if (found == vectors_.end()) return std::nullopt;
    const Tile& held = found->second;
    if (held.shape()[1] > 1) return from_lanes(held, layout.collapsed(0), within[1]);
    if (held.shape()[0] == 1) return held;
    return held.slice({within[0], 0}, {layout.shape()[0], 1});
  };
  return job;
}

}  // namespace rocke
