#include "ir/verifier.h"

#include <algorithm>
#include <span>

#include "ir/typing.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::ir {
namespace {

using Types = std::vector<Type>;

class Verifier {
 public:
  Verifier(const KernelDef& kernel, const Target* target)
      : kernel_(kernel), target_(target), states_(kernel.types.size(), State::Undefined) {}

  void run() {
    try {
      check_header();
      if (target_) check_limits(*target_);
      check_region(kernel_.body, 0);
    } catch (const TypeError& error) {
      fail<TypeError>("{}: {}", where(), error.what());
    } catch (const ValueError& error) {
      fail("{}: {}", where(), error.what());
    }
  }

 private:
  enum class State : uint8_t { Undefined, Visible, Ended };

  std::string where() const {
    const std::string kernel = "kernel " + in_quotes(kernel_.name);
    if (location_.line == 0) return kernel;
    return format("{}:{}: {}", kernel_.files[location_.file], location_.line, kernel);
  }

  void check_header() const {
    const auto in_range = [](std::string_view what, int64_t value, int64_t low, int64_t high) {
      if (value < low || value > high)
        fail("{} is {}, but must be from {} to {}.", what, value, low, high);
    };
    in_range("the name's length", std::ssize(kernel_.name), 1, kMaxNameBytes);
    in_range("the number of parameters", std::ssize(kernel_.body.arguments), 0, kMaxParameters);
    in_range("the block size", kernel_.block_size, 0, kMaxBlockSize);
    in_range("the cluster size", kernel_.cluster_size, 1, 8);
    in_range("the number of waves on a SIMD", kernel_.min_waves, 0, 8);
    in_range("the LDS size", kernel_.lds_bytes, 0, INT32_MAX);
    if (kernel_.parameter_names.size() != kernel_.body.arguments.size())
      fail("every parameter needs a name.");
    const Types parameters = types_of(kernel_.body.arguments);
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Type type = parameters[i];
      const bool number = type.is_data() && type.count == 1 && type.element != DType::I1;
      const bool map = type.space == Space::TensorMap && (!target_ || target_->has(Feature::Tma));
      if (!number && !map && type.space != Space::Global)
        fail<TypeError>(
            "parameter {} is {}. A parameter is a number, a global pointer or, on a "
            "target with TMA, a tensor map.",
            in_quotes(kernel_.parameter_names[i]), to_string(type));
    }
  }

  void check_limits(const Target& target) const {
    if (!kernel_.arch.empty() && kernel_.arch != target.name)
      fail("it was built for {}, and cannot be compiled for {}. Build it with arch=\"{}\".",
           in_quotes(kernel_.arch), target.name, target.name);
    if (kernel_.lds_bytes > target.lds_bytes)
      fail("it needs {} bytes of LDS; {} has {}.", kernel_.lds_bytes, target.name,
           target.lds_bytes);
    if (kernel_.cluster_size > 1 && !target.has(Feature::Clusters))
      fail("{} has no clusters of workgroups.", target.name);
  }

  Types types_of(std::span<const ValueId> values) const {
    Types types;
    for (const ValueId value : values) {
      if (value >= kernel_.types.size()) fail("%{} is not a value of this kernel.", value);
      types.push_back(kernel_.types[value]);
    }
    return types;
  }

  static void expect(std::string_view what, const Types& given, const Types& wanted) {
    const auto show = [](const Types& types) { return join(types, ", ", to_string); };
    if (given != wanted)
      fail<TypeError>("{}: got ({}), need ({}).", what, show(given), show(wanted));
  }

  void define(const std::vector<ValueId>& values) {
    for (const ValueId value : values) {
      if (value >= states_.size() || states_[value] != State::Undefined)
        fail("%{} is defined twice, or has no type.", value);
      states_[value] = State::Visible;
    }
  }

  void check_region(const Region& region, int depth) {
    if (depth > kMaxNesting) fail("control flow is nested more than {} deep.", kMaxNesting);
    define(region.arguments);
    for (const Op& op : region.ops) {
      if (op.location.line != 0 && op.location.file >= kernel_.files.size())
        fail("an op names a source file that the kernel does not list.");
      location_ = op.location;
      if (op.code == Opcode::Yield && (depth == 0 || &op != &region.ops.back()))
        fail("yield must be the last op of a loop or branch.");
      check_op(op, depth);
    }
    for (const ValueId value : region.arguments) states_[value] = State::Ended;
    for (const Op& op : region.ops)
      for (const ValueId value : op.results) states_[value] = State::Ended;
  }

  void check_op(const Op& op, int depth) {
    const OpInfo& row = info(op.code);
    for (const ValueId value : op.operands)
      if (value >= states_.size() || states_[value] != State::Visible)
        fail("{} uses %{} before its definition or outside its region.", row.name, value);
    const bool two = op.code == Opcode::If || op.code == Opcode::While;
    if (op.regions.size() != (two ? 2U : op.code == Opcode::For ? 1U : 0U))
      fail("{} cannot have {} regions.", row.name, op.regions.size());
    for (const Region& region : op.regions) check_region(region, depth + 1);
    location_ = op.location;
    if (op.array != kNoArray) check_array(op);
    define(op.results);
    if (is_control_flow(op.code)) {
      check_control_flow(op);
      return;
    }
    const Typing typing = type_op(kernel_, op);
    if (target_ && !row.structural) select_lowering(row, typing.bindings, *target_);
    if (op.code == Opcode::LdsAddress && op.attributes[0] >= kernel_.lds_bytes)
      fail("LDS address {} is past the kernel's {} bytes.", op.attributes[0], kernel_.lds_bytes);
  }

  void check_array(const Op& op) const {
    const auto in_lds = [&](ValueId value) { return kernel_.types[value].space == Space::Lds; };
    if (is_control_flow(op.code) || info(op.code).effect < Effect::Read ||
        std::ranges::none_of(op.operands, in_lds))
      fail("{} does not access LDS, so it cannot be in an array.", info(op.code).name);
    const LdsArray& array = kernel_.arrays.at(op.array);
    if (int64_t{array.start} + array.bytes > kernel_.lds_bytes)
      fail("an array of {} bytes at LDS address {} is past the kernel's {} bytes.", array.bytes,
           array.start, kernel_.lds_bytes);
  }

  void check_body(std::string_view what, const Region& region, const Types& arguments,
                  const Types& yields) const {
    expect(format("the arguments of {}", what), types_of(region.arguments), arguments);
    if (region.ops.empty() || region.ops.back().code != Opcode::Yield)
      fail("{} does not end with a yield.", what);
    expect(format("what {} yields", what), types_of(region.ops.back().operands), yields);
  }

  void check_control_flow(const Op& op) const {
    if (!op.attributes.empty()) fail("{} has no attributes.", info(op.code).name);
    const Types operands = types_of(op.operands);
    const Types results = types_of(op.results);
    for (const Type type : results)
      if (type.space == Space::TensorMap) fail<TypeError>("a tensor map cannot be yielded.");
    const auto results_after = [&](Types first) {
      first.insert(first.end(), results.begin(), results.end());
      return first;
    };
    if (op.code == Opcode::Yield) {
      expect("the results of yield", results, {});
    } else if (op.code == Opcode::If) {
      expect("the condition of if", operands, {DType::I1});
      for (const Region& region : op.regions) check_body("a branch", region, {}, results);
    } else if (op.code == Opcode::While) {
      expect("the operands of while", operands, results);
      check_body("a loop's condition", op.regions[0], results, {DType::I1});
      check_body("a loop", op.regions[1], results, results);
    } else {
      const Type index = !operands.empty() && operands[0] == DType::I64 ? DType::I64 : DType::I32;
      expect("the operands of for", operands, results_after({index, index, index}));
      check_body("a loop", op.regions[0], results_after({index}), results);
    }
  }

  const KernelDef& kernel_;
  const Target* target_;
  std::vector<State> states_;
  Location location_;
};

}  // namespace

void verify(const KernelDef& kernel) { Verifier(kernel, nullptr).run(); }

void verify(const KernelDef& kernel, const Target& target) { Verifier(kernel, &target).run(); }

}  // namespace rocke::ir
