#include "kernels/gemm/table.h"

#include <algorithm>

#include "kernels/gemm/formats.h"
#include "kernels/memo.h"
#include "support/format.h"

namespace rocke {
namespace {

class Table {
 public:
  Table(const GemmKind& kind, const Target& target) : kind_(kind), target_(target) {
    if (kind.compute == DType::F32 && !target.has(Feature::Cdna))
      plain_floats();
    else if (target.has(Feature::Cdna))
      cdna();
    else if (target.has(Feature::Amdgpu))
      rdna();
    else
      hopper();
  }

  std::vector<GemmRow> rows;

 private:
  // The deepest atom of this size that no scale changes within.
  std::string atom(int m, int n) const {
    int k = 0;
    for (const Atom* each : atoms_of(target_))
      if (each->input == kind_.compute && each->m == m && each->n == n && kind_.grain % each->k == 0) k = std::max(k, each->k);
    return format("atom={}x{}x{}", m, n, k);
  }

  // A tile is `row_bytes` deep, so each type moves the same bytes in a step.
  void add(double efficiency, int m, int n, int row_bytes, std::string_view more, bool tight = false) {
    const int size = kind_.micro && kind_.operand_bits == 4 ? 4 : 8 * bytes(kind_.compute);
    const std::string text = format("band=8 dies={} tile={}x{}x{} {} {}", target_.dies, m, n, row_bytes * 8 / size, common_, more);
    rows.push_back({parse_spec<GemmConfig>(text), efficiency, tight, converting_});
  }

  bool needs_conversion() const { return kind_.operand_bits > 0 && !kind_.micro; }

  // Conversion costs the same for any number of rows, so these are for few.
  void amd_converting() {
    if (!needs_conversion()) return;
    converting_ = true;
    add(0.25, 64, 64, 256, "waves=1x4");
    add(0.14, 32, 64, 256, "waves=1x4");
    add(0.08, 16, 64, kind_.operand_bits == 4 ? 512 : 256, "waves=1x4");
  }

  void cdna() {
    const bool direct = target_.has(Feature::DirectToLds16);
    common_ = atom(16, 16) + (direct ? " store=direct copy=direct" : " store=direct");
    const std::string ping_pong = format("schedule=pingpong stages={}", direct ? 2 : 1);
    add(0.95, 256, 256, 128, "waves=2x4 " + ping_pong, true);
    add(0.80, 256, 128, 128, "waves=4x2 " + ping_pong, true);
    add(direct ? 0.65 : 0.70, 128, 128, direct ? 128 : 64, "waves=2x2 min_waves=2");
    add(0.52, 64, 128, 128, "waves=2x2 min_waves=2");
    add(0.38, 64, 64, 128, "waves=2x2 min_waves=2");
    add(0.30, 32, 128, 128, "waves=1x4 min_waves=2");
    add(0.24, 32, 64, 256, "waves=2x2 min_waves=2");
    add(0.18, 16, 128, 128, "waves=1x4 min_waves=2");
    add(0.16, 16, 64, 256, "waves=1x4 min_waves=2");
    amd_converting();
  }

  void rdna() {
    common_ = atom(16, 16) + (target_.has(Feature::Rdna3) ? "" : " store=direct");
    add(0.80, 128, 128, 64, "waves=2x2", true);
    add(0.65, 64, 128, 64, "waves=2x2", true);
    add(0.50, 64, 64, 64, "waves=2x2");
    add(0.36, 32, 64, 128, "waves=2x2");
    add(0.28, 16, 128, 128, "waves=1x4");
    add(0.24, 16, 64, 256, "waves=1x4");
    amd_converting();
  }

  void plain_floats() {
    common_ = "atom=4x8x1";
    add(0.80, 128, 128, 64, "waves=4x2", true);
    add(0.60, 64, 64, 64, "waves=2x2");
    add(0.25, 16, 64, 128, "waves=1x4");
  }

  // As many stages as fit beside the two buffers that the result leaves through.
  void wgmma(double efficiency, int m, int n, int cluster = 1) {
    constexpr int kRowBytes = 128;
    const bool by_tma = n % 64 == 0;
    const int spare = target_.lds_bytes - 1024 - (by_tma ? 2 * std::min(m, 128) * kRowBytes : 0);
    add(efficiency, m, n, kRowBytes,
        format("waves={}x1 {} stages={} store={} cluster={}", m > 64 ? 2 : 1, atom(64, n),
               std::min(spare / ((m + n) * kRowBytes), 16), by_tma ? "tma" : "direct", cluster));
  }

  void hopper() {
    common_ = "schedule=specialized copy=tma persistent=yes";
    if (kind_.promotes) {  // a product needs registers beside the sums
      wgmma(0.90, 256, 128);
      wgmma(0.89, 256, 128, 2);
    } else {
      wgmma(0.95, 128, 256);
      wgmma(0.94, 128, 256, 2);
      wgmma(0.92, 128, 224);
    }
    wgmma(0.90, 128, 192);
    wgmma(0.87, 128, 160);
    wgmma(0.85, 128, 128);
    wgmma(0.84, 128, 128, 2);
    for (const int n : {112, 96, 64}) wgmma(0.5 + n / 400.0, 128, n);
    if (!kind_.promotes) wgmma(0.80, 64, 256);
    for (const int n : {192, 128, 112, 96, 64, 48, 32}) wgmma(0.3 + n / 400.0, 64, n);

    const std::string small_atom = atom(16, 8);
    common_ = small_atom;
    add(0.35, 128, 128, 64, "waves=2x2", true);
    add(0.20, 64, 64, 64, "waves=2x2");
    if (!needs_conversion()) return;
    converting_ = true;
    common_ = small_atom + " schedule=specialized copy=tma store=direct persistent=yes";
    const int depth = kind_.operand_bits == 4 ? 512 : 256;
    add(0.36, 64, 128, depth, "waves=1x8 stages=4");
    add(0.25, 32, 128, depth, "waves=1x8 stages=6");
    add(0.16, 16, 128, depth, "waves=1x8 stages=8");
    add(0.12, 16, 64, depth, "waves=1x4 stages=6");
  }

  const GemmKind& kind_;
  const Target& target_;
  std::string common_;
  bool converting_ = false;
};

}  // namespace

std::shared_ptr<const std::vector<GemmRow>> gemm_rows(const GemmKind& kind, const Target& target) {
  static Memo<std::vector<GemmRow>> tables;
  const std::string key = format("{} {} {} {} {}", name(kind.compute), kind.grain, kind.operand_bits, kind.micro, kind.promotes);
  return tables.get(key, target, [&] { return Table(kind, target).rows; });
}

}  // namespace rocke
