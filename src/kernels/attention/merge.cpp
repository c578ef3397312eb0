// Split-KV's reduction: the splits' outputs, each weighted by its share of the softmax's sum.
//
//             dim, over the threads
//   split 0   | part |  * exp(lse 0 - largest)
//   split 1   | part |  * exp(lse 1 - largest)   ->   their sum / the weights' sum   ->   out
//   ...
//
// A workgroup takes one token of one head, and every thread reads every lse. It goes through the
// splits eight at a time as an online softmax does: load, raise the largest lse, rescale, add.
#include <cfloat>

#include "ir/math.h"
#include "kernels/attention/arguments.h"
#include "kernels/attention/families.h"
#include "support/numbers.h"
#include "tile/tile_order.h"

namespace rocke::attention {

using namespace tile;

ir::KernelDef build_merge(const Spec& spec, const Target& target) {
  constexpr int kAtOnce = 8;  // splits whose loads are in flight together
  // The weights sum to at most 1, so parts at the top of the range do not overflow.
  constexpr double kShare = 1.0 / kMaxSplits;
  check_spec(spec, target, {Role::Q, Role::Out, Role::Parts, Role::PartLse});
  Builder b("attention_merge", &target);
  b.definition().block_size = kMergeThreads;
  const Arguments a(b, spec);
  const int dim = spec.dims[1];
  const Value thread = b.op(Opcode::ThreadIdX);
  const auto [row, head] = divide(b.op(Opcode::BlockIdX), a.heads);
  const auto [batch, token] = divide(row, a.length_q);
  const auto at = [line = std::array{batch, head, token}](Value last) {
    return Index{line[0], line[1], line[2], last};
  };

  // Beside a large logit, the logarithm of a sum would be rounded away. So an lse stays two terms,
  // and two are compared term by term.
  struct Lse {
    Value top, rest;
  };
  const auto gap = [](const Lse& x, const Lse& y) { return (x.top - y.top) + (x.rest - y.rest); };
  Lse most{b.real(-FLT_MAX), b.real(0)};
  Value total = b.real(0);
  std::vector<Value> sums(ceil_div(dim, kMergeThreads), total);
  const Carried carried = {&most.top, &most.rest, &total, &sums};
  b.loop(b.integer(0), a.splits, b.integer(kAtOnce), carried, [&](Value first) {
    std::vector<Lse> lses;
    std::vector<Value> parts;
    const Lse before = most;
    for (int i = 0; i < kAtOnce; ++i) {
      const Value split = min(first + i, a.splits - 1);
      const Lse& own = lses.emplace_back(
          Lse{a[Role::PartLse].load(at(split)), a[Role::PartLse].load(at(a.splits + split))});
      const Value higher = gap(own, most) > 0.0;
      most = {select(higher, own.top, most.top), select(higher, own.rest, most.rest)};
      for (int column = 0; column < dim; column += kMergeThreads)
        parts.push_back(a[Role::Parts].load(at(split * dim + min(thread + column, dim - 1))));
    }
    const Value correction = ir::exp_ftz(gap(before, most));
    total = total * correction;
    for (Value& sum : sums) sum = sum * correction;
    auto part = parts.begin();
    for (int i = 0; i < kAtOnce; ++i) {
      const Value weight =
          select(first + i < a.splits, ir::exp_ftz(gap(lses[i], most)) * kShare, 0.0);
      total = total + weight;
      for (Value& sum : sums) sum = fma(*part++, weight, sum);
    }
  });

  for (size_t i = 0; i < sums.size(); ++i) {
    const Value column = thread + static_cast<int>(i) * kMergeThreads;
    b.when(column < dim, [&] {
      a[Role::Out].store(at(column), select(equal(total, 0.0), 0.0, sums[i] / total));
    });
  }
  if (a[Role::Lse])
    b.when(equal(thread, 0), [&] {
      a[Role::Lse].store(at({}), most.top + (most.rest + ir::log(total * kMaxSplits)));
    });
  return std::move(b).finish();
}

}  // namespace rocke::attention
