#include "kernels/gemm/candidates.h"

#include <algorithm>

#include "kernels/common/memo.h"
#include "kernels/gemm/formats.h"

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
    return rows.emplace_back(GemmRow{config, efficiency, tight, converting_}).config;
  }

  bool needs_conversion() const { return kind_.operand_bits > 0 && !kind_.micro; }

  // Conversion costs the same for any number of rows, so these are for few.
  void amd_converting() {
    if (!needs_conversion()) return;
    converting_ = true;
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
  }

  void plain_floats() {
    common_ = {.atom = {4, 8, 1}};
    add(0.80, 128, 128, 64, {4, 2}, true);
    add(0.60, 64, 64, 64, {2, 2});
    add(0.25, 16, 64, 128, {1, 4});
  }

  // As many stages as fit beside the two buffers that the result leaves through.
  void wgmma(double efficiency, int m, int n, int cluster = 1, int row_bytes = 128) {
    const bool by_tma = n % 64 == 0;
    const int groups = m == 192 ? 3 : std::min(m / 64, 2);
    const int leaving = kind_.promotes ? std::min(m, 128) : m;  // rows at a time
    const int spare = target_.lds_bytes - 1024 - (by_tma ? 2 * leaving * 128 : 0);
    GemmConfig& config = add(efficiency, m, n, row_bytes, {groups, 1});
    config.atom = atom(64, n);
    config.pipeline.stages = std::min(spare / ((m + n) * row_bytes), 16);
    config.pipeline.cluster = cluster;
    if (by_tma) config.store = StorePath::Tma;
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

  // Language models' layers come in many sizes, and one of these fills the GPU more evenly.
  void more_widths() {
    for (const int n : {176, 144}) wgmma(0.77 + n / 1450.0, 128, n);
    for (const int n : {224, 192}) wgmma(0.76 + n / 1450.0, 128, n, 2);
    wgmma(0.70, 128, 80);
    wgmma(0.76, 128, 96, 1, 256);
    for (const int n : {192, 128}) wgmma(0.72 + n / 900.0, 192, n);
    for (const int n : {96, 48, 32}) wgmma(0.42 + n / 400.0, 64, n, 1, 256);
    for (const auto& [m, efficiency] : {std::pair(32, 0.3), {16, 0.2}, {8, 0.12}})
      for (const int n : {96, 80, 48}) skinny(efficiency, m, n);
  }

  void wgmma_rows() {
    const GemmConfig specialized{.atom = {8, 16, 16},
                                 .pipeline = {Schedule::Specialized, CopyEngine::Tma, 4},
                                 .store = StorePath::Direct,
                                 .persistent = true};
    common_ = specialized;
    if (kind_.promotes) {  // a product needs registers beside the sums
      wgmma(0.86, 256, 128);
    } else {
      wgmma(0.95, 128, 256);
      wgmma(0.94, 128, 256, 2);
      wgmma(0.92, 128, 224);
    }
    wgmma(0.90, 128, 192);
    wgmma(0.87, 128, 160);
    wgmma(kind_.promotes ? 0.82 : 0.85, 128, 128);
    if (!kind_.promotes) wgmma(0.84, 128, 128, 2);
    for (const int n : {112, 96, 64}) wgmma(0.5 + n / 400.0, 128, n);
    if (!kind_.promotes) wgmma(0.80, 64, 256);
    for (const int n : {192, 128, 112, 96, 64, 48, 32}) wgmma(0.3 + n / 400.0, 64, n);
    if (!kind_.promotes) wgmma(0.60, 64, 64, 1, 256);
    for (const auto& [m, efficiency] : {std::pair(32, 0.3), {16, 0.2}, {8, 0.12}})
      for (const int n : {128, 112, 64, 32})
        if (m > 8 || is_half(kind_.compute)) skinny(efficiency, m, n);
    if (is_half(kind_.compute) && !kind_.promotes) more_widths();

    common_ = {.atom = atom(16, 8)};
    add(0.35, 128, 128, 64, {2, 2}, true);
    add(0.20, 64, 64, 64, {2, 2});
    common_.pipeline = {.engine = CopyEngine::Async, .stages = 4};
    add(0.40, 128, 128, 64, {2, 2}, true);
    add(0.25, 64, 64, 64, {2, 2}, true);
    common_ = specialized;
    if (needs_conversion()) mma_converting();
  }

  const GemmKind& kind_;
  const Target& target_;
  GemmConfig common_;
  bool converting_ = false;
};

}  // namespace

std::shared_ptr<const std::vector<GemmRow>> gemm_rows(const GemmKind& kind, const Target& target) {
  static Memo<std::vector<GemmRow>, GemmKind> tables;
  return tables.get(kind, target, [&] { return Table(kind, target).rows; });
}

}  // namespace rocke
