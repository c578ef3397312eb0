// Turns a block mask into lists, so that the forward kernel visits only tiles that it has a use
// for. One wave takes a tile of queries of one head, and each lane a tile of keys within the band:
//
//   lane          0     1     2     3
//   its blocks  | 1 1 | 0 0 | 1 0 | 0 0 |   ->   [2, key 0, key 2 width | kPartlyHidden]
//
// A lane reads every block that its tile touches. A ballot then gives each tile that shows anything
// its place in the list, and the count is written last.
#include "kernels/attention/families.h"
#include "kernels/attention/masks.h"
#include "support/error.h"

namespace rocke::attention {

using namespace tile;

ir::KernelDef build_lists(const Spec& spec, const Target& target) {
  check_spec(spec, target, {Role::Blocks, Role::Lists});
  if (spec.has(Role::StartsQ) || spec.config.pack)
    fail("a block mask needs a dense batch and pack=no.");
  Builder b("attention_lists", &target);
  b.definition().block_size = target.wave_size;
  const Arguments a(b, spec);
  const int height = spec.config.tile[0];
  const int width = spec.config.tile[1];
  const Value zero = b.integer(0);
  const Value one = b.integer(1);
  const Value lane = b.op(Opcode::ThreadIdX);

  for_each_job(a, spec.config, Side::Queries, 1, {}, [&](const Job& job) {
    const Band band(a, job.sequence, Side::Queries);
    const Value last_row = min(job.first_row + height, job.rows) - 1;
    const Value end = band.end(last_row);
    const auto write = [&](Value index, Value value) {
      a[Role::Lists].store({job.sequence.batch, job.head, job.tile, index}, value);
    };
    const auto column_of = [&](Value key) {
      return a.block_columns.quotient(job.sequence.keys.uncut(key));
    };
    Value count = zero;
    // Each lane looks at one tile.
    b.loop(band.first(job.first_row) / width * width, end,
           b.integer(int64_t{width} * target.wave_size), {&count}, [&](Value first) {
             const Value key = first + lane * width;
             const Value columns = select(key < end, column_of(min(key + width, end) - 1) + 1, 0);
             Value shown = zero;
             Value hidden = zero;
             b.loop(a.block_rows.quotient(job.first_row), a.block_rows.quotient(last_row) + 1, one,
                    {&shown, &hidden}, [&](Value row) {
                      b.loop(column_of(key), columns, one, {&shown, &hidden}, [&](Value column) {
                        const Value seen =
                            a.load(Role::Blocks, {job.sequence.index, job.head, row, column});
                        shown = select(seen, 1, shown);
                        hidden = select(seen, hidden, kPartlyHidden);
                      });
                    });
             const Value votes = b.op(Opcode::Ballot, {shown > 0});
             const auto population = [&](Value bits) {
               return convert(b.op(Opcode::Popcount, {bits}), DType::I32);
             };
             const Value before =
                 population(votes & ((b.integer(1, DType::I64) << convert(lane, DType::I64)) - 1));
             b.when(shown > 0, [&] { write(count + before + 1, key | hidden); });
             count = count + population(votes);
           });
    b.when(equal(lane, 0), [&] { write(zero, count); });
  });
  return std::move(b).finish();
}

}  // namespace rocke::attention
