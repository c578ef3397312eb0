// Turns a block mask into lists, so that a sweep takes only the steps that it has a use for. One
// wave takes a job, and each lane one of the steps that the job would have without the mask:
//
//   lane          0     1     2     3
//   its blocks  | 1 1 | 0 0 | 1 0 | 0 0 |   ->   [2, step 0, step 2 | kPartlyHidden]
#include "kernels/attention/backward_job.h"
#include "support/error.h"

namespace rocke::attention {

using namespace tile;

ir::KernelDef build_step_lists(const Spec& spec, const Target& target) {
  const bool keys = spec.has(Role::KeyLists);
  const Sweep sweep{keys ? Side::Keys : Side::Queries, {true, false}};
  check_spec(spec, target, {Role::Q, Role::Blocks, sweep.list()});
  if (spec.has(Role::StartsQ) || spec.config.pack || spec.config.persistent)
    fail("a block mask needs a dense batch, pack=no and persistent=no.");
  Builder b("attention_step_lists", &target);
  b.definition().block_size = target.wave_size;
  const Arguments a(b, spec);
  const Team team(b, target.wave_size);
  const Value zero = b.integer(0), one = b.integer(1), lane = team.thread();
  Spec unlisted = spec;
  unlisted.tensors[Role::Blocks] = {};

  for_each_own_job(a, spec, sweep, {}, [&](const Job& job) {
    const BackwardJob work(team, unlisted, a, sweep, job);
    const auto write = [&](Value index, Value value) {
      a[sweep.list()].store({job.sequence.batch, keys ? job.kv_head : job.head, job.tile, index},
                            value);
    };
    // The blocks that tokens [first, end) of a side touch.
    const auto blocks = [&](bool of_keys, Value first, Value end) {
      const auto block = [&](Value token) {
        return of_keys ? a.block_columns.quotient(job.sequence.keys.uncut(token))
                       : a.block_rows.quotient(token);
      };
      return std::array{block(first), select(first < end, block(max(end, 1) - 1) + 1, 0)};
    };
    const std::array own =
        blocks(keys, job.first_row, min(job.first_row + spec.config.tile[0], job.rows));
    const auto population = [&](Value bits) {
      return convert(b.op(Opcode::Popcount, {bits}), DType::I32);
    };
    Value count = zero;
    b.loop(zero, work.steps, b.integer(target.wave_size), {&count}, [&](Value first) {
      const Value step = first + lane;
      const Passing at = work.at(min(step, work.steps - 1));
      const Value end = min(at.position + spec.config.tile[1], work.end);
      const std::array other = blocks(!keys, at.position, select(step < work.steps, end, 0));
      const std::array rows = keys ? other : own, columns = keys ? own : other;
      Value shown = zero, hidden = zero;
      b.loop(rows[0], rows[1], one, {&shown, &hidden}, [&](Value row) {
        b.loop(columns[0], columns[1], one, {&shown, &hidden}, [&](Value column) {
          const Value seen = a.load(Role::Blocks, {job.sequence.index, at.head, row, column});
          shown = select(seen, 1, shown);
          hidden = select(seen, hidden, kPartlyHidden);
        });
      });
      const Value votes = b.op(Opcode::Ballot, {shown > 0});
      const Value before =
          population(votes & ((b.integer(1, DType::I64) << convert(lane, DType::I64)) - 1));
      b.when(shown > 0, [&] { write(count + before + 1, step | hidden); });
      count = count + population(votes);
    });
    b.when(equal(lane, 0), [&] {
      write(zero, count);
      b.when(equal(count, 0), [&] { write(one, zero); });
    });
  });
  return std::move(b).finish();
}

}  // namespace rocke::attention
