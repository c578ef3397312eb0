#include <algorithm>
#include <optional>

#include "passes/passes.h"
#include "passes/uniformity.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

using namespace ir;

class WaveOps {
 public:
  WaveOps(KernelDef& kernel, const Target& target)
      : kernel_(kernel), target_(target), quick_(kernel) {}

  void run() {
    visit(kernel_.body);
    for (Op* op : copies_) *op = {Opcode::Or, {op->operands[0], op->operands[0]}, {}, op->results};
  }

 private:
  bool needs_whole_wave(const Op& op) const {
    const std::optional<Feature> on = info(op.code).whole_wave;
    return on && target_.has(*on);
  }

  // Few kernels have such an op where the quick analysis doubts it, so this is made on demand.
  const Uniformity& exact() {
    if (!exact_)
      exact_.emplace(affine_.emplace(
          kernel_, kernel_.block_size > 0 ? kernel_.block_size : kMaxBlockSize, target_.wave_size));
    return *exact_;
  }

  bool parts_a_wave(const Op& control) {
    if (exact().control_of(control) != Varies::ByLane) return false;
    return !kernel_.stored ||
           (control.code == Opcode::If && affine_->of(control.operands[0]).terms.empty());
  }

  void visit(Region& region) {
    for (Op& op : region.ops) {
      if (needs_whole_wave(op)) check(op);
      if (op.regions.empty()) continue;
      const bool doubted = quick_.control_of(op) == Varies::ByLane;
      if (doubted) doubted_.push_back(&op);
      for (Region& inner : op.regions) visit(inner);
      if (doubted) doubted_.pop_back();
    }
  }

  void check(Op& op) {
    if (doubted_.empty()) return;
    const auto is_parted = [&](const Op* control) {
      return exact().control_of(*control) == Varies::ByLane;
    };
    if (std::ranges::none_of(doubted_, is_parted)) return;
    // It changes nothing where the lanes agree, which its author has promised in a stored kernel.
    if (op.code == Opcode::Uniform &&
        (exact().of(op.operands[0]) != Varies::ByLane || kernel_.stored)) {
      copies_.push_back(&op);
      return;
    }
    for (const Op* control : doubted_)
      if (parts_a_wave(*control)) refuse(op, *control);
  }

  [[noreturn]] void refuse(const Op& op, const Op& control) const {
    const Location at = op.location;
    fail(
        "{}kernel {}: on {}, {} needs every lane of its wave, but the {}{} may differ between "
        "lanes. Move the op out of it. If all lanes of a wave do agree, say so with the op "
        "`uniform`.",
        at.line == 0 ? "" : format("{}:{}: ", kernel_.files[at.file], at.line),
        in_quotes(kernel_.name), target_.name, info(op.code).name,
        control.code == Opcode::If ? "condition of the branch" : "length of the loop",
        control.location.line == 0 ? " around it" : format(" on line {}", control.location.line));
  }

  KernelDef& kernel_;
  const Target& target_;
  Uniformity quick_;
  std::optional<AffineAnalysis> affine_;
  std::optional<Uniformity> exact_;
  std::vector<const Op*> doubted_;  // the control flow around the op
  std::vector<Op*> copies_;
};

}  // namespace

void check_wave_ops(KernelDef& kernel, const Target& target) { WaveOps(kernel, target).run(); }

}  // namespace rocke
