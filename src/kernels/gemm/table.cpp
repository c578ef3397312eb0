#include "kernels/gemm/candidates.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/memo.h"
#include "kernels/gemm/formats.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

class Table {
 public:
  Table(const GemmKind& kind, const Target& target) : kind_(kind), target_(target) {
    if (kind.compute == DType::F32 && !target.has(Feature::Mfma))
      plain_floats();
    else if (target.has(Feature::Mfma))
      mfma_rows();
    else if (target.has(Feature::Wmma))
      wmma_rows();
    else if (target.has(Feature::Wgmma))
      wgmma_rows();
  }

  std::vector<GemmRow> rows;

 private:
  // The deepest atom of this size that no scale changes within.
  std::array<int, 3> atom(int m, int n) const {
    int k = 0;
    for (const Atom* each : atoms_of(target_))
      if (each->input == kind_.compute && each->m == m && each->n == n &&
          kind_.grain % each->k == 0)
        k = std::max(k, each->k);
    return {m, n, k};
  }

  // A tile is `row_bytes` deep, so each type moves the same bytes in a step. The rest is common_'s,
  // unless the caller changes it.
  GemmConfig& add(double efficiency, int m, int n, int row_bytes, std::array<int, 2> waves,
                  bool tight = false) {
    const int size = kind_.micro && kind_.operand_bits == 4 ? 4 : 8 * bytes(kind_.compute);
    GemmConfig config = common_;
    config.tile = {m, n, row_bytes * 8 / size};
    config.waves = waves;
    config.order = {.band = 8, .dies = target_.dies};
    return rows.emplace_back(GemmRow{config, efficiency, tight || fitting_, converting_, fitting_})
        .config;
  }

  bool needs_conversion() const { return kind_.operand_bits > 0 && !kind_.micro; }

  // Each wave widens its own columns of b, and so has all the rows.
  void amd_folding() {
    const GemmConfig usual = common_;
    common_.fold = true;
    common_.min_waves = 2;
    const auto folding = [&](int m, int n, int k, int stages) {
      common_.pipeline.stages = stages;
      add(0.9, m, n, 2 * k, {1, n == 256 && m > 16 ? 8 : 4}, m > 32);
    };
    if (target_.has(Feature::DirectToLds16)) {
      for (const int m : {128, 96, 64, 48, 32}) folding(m, 256, 128, 2);
      for (const int m : {32, 16}) folding(m, 128, 1024 / kind_.b_bits, 2);
      for (const int n : {256, 128}) folding(16, n, 1024 / kind_.b_bits, 1);
    } else {
      const int k = target_.has(Feature::Wave64) ? 128 : 64;
      if (k == 128) folding(128, 256, k, 1);
      for (const int m : {k == 128 ? 64 : 48, 32, 16})
        folding(m, 128, k, kind_.b_bits == 4 ? 2 : 1);
    }
    common_ = usual;
  }

  // Conversion costs the same for any number of rows, so these are for few.
  void amd_converting() {
    if (!needs_conversion()) return;
    converting_ = true;
    if (kind_.folds) return amd_folding();
    // A gate needs this width. Scaled sums of 64 rows do not fit beside operands in two lanes each.
    const bool crowded = kind_.promotes && target_.has(Feature::WmmaRepeated);
    add(0.27, crowded ? 32 : 64, 128, 128, {1, 4});
    add(0.25, 64, 64, 256, {1, 4});
    add(0.14, 32, 64, 256, {1, 4});
    add(0.08, 16, 64, kind_.operand_bits == 4 ? 512 : 256, {1, 4});
  }

  void mfma_rows() {
    const bool direct = target_.has(Feature::DirectToLds16);
    const CopyEngine engine = direct ? CopyEngine::Direct : CopyEngine::Registers;
    common_ = {.atom = atom(16, 16),
               .pipeline = {Schedule::PingPong, engine, direct ? 2 : 1},
               .store = StorePath::Direct};
    add(0.95, 256, 256, 128, {2, 4}, true);
    // At 4096x4096 there is one of these for each of 304 compute units.
    if (!direct && is_half(kind_.compute)) add(0.93, 256, 224, 128, {4, 2}, true);
    add(0.80, 256, 128, 128, {4, 2}, true);
    common_.pipeline = {.engine = engine};
    common_.min_waves = 2;
    add(direct ? 0.65 : 0.70, 128, 128, direct ? 128 : 64, {2, 2});
    add(0.52, 64, 128, 128, {2, 2});
    add(0.38, 64, 64, 128, {2, 2});
    add(0.30, 32, 128, 128, {1, 4});
    add(0.24, 32, 64, 256, {2, 2});
    add(0.18, 16, 128, 128, {1, 4});
    add(0.16, 16, 64, 256, {1, 4});
    common_.min_waves = 0;
    amd_converting();

    start_fitting();
    for (const int m : {96, 128, 160, 192, 224, 256})
      for (const int n : {128, 160, 192, 224, 256}) fitted_ping_pong(m, n, engine);
    for (const int m : {16, 32, 48, 64, 80, 96, 128, 160, 192, 256})
      for (const int n : {16, 32, 48, 64, 96, 128, 192, 256}) fitted_lockstep(m, n, engine);
    if (kind_.b_bits > 0 && direct) brief_tiles();
    // Beside an a of 8 bits, the usual depth is half a line of b.
    if (kind_.b_bits != 4 || !kind_.micro || kind_.operand_bits == 4) return;
    common_.pipeline = {Schedule::PingPong, engine, 2};
    common_.min_waves = 0;
    for (const int m : {64, 96, 128})
      add(0.95 * std::pow(m / 256.0, 0.15), m, 256, 256, grid_for(m / 2, 256, 8).value());
  }

  // An expert's tile has few steps, so filling a pipeline would take much of its time. With one
  // stage many workgroups fit, and some load while others start or end. A step reads whole lines,
  // since L2 would not keep the other halves for so many.
  void brief_tiles() {
    const int size = kind_.micro && kind_.operand_bits == 4 ? 4 : bits(kind_.compute);
    const int line = 128 * size / std::min(kind_.b_bits, size);
    common_.pipeline = {.engine = CopyEngine::Direct, .stages = 1};
    common_.min_waves = 2;
    for (const int m : {16, 32, 48, 64})
      for (const int n : {128, 256})
        for (const int row_bytes : {128, 256}) {
          const double per_wave = m * n / 1024.0;
          if (row_bytes == line || (row_bytes > line && m * n == 16 * 128))
            add(0.7 * per_wave / (per_wave + 2), m, n, row_bytes, {1, 4});
        }
  }

  void start_fitting() {
    fitting_ = true;
    converting_ = false;
  }

  // The grid of these many waves over a tile that reads the least from LDS, if any divides it.
  static std::optional<std::array<int, 2>> grid_for(int m, int n, int waves) {
    std::optional<std::array<int, 2>> best;
    for (int down = 1; down <= waves; down *= 2) {
      const int across = waves / down;
      if (m % (16 * down) != 0 || n % (16 * across) != 0) continue;
      if (!best || m / down + n / across < m / (*best)[0] + n / (*best)[1]) best = {down, across};
    }
    return best;
  }

  void fitted_ping_pong(int m, int n, CopyEngine engine) {
    const auto waves = grid_for(m / 2, n, 8);
    // Scaled sums have no registers to spare for the tiles on their way to LDS.
    const bool crowded = kind_.promotes && engine == CopyEngine::Registers && m * n > 256 * 192;
    if (!waves || m * n < 128 * 192 || crowded || has(m, n, Schedule::PingPong)) return;
    common_.pipeline = {Schedule::PingPong, engine, engine == CopyEngine::Direct ? 2 : 1};
    common_.min_waves = 0;
    add(0.95 * std::pow(m * n / 65536.0, 0.15), m, n, 128, *waves);
  }

  bool has(int m, int n, Schedule schedule) const {
    return std::ranges::any_of(rows, [&](const GemmRow& row) {
      const GemmConfig& config = row.config;
      return config.tile[0] == m && config.tile[1] == n && config.pipeline.schedule == schedule;
    });
  }

  // Such a tile waits for memory, and a compute unit can have 32 KiB on its way. So it has stages
  // for that much beside the one that it reads, and steps of about half of that.
  void fitted_lockstep(int m, int n, CopyEngine engine) {
    constexpr int kInFlight = 32 << 10;
    const bool direct = engine == CopyEngine::Direct;
    const int atoms = m * n / 256;
    int count = atoms >= 24 && target_.has(Feature::Wave64) ? 8 : 4;
    while (count > 1 && !grid_for(m, n, count)) count /= 2;
    if (atoms > (count < 8 ? count * count * 3 : direct ? 160 : 128)) return;
    // Waves that each have their own rows of b take them straight to registers, unless the
    // atom needs every row in two lanes.
    const bool straight =
        !direct && !target_.has(Feature::WmmaRepeated) && m <= 64 && n % (16 * count) == 0;
    const int row_bytes = m + n <= (direct ? 160 : 96) ? 256 : 128;
    const int step = (m + n) * row_bytes;
    const int stages =
        direct ? std::min(2 + ceil_div(count == 8 ? kInFlight : kInFlight * 3 / 4, step), 5)
        : step >= kInFlight / 2 ? 3
                                : 4;
    if (!direct && step * (stages - 1) > 96 * 256 * count) return;  // in registers
    common_.pipeline = {
        .engine = engine, .stages = stages, .alternate = direct && count >= 4 && atoms >= 16};
    common_.min_waves = 2;
    const std::array waves = straight ? std::array{1, count} : grid_for(m, n, count).value();
    const double per_wave = 1.0 * atoms / count;
    add(0.8 * std::min(count, 4) / 4 * per_wave / (per_wave + 2), m, n, row_bytes, waves)
        .b_in_registers = straight;
  }

  void wmma_rows() {
    common_ = {.atom = atom(16, 16)};
    if (!target_.has(Feature::WmmaRepeated)) common_.store = StorePath::Direct;
    add(0.80, 128, 128, 64, {2, 2}, true);
    add(0.65, 64, 128, 64, {2, 2}, true);
    add(0.50, 64, 64, 64, {2, 2});
    add(0.36, 32, 64, 128, {2, 2});
    add(0.28, 16, 128, 128, {1, 4});
    add(0.24, 16, 64, 256, {1, 4});
    amd_converting();

    start_fitting();
    for (const int m : {16, 32})
      for (const int n : {32, 64}) fitted_lockstep(m, n, CopyEngine::Registers);
  }

  void plain_floats() {
    common_ = {.atom = {4, 8, 1}};
    add(0.80, 128, 128, 64, {4, 2}, true);
    add(0.60, 64, 64, 64, {2, 2});
    add(0.25, 16, 64, 128, {1, 4});
  }

  // As many stages as fit beside the whole result, which then leaves while the next tile starts. If
  // that is fewer than `fewest`, the result goes through two buffers instead, as narrow as need be.
  void wgmma(int m, int n, int cluster = 1, int row_bytes = 128, int fewest = 4) {
    const int groups = m == 192 ? 3 : std::min(m / 64, 2);
    const int leaving = kind_.promotes ? 64 * groups : m;  // rows at a time
    const int scales = kind_.promotes ? (m + n > 256 ? 2048 : 1024) * row_bytes / 128 : 0;
    const auto stages = [&](int leaving_bytes) {
      return (target_.lds_bytes - 1040 - leaving * leaving_bytes) / ((m + n) * row_bytes + scales);
    };
    // Each instruction reads its operands from LDS again, and one group leaves gaps between them.
    const double efficiency = (groups > 1 ? 1.03 : 0.9) * n / (n + 22.0) * (fewest < 4 ? 0.98 : 1) *
                              (kind_.promotes ? 0.96 : 1);
    if (fewest < 4 && stages(2 * n) != fewest) return;
    GemmConfig& config = add(efficiency, m, n, row_bytes, {groups, 1});
    config.atom = atom(64, n);
    config.pipeline.stages = std::min(std::max(stages(2 * n), std::min(stages(64), fewest)), 16);
    config.pipeline.cluster = cluster;
    config.store = StorePath::Tma;
    // The tiles that run at once are then about a square, which takes the least from memory.
    const double band = std::sqrt(1.0 * target_.compute_units * n / m) / cluster;
    config.order.band = band > 11 ? 16 : 8;
  }

  // Each of two teams has a whole tile in its registers. The result leaves during the other's
  // products, so one narrow buffer for each wave is enough.
  void two_teams(int m, int n) {
    const int stages = (target_.lds_bytes - 1040 - (16 << 10)) / ((m + n) * 128);
    GemmConfig& config = add(n / (n + 11.0) * (m > 64 ? 1 : 0.96), m, n, 128, {1, 1});
    config.atom = atom(64, n);
    config.pipeline.stages = std::min(stages, 8);
    config.store = StorePath::Tma;
    config.teams = 2;
    config.order.band = std::sqrt(1.0 * target_.compute_units * n / m) > 11 ? 16 : 8;
  }

  // For few rows. TMA is slow to fill wgmma's 64 with zeros, and memory is fastest with about
  // 128 KiB in flight to each compute unit. Bands would only delay the first copy by a division.
  void skinny(double efficiency, int m, int n) {
    const int row_bytes = n > 32 ? 256 : 512;
    const int columns = m == 8 || n > 32 ? 16 : 8;  // of a wave
    GemmConfig& config = add(efficiency, m, n, row_bytes, {1, n == 128 ? 4 : n / columns});
    if (m > 8) config.atom = atom(16, 8);
    config.pipeline.stages = std::max((144 << 10) / ((m + n) * row_bytes), 4);
    config.order.band = 1;
  }

  // A narrow b is the instruction's operand of 16 rows, whose registers are not read in order.
  void mma_converting() {
    converting_ = true;
    const auto converting = [&](double efficiency, int m, int n, int waves) {
      add(efficiency, m, n, kind_.operand_bits == 4 ? 512 : 256, {1, waves});
    };
    converting(0.47, 64, 128, 8);
    converting(0.35, 32, 128, 4);
    converting(0.34, 32, 112, 7);
    for (const auto& [m, efficiency] : {std::pair(16, 0.24), {8, 0.14}}) {
      converting(efficiency, m, 128, 4);
      converting(efficiency * 0.97, m, 112, 7);
      converting(efficiency * 0.85, m, 64, 4);
    }
  }

  void fitted_wgmma() {
    start_fitting();
    for (const int m : {64, 128, 192, 256}) {
      // The sums, and a product beside them if that is scaled, must fit in registers.
      const int widest = m == 256   ? (kind_.promotes ? 128 : 168)
                         : m == 192 ? (kind_.promotes ? 112 : 192)
                                    : (kind_.promotes ? 192 : 256);
      for (int n = m > 128 ? 32 : 8; n <= widest;
           n += n < 32 || kind_.compute != DType::I8 ? 8 : 16) {
        if (!has(m, n, Schedule::Specialized)) wgmma(m, n, 1, m + n <= 160 ? 256 : 128);
        if (m < 128 || m * n < 128 * 160) continue;
        wgmma(m, n, 1, 128, 3);
        if (n % 16 != 0) continue;  // each of a cluster copies half of b, eight rows at a time
        for (const int fewest : {3, 4}) wgmma(m, n, 2, 128, fewest);
      }
    }
    if (is_half(kind_.compute) && !kind_.promotes) {
      for (int n = 96; n <= 192; n += 16) two_teams(128, n);
      for (const int n : {128, 192, 256}) two_teams(64, n);
      for (const int n : {96, 128}) two_teams(192, n);
    }
    for (const auto& [m, efficiency] : {std::pair(32, 0.3), {16, 0.2}, {8, 0.12}})
      for (const int n : {96, 80, 48, 16})
        if (m > 8 || is_half(kind_.compute)) skinny(efficiency, m, n);
    // A wave needs the columns of an atom in each half.
    for (const int n : {96, 64}) {
      if (!kind_.gated_groups || !is_half(kind_.compute)) break;
      skinny(0.12, 8, n);
      rows.back().config.waves[1] = n / 32;
    }
  }

  void wgmma_rows() {
    const GemmConfig specialized{.atom = {8, 16, 16},
                                 .pipeline = {Schedule::Specialized, CopyEngine::Tma, 4},
                                 .store = StorePath::Direct,
                                 .persistent = true};
    common_ = specialized;
    if (kind_.promotes)  // a product needs registers beside the sums
      wgmma(256, 128);
    else
      wgmma(128, 256);
    for (const int n : {192, 128, 64}) wgmma(128, n);
    if (!kind_.promotes) wgmma(128, 128, 2);
    if (!kind_.promotes) wgmma(64, 256);
    for (const int n : {192, 128}) wgmma(64, n);
    for (const int n : {64, 32}) wgmma(64, n, 1, 256);
    for (const auto& [m, efficiency] : {std::pair(32, 0.3), {16, 0.2}, {8, 0.12}})
      for (const int n : {128, 112, 64, 32})
        if (m > 8 || is_half(kind_.compute)) skinny(efficiency, m, n);

    common_ = {.atom = atom(16, 8)};
    add(0.35, 128, 128, 64, {2, 2}, true);
    add(0.20, 64, 64, 64, {2, 2});
    common_.pipeline = {.engine = CopyEngine::Async, .stages = 4};
    add(0.40, 128, 128, 64, {2, 2}, true);
    add(0.25, 64, 64, 64, {2, 2}, true);
    common_ = specialized;
    if (needs_conversion()) mma_converting();
    fitted_wgmma();
  }

  const GemmKind& kind_;
  const Target& target_;
  GemmConfig common_;
  bool converting_ = false, fitting_ = false;
};

}  // namespace

std::shared_ptr<const std::vector<GemmRow>> gemm_rows(const GemmKind& kind, const Target& target) {
  static Memo<std::vector<GemmRow>, GemmKind> tables;
  return tables.get(kind, target, [&] { return Table(kind, target).rows; });
}

}  // namespace rocke
