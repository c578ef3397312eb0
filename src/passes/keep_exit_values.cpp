#include <utility>

#include "passes/passes.h"
#include "passes/uniformity.h"

namespace rocke {
namespace {

using namespace ir;

class ExitValues {
 public:
  explicit ExitValues(KernelDef& kernel)
      : kernel_(kernel), variation_(find_variation(kernel)), used_(kernel.types.size()) {
    walk(kernel.body, [&](const Op& op) {
      for (const ValueId operand : op.operands) used_[operand] = true;
    });
  }

  void run(Region& region) {
    for (size_t at = 0; at < region.ops.size(); ++at) {
      Op& op = region.ops[at];
      const bool loop = op.code == Opcode::For || op.code == Opcode::While;
      const std::vector<size_t> shared = loop ? shared_results(op) : std::vector<size_t>();
      for (Region& inner : op.regions) run(inner);
      if (shared.empty()) continue;
      const std::vector<Op> before = make_varying(op, shared);
      region.ops.insert(region.ops.begin() + static_cast<ptrdiff_t>(at), before.begin(),
                        before.end());
      at += before.size();
    }
  }

 private:
  // Those of which the lanes still in the loop agree, though they leave it at different times.
  std::vector<size_t> shared_results(const Op& loop) const {
    std::vector<size_t> shared;
    if (loop.results.empty() || control_of(loop, variation_) != Varies::ByLane) return shared;
    const std::vector<ValueId>& yielded = loop.regions.back().ops.back().operands;
    for (size_t i = 0; i < loop.results.size(); ++i)
      if (used_[loop.results[i]] && variation_[yielded[i]] != Varies::ByLane) shared.push_back(i);
    return shared;
  }

  // Each passes through a select whose condition holds in every lane, which no compiler can tell.
  // Gives the ops that make the condition.
  std::vector<Op> make_varying(Op& loop, const std::vector<size_t>& shared) {
    const ValueId zero = kernel_.new_value(DType::I32), hidden = kernel_.new_value(DType::I32);
    const ValueId always = kernel_.new_value(DType::I1);
    Region& body = loop.regions.back();
    for (const size_t i : shared) {
      const ValueId old = body.arguments[body.arguments.size() - loop.results.size() + i];
      const ValueId chosen = kernel_.new_value(kernel_.types[old]);
      const ValueId next = std::exchange(body.ops.back().operands[i], chosen);
      body.ops.insert(body.ops.end() - 1,
                      {Opcode::Select, {always, next, old}, {}, {chosen}, {}, loop.location});
    }
    return {{Opcode::Const, {}, {0}, {zero}, {}, loop.location},
            {Opcode::Opaque, {zero}, {}, {hidden}, {}, loop.location},
            {Opcode::CmpEq, {hidden, zero}, {}, {always}, {}, loop.location}};
  }

  KernelDef& kernel_;
  std::vector<Varies> variation_;
  std::vector<bool> used_;
};

}  // namespace

void keep_exit_values(KernelDef& kernel) { ExitValues(kernel).run(kernel.body); }

}  // namespace rocke
