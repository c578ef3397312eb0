// The warp-specialised schedule: one thread starts TMA copies into a ring of stages, and the team
// only multiplies. Each stage has a barrier that says it is full and one that says it is empty.
// The ring runs on from one feed to the next, so the next tile loads during this one's epilogue.
#include <algorithm>
#include <numeric>

#include "support/error.h"
#include "tile/schedules.h"

namespace rocke::tile {
namespace {

class Specialized : public Pipeline {
 public:
  Specialized(const Team& team, const PipelinePlan& plan) : Pipeline(team, plan) {
    const int readers = team.threads() / (atom_reads() ? team.target().wave_size : 1) * cluster();
    b_.definition().cluster_size = cluster();
    b_.when(team.thread() < plan.options.stages, [&] {
      b_.op(Opcode::MbarrierInit, {full(team.thread())}, {1});
      b_.op(Opcode::MbarrierInit, {empty(team.thread())}, {readers});
      b_.op(Opcode::FenceAsync);
    });
    b_.op(cluster() > 1 ? Opcode::SyncCluster : Opcode::Sync);
  }

  void run(const std::function<void()>& work, const std::function<void()>& finish) override {
    // Every thread starts with the same share of the registers. With two groups in the team that
    // is 168, too few for large accumulators, so the producers hand theirs over.
    const bool rebalance = team_.threads() == 2 * kProducerThreads;
    const int unit = std::gcd(team_.threads(), kProducerThreads);
    const auto as = [&](bool producer) {
      producing_ = producer;
      stage_ = parity_ = b_.integer(0);
      work();
    };
    b_.branch(
        team_.group(unit) < team_.threads() / unit, {},
        [&] {
          if (rebalance) b_.op(Opcode::RegistersAcquire, {}, {232});
          as(false);
          finish();
        },
        [&] {
          if (rebalance) b_.op(Opcode::RegistersRelease, {}, {40});
          b_.when(equal(team_.thread(), team_.threads()), [&] { as(true); });
        });
    // The other workgroup may still signal this one's barriers.
    if (cluster() > 1) b_.op(Opcode::SyncCluster);
  }

  Carried carried() override { return {&stage_, &parity_}; }

  void feed(Value steps, std::vector<Loader> loaders,
            const std::function<void()>& consume) override {
    steps_ = steps;
    if (!producing_) return consume();
    b_.loop(b_.integer(0), steps, b_.integer(1), carried(), [&](Value step) {
      // A new barrier counts as past the phase before its first, so the first round does not wait.
      b_.op(Opcode::MbarrierWait, {empty(stage_), parity_ ^ 1});
      b_.op(Opcode::MbarrierExpect, {full(stage_), b_.integer(plan_.stage_bytes)});
      for (size_t i = 0; i < loaders.size(); ++i) start_copies(plan_.channels[i], loaders[i](step));
      next_stage();
    });
  }

  void loop(const Carried& variables, const std::function<void(Value)>& body) override {
    b_.loop(b_.integer(0), steps_, b_.integer(1), variables + carried(), [&](Value step) {
      step_ = step;
      body(step);
    });
    if (!reads_asynchronously()) return;
    b_.op(Opcode::WgmmaWait, {}, {0});
    free_previous(steps_ > 0);
  }

  std::vector<Operand> acquire(int phase) override {
    b_.op(Opcode::MbarrierWait, {full(stage_), parity_});
    return tiles_of(phase, stage_base(stage_));
  }

  // This step's products have only started. Those of the step before are waited for instead, which
  // keeps the matrix unit busy.
  void release(int) override {
    if (reads_asynchronously()) {
      b_.op(Opcode::WgmmaWait, {}, {1});
      free_previous(step_ > 0);
      next_stage();
    } else {
      next_stage();
      free_previous(b_.integer(1, DType::I1));
    }
  }

 private:
  int cluster() const { return plan_.options.cluster; }

  bool atom_reads() const {
    return std::ranges::any_of(plan_.channels, [](const Channel& c) { return !c.stream.reader; });
  }
  bool reads_asynchronously() const { return atom_reads() && !plan_.steps_finish; }

  Value full(Value stage) const {
    return ir::advance(lds_, stage * kMbarrierBytes + plan_.options.stages * plan_.stage_bytes);
  }
  Value empty(Value stage) const { return full(stage + plan_.options.stages); }

  void next_stage() {
    const Value wraps = equal(stage_, plan_.options.stages - 1);
    stage_ = select(wraps, 0, stage_ + 1);
    parity_ = select(wraps, parity_ ^ 1, parity_);
  }

  // Each wave tells each workgroup of the cluster, since all of them write this one's buffers.
  // Lanes that read for themselves each do, so that no wave waits for another.
  void free_previous(Value exists) {
    const Value lane = team_.thread() % team_.target().wave_size;
    const Value barrier = empty(select(equal(stage_, 0), plan_.options.stages, stage_) - 1);
    const auto tell = [&](Value rank) {
      if (cluster() > 1)
        b_.op(Opcode::MbarrierArriveAt, {barrier, rank});
      else
        b_.op(Opcode::MbarrierArrive, {barrier});
    };
    if (atom_reads()) return b_.when(exists & (lane < cluster()), [&] { tell(lane); });
    for (int rank = 0; rank < cluster(); ++rank) tell(b_.integer(rank));
  }

  // Of a common stream, each workgroup copies its share of the rows to all.
  void start_copies(const Channel& channel, const Window& from) {
    const bool common = channel.stream.common && cluster() > 1;
    const auto [columns, rows] = tma_box(channel, cluster());
    const Value row = common ? b_.op(Opcode::BlockIdX) % cluster() * rows : b_.integer(0);
    const Value start = ir::advance(stage_base(stage_), row * channel.layout.pitch());
    for (int panel = 0; panel < channel.layout.panels(); ++panel) {
      std::array<Value, 4> at = from.map_origin;
      at[0] = at[0] + panel * columns;
      at[1] = at[1] + row;
      std::vector<Value> operands = {
          from.map, ir::pack(at),
          ir::advance(start, channel.offset + panel * channel.layout.panel_bytes()), full(stage_)};
      if (from.map_tap) {
        ensure(!common, "the patches of a convolution are not shared by a cluster");
        operands.push_back(convert(slice(from.map_tap, 0), DType::I16));
        operands.push_back(convert(slice(from.map_tap, 1), DType::I16));
        b_.op(ir::opcode("tma_load_patches"), operands);
        continue;
      }
      if (common) operands.push_back(b_.integer((1 << cluster()) - 1, DType::I16));
      b_.op(common ? Opcode::TmaMulticast : Opcode::TmaLoad, operands);
    }
  }

  bool producing_ = false;
  Value stage_, parity_;
  Value steps_, step_;
};

}  // namespace

std::unique_ptr<Pipeline> make_specialized(const Team& team, const PipelinePlan& plan) {
  return std::make_unique<Specialized>(team, plan);
}

}  // namespace rocke::tile
