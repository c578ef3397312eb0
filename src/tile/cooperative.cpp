// The schedules in which the team makes its own copies.
#include <algorithm>

#include "support/numbers.h"
#include "tile/schedules.h"

namespace rocke::tile {
namespace {

constexpr int kAllPhases = -1;

class Cooperative : public Pipeline {
 public:
  Cooperative(const Team& team, const PipelinePlan& plan)
      : Pipeline(team, plan), staged_(plan.channels.size()) {}

  void feed(Value steps, std::vector<Loader> loaders,
            const std::function<void()>& consume) override {
    steps_ = steps;
    loaders_ = std::move(loaders);
    for (int phase = 0; phase < plan_.phases; ++phase) fetch(phase, b_.integer(0));
    consume();
  }

  void loop(const Carried& carried, const std::function<void(Value)>& body) override {
    Carried all = carried;
    for (Tile& tile : staged_) all = all + tile.carried();
    before_loop();
    b_.loop(b_.integer(0), steps_, b_.integer(1), all, [&](Value step) {
      step_ = step;
      body(step);
    });
    after_loop();
  }

 protected:
  virtual void before_loop() {}
  virtual void after_loop() {}

  Value base_of(Value step) const { return stage_base(step % plan_.options.stages); }

  // Puts a step's tiles in their buffers, or starts to. Registers then fetch the step after it.
  void fill(int phase, Value step) {
    for (const size_t i : channels_of(phase)) {
      const Channel& channel = plan_.channels[i];
      const SharedTile to{base_of(step), channel.offset, channel.layout};
      if (channel.engine == CopyEngine::Registers)
        store(team_, to, staged_[i]);
      else if (channel.engine == CopyEngine::Direct)
        copy_direct(team_, wave_, channel, loaders_[i](step), to);
      else
        copy_elements(team_, loaders_[i](step), to);
    }
    fetch(phase, step + 1);
  }

  // Loads into LDS that one fill of the phase starts.
  int direct_loads(int phase) const {
    int loads = 0;
    for (const size_t i : channels_of(phase))
      loads += direct_loads_of(team_.target(), plan_.channels[i]);
    return loads;
  }

  // Makes what was filled visible to the team, but for the last `in_flight` loads into LDS. Other
  // loads among those only make this wait for more.
  void publish(int in_flight = 0) {
    if (direct_loads(kAllPhases) > 0) b_.op(Opcode::WaitLoads, {}, {std::min(in_flight, 63)});
    team_.sync();
  }

  Value step_;

 private:
  std::vector<size_t> channels_of(int phase) const {
    std::vector<size_t> indices;
    for (size_t i = 0; i < plan_.channels.size(); ++i)
      if (phase == kAllPhases || plan_.channels[i].stream.phase == phase) indices.push_back(i);
    return indices;
  }

  void fetch(int phase, Value step) {
    for (const size_t i : channels_of(phase))
      if (plan_.channels[i].engine == CopyEngine::Registers)
        staged_[i] = load(team_, loaders_[i](step), plan_.channels[i].copy);
  }

  Value wave_ = team_.wave();
  Value steps_;
  std::vector<Loader> loaders_;
  std::vector<Tile> staged_;  // by channel: the next tile, on its way through registers
};

// One or two buffers, with all waves in step.
class Lockstep : public Cooperative {
 public:
  using Cooperative::Cooperative;

  std::vector<Operand> acquire(int phase) override {
    if (phase == 0) {
      fill(kAllPhases, step_ + (plan_.options.stages - 1));
      // Left alone, the scheduler saves registers by delaying the loads to the end of the step.
      team_.fence_schedule();
      if (plan_.options.stages == 1) publish();
    }
    return tiles_of(phase, base_of(step_));
  }

  void release(int phase) override {
    if (phase + 1 < plan_.phases) return;
    plan_.options.stages == 1 ? team_.sync() : publish();
  }

 private:
  void before_loop() override {
    if (plan_.options.stages == 1) return;
    fill(kAllPhases, b_.integer(0));
    publish();
  }
};

// Each phase is a memory part and a compute part, with a barrier after each. Half the waves take
// one more barrier before the loop, so on each SIMD one wave computes while the other moves data.
//
// Number the phases through all steps. The memory part of n reads n, and refills the buffers of
// n - 1, which both halves have read by then. It ends once n + 1 is in place, since the other half
// may read that next.
class PingPong : public Cooperative {
 public:
  using Cooperative::Cooperative;

  std::vector<Operand> acquire(int phase) override {
    std::vector<Operand> operands;
    for (const Channel& channel : plan_.channels)
      if (channel.stream.phase == phase)
        operands.emplace_back(load(team_,
                                   SharedTile{base_of(step_), channel.offset, channel.layout},
                                   channel.stream.reader.value_or(Layout())));
    team_.fence_schedule();
    fill_and_publish(step_, phase + lead(), phase + lead());
    team_.fence_schedule();
    b_.op(Opcode::SetPriority, {}, {1});
    return operands;
  }

  void release(int) override {
    team_.fence_schedule();
    b_.op(Opcode::SetPriority, {}, {0});
    team_.sync();
    team_.fence_schedule();
  }

 private:
  int lead() const { return 2 * plan_.options.stages - 1; }

  // Fills phases first..last, counted from `step`. All but the newest lead() - 1 are then in place.
  void fill_and_publish(Value step, int first, int last) {
    for (int n = first; n <= last; ++n) fill(n % 2, step + n / 2);
    team_.fence_schedule();
    publish((plan_.options.stages - 1) * direct_loads(kAllPhases));
  }

  Value is_late() const { return team_.group(team_.threads() / 2) > 0; }

  void before_loop() override {
    fill_and_publish(b_.integer(0), 0, lead() - 1);
    b_.when(is_late(), [&] { team_.sync(); });
  }

  void after_loop() override {
    b_.branch(is_late(), {}, {}, [&] { team_.sync(); });
    publish();
  }
};

}  // namespace

// The hardware writes lanes side by side, so the swizzle goes on the address that each reads.
void copy_direct(const Team& team, Value wave, const Channel& channel, const Window& from,
                 const SharedTile& to) {
  const Target& target = team.target();
  const int inner = channel.layout.inner;
  const int size = bytes(channel.layout.dtype);
  const int lane_bytes = direct_bytes(target, channel.stream);
  const Point own = team.origin(channel.copy);
  // Waves that a small tile has no use for repeat the others' loads, so that all count alike.
  const int waves = channel.layout.size_bytes() / (target.wave_size * lane_bytes);
  if (waves * target.wave_size < team.threads()) wave = wave % waves;
  const Value start = ir::advance(to.base, wave * (target.wave_size * lane_bytes));
  const Value column = own[inner] ^ swizzle(channel.layout, own[1 - inner]) / size;
  for (int slot = 0; slot < channel.copy.slot_count(); slot += lane_bytes / size) {
    const Coord at = place(channel.copy.slots(), slot);
    const int row = at[1 - inner];
    Point thread = own;
    thread[inner] = is_power_of_two(team.threads() * lane_bytes / channel.layout.row_bytes)
                        ? column ^ channel.layout.swizzle(row) / size
                        : own[inner] ^ swizzle(channel.layout, own[1 - inner] + row) / size;
    const Place source = from.locate(thread, at);
    team.builder().op(lane_bytes == 16 ? Opcode::BufferToLds16 : Opcode::BufferToLds4,
                      {source.memory, source.offset,
                       ir::advance(start, to.offset + row * channel.layout.pitch())});
  }
}

std::unique_ptr<Pipeline> make_cooperative(const Team& team, const PipelinePlan& plan) {
  if (plan.options.schedule == Schedule::PingPong) return std::make_unique<PingPong>(team, plan);
  return std::make_unique<Lockstep>(team, plan);
}

}  // namespace rocke::tile
