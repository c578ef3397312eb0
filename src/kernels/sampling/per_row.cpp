#include "kernels/sampling/per_row.h"

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "support/error.h"

namespace rocke {
namespace {

void check_entries(const PerRowArgument& argument, DType type) {
  using enum DType;
  require_type(argument.name, type,
               argument.integer ? std::vector{I32, I64, U32, U64}
                                : std::vector{F16, BF16, F32, F64, I32, I64});
}

}  // namespace

void PerRowArguments::describe(Operation& op) const {
  for (const PerRowArgument& each : all_) {
    op.ports.insert(op.ports.end() - 1, {each.port, Port::Role::Input, true});
    op.options.push_back({each.name, each.integer ? OptionKind::Integer : OptionKind::Real});
  }
}

void PerRowArguments::check(const Call& call, int64_t rows) const {
  for (const PerRowArgument& each : all_) {
    const TensorArg* array = call.find(each.port);
    if (!array) continue;
    if (call.has(each.name)) fail<TypeError>("give {} or {}, not both.", each.name, each.port);
    check_entries(each, array->dtype);
    if (array->rank() > 1 || (array->elements() != 1 && array->elements() != rows))
      fail("{} has shape {}, but must have one entry, or one for each of the {} rows.", each.name,
           shape_text(array->shape), rows);
  }
}

void PerRowArguments::take(const Call& call, int64_t rows, NamedArguments& arguments) {
  for (size_t i = 0; i < all_.size(); ++i) {
    const PerRowArgument& each = all_[i];
    if (const TensorArg* array = call.find(each.port)) {
      forms_[i] = name(array->dtype);
      arguments.set(each.name, stretched(*array, {rows}));
    } else if (call.has(each.name) || each.usual) {
      forms_[i] = "number";
      if (each.integer)
        arguments.set(each.name, call.get<int64_t>(each.name, each.usual.value_or(0)));
      else
        arguments.set(each.name, call.get<double>(each.name, each.usual.value_or(0)));
    }
  }
}

PerRowArguments PerRowArguments::only(std::string_view name) const {
  PerRowArguments one(all_);
  for (size_t i = 0; i < all_.size(); ++i)
    if (all_[i].name == name) one.forms_[i] = forms_[i];
  return one;
}

void PerRowArguments::add_to(std::vector<Setting>& settings) {
  for (size_t i = 0; i < all_.size(); ++i)
    settings.emplace_back(
        all_[i].name, [this, i] { return forms_[i]; },
        [this, i](std::string_view text) {
          if (text != "none" && text != "number") check_entries(all_[i], parse_dtype(text));
          forms_[i] = text;
        });
}

void PerRowArguments::add_to(Signature& signature) const {
  for (size_t i = 0; i < all_.size(); ++i) {
    if (forms_[i] == "number")
      signature.real(all_[i].name, all_[i].integer ? DType::I64 : DType::F32);
    else if (forms_[i] != "none")
      signature.tensor(all_[i].name, parse_dtype(forms_[i]), 1);
  }
}

ir::Value PerRowArguments::read(const Parameters& p, std::string_view name, ir::Value row) const {
  size_t i = 0;
  while (all_[i].name != name) ++i;
  if (forms_[i] == "none" && all_[i].usual)
    return all_[i].integer ? row.builder->integer(*all_[i].usual, DType::I64)
                           : row.builder->real(*all_[i].usual);
  if (forms_[i] == "none" || forms_[i] == "number") return p[name];
  ir::Value entry = p.tensor(name).load({row});
  if (parse_dtype(forms_[i]) == DType::U32) entry = unpacked(entry, DType::U32);
  return convert(entry, all_[i].integer ? DType::I64 : DType::F32);
}

}  // namespace rocke
