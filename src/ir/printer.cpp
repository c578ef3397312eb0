#include "ir/text.h"
#include "support/format.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke::ir {
namespace {

class Printer {
 public:
  explicit Printer(const KernelDef& kernel) : kernel_(kernel), numbers_(kernel.types.size()) {}

  std::string run() {
    text_ = "kernel " + escaped(kernel_.name);
    if (!kernel_.arch.empty()) text_ += " arch=" + kernel_.arch;
    const auto setting = [&](std::string_view key, int value, int usual) {
      if (value != usual) text_ += format(" {}={}", key, value);
    };
    setting("block", kernel_.block_size, 0);
    setting("cluster", kernel_.cluster_size, 1);
    setting("waves", kernel_.min_waves, 0);
    setting("lds", kernel_.lds_bytes, 0);
    size_t index = 0;
    text_ += format(" ({}) ", join(kernel_.body.arguments, ", ", [&](ValueId value) {
                      return format("{} {}: {}", define(value),
                                    escaped(kernel_.parameter_names[index++]), type_of(value));
                    }));
    print_ops(kernel_.body, 0);
    return text_ + '\n';
  }

 private:
  // Values are numbered in the order printed, so the text does not depend on a kernel's history.
  std::string define(ValueId value) {
    numbers_[value] = next_++;
    return name_of(value);
  }
  std::string name_of(ValueId value) const { return format("%{}", numbers_[value]); }
  std::string type_of(ValueId value) const { return to_string(kernel_.types[value]); }

  void print_ops(const Region& region, size_t indent) {
    text_ += "{\n";
    for (const Op& op : region.ops) print_op(op, indent + 2);
    text_.append(indent, ' ') += '}';
  }

  void print_op(const Op& op, size_t indent) {
    text_.append(indent, ' ');
    if (!op.results.empty())
      text_ += join(op.results, " ", [&](ValueId value) { return define(value); }) + " = ";
    text_ += info(op.code).name;
    for (const ValueId operand : op.operands) text_ += ' ' + name_of(operand);
    if (op.code == Opcode::Const && !kernel_.types[op.results[0]].is_integer()) {
      const int width = bits(kernel_.types[op.results[0]].element);
      text_ += format(" [0x{:X}]", low_bits(op.attributes[0], width));
    } else if (!op.attributes.empty()) {
      text_ += format(" [{}]", join(op.attributes));
    }
    if (!op.results.empty())
      text_ += " : " + join(op.results, " ", [&](ValueId value) { return type_of(value); });
    if (op.array != kNoArray) {
      const LdsArray& array = kernel_.arrays[op.array];
      text_ += format(" in {} {} {}", escaped(array.name), array.start, array.bytes);
    }
    if (op.location.line != 0)
      text_ += format(" @{}:{}", escaped(kernel_.files[op.location.file]), op.location.line);
    for (const Region& region : op.regions) {
      text_ += format(" ({}) ", join(region.arguments, ", ", [&](ValueId value) {
                        return format("{}: {}", define(value), type_of(value));
                      }));
      print_ops(region, indent);
    }
    text_ += '\n';
  }

  const KernelDef& kernel_;
  std::vector<uint32_t> numbers_;
  uint32_t next_ = 0;
  std::string text_;
};

}  // namespace

std::string print(const KernelDef& kernel) { return Printer(kernel).run(); }

}  // namespace rocke::ir
