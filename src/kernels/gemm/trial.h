// One configuration on one problem: whether it can run it, and the work that it makes of it.
#pragma once

#include "kernels/gemm/candidates.h"

namespace rocke {

GemmKind kind_of(const GemmProblem& problem, DType compute, const Target& target);

// What TMA reaches with `fill` workgroups for each compute unit.
double share_of_memory_rate(double fill);

// And the part of that if it reads the groups' weights from memory 128 bytes of a row at a time.
inline constexpr double kShallowStepRate = 0.93;

// A problem as the main loop meets it, after the swap and the copies that a choice asks for.
struct PreparedGemm {
  PreparedGemm(const GemmProblem& given, const GemmChoice& choice, const Target& target);

  GemmProblem problem;
  GemmKind kind;
  GemmForm form;
  std::vector<Work> copies;
  bool copies_prepacked = false;
  double bytes = 0;  // of a and c
  bool c_fits_tma = false;
};

class GemmTrial {
 public:
  GemmTrial(const PreparedGemm& prepared, const GemmRow& row, const Machine& machine)
      : on_(prepared), row_(row), config_(row.config), machine_(machine) {}

  // Why it cannot run the problem, or nothing.
  std::string_view obstacle(const GemmChoice& choice) const;
  // Replaces `all` with that of each launch.
  void find_work(const GemmChoice& choice, std::vector<Work>& all) const;

 private:
  struct Load {
    double whole_tiles, rows, columns, bytes;  // rows and columns: those of a tile that exist
  };

  bool by_tma() const { return config_.pipeline.engine == tile::CopyEngine::Tma; }
  double row_bytes(int side) const;
  double count_staged_bytes() const;
  double scale_bytes(int side, double rows) const;
  std::string_view obstacle_to_tma(int columns) const;
  std::string_view obstacle_to_tight() const;
  Load load_of(const WorkSplit& split) const;
  double efficiency() const;
  double step_bytes(int side, double rows, bool one_round) const;
  double store_cost() const;
  void add_epilogue(Work& work, double rounds) const;
  double idle_bytes(const Work& work) const;
  double workgroups_in_registers() const;

  const PreparedGemm& on_;
  const GemmRow& row_;
  const GemmConfig& config_;
  const Machine& machine_;
  const double staged_bytes_ = count_staged_bytes();
};

}  // namespace rocke
