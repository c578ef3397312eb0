// The builder under rocke.core.ir. Values cross as their numbers, and types as their text.
#include "ir/builder.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "ir/arithmetic.h"
#include "ir/math.h"
#include "ir/narrow.h"
#include "python/bindings.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::python {
namespace {

using namespace nb::literals;
using ir::Builder;
using ir::Value;
using ir::ValueId;
using Ids = std::vector<ValueId>;

constexpr std::string_view kOpTable =
#include "ops.inc"
    ;

ir::Type type_named(std::string_view text) {
  if (const auto type = ir::find_type(text)) return *type;
  fail<TypeError>("{} is not a type.", in_quotes(text));
}

Value value_of(Builder& b, ValueId id) {
  ensure(id < b.definition().types.size(), "a value belongs to its builder");
  return {&b, id};
}

std::vector<Value> values_of(Builder& b, const Ids& ids) {
  std::vector<Value> values;
  for (const ValueId id : ids) values.push_back(value_of(b, id));
  return values;
}

Ids ids_of(const std::vector<Value>& values) {
  Ids ids;
  for (const Value value : values) ids.push_back(value.id);
  return ids;
}

std::optional<ValueId> write_op(Builder& b, std::string_view name, const Ids& operands,
                                std::vector<int64_t> attributes,
                                std::optional<std::string_view> type) {
  const Value result = b.op(ir::opcode(name), values_of(b, operands), std::move(attributes),
                            type ? std::optional(type_named(*type)) : std::nullopt);
  return result ? std::optional(result.id) : std::nullopt;
}

ValueId write_function(Builder& b, std::string_view name, ValueId x) {
  static const std::map<std::string_view, Value (*)(Value)> functions = {
      {"exp", ir::exp},     {"exp2", ir::exp2},      {"log", ir::log}, {"log2", ir::log2},
      {"rsqrt", ir::rsqrt}, {"sin", ir::sin},        {"cos", ir::cos}, {"tanh", ir::tanh},
      {"erf", ir::erf},     {"sigmoid", ir::sigmoid}};
  const auto found = functions.find(name);
  if (found == functions.end()) fail("there is no function {}.", in_quotes(name));
  return found->second(value_of(b, x)).id;
}

void bind_builder_part(nb::module_& m) {
  m.def("op_table_text", [] { return kOpTable; });
  nb::class_<Builder>(m, "Builder")
      .def("__init__",
           [](Builder* self, std::string name, std::string_view arch) {
             new (self) Builder(std::move(name), arch.empty() ? nullptr : &target(arch));
           })
      .def("snapshot", &Builder::snapshot)
      .def("configure",
           [](Builder& b, int block_size, int min_waves, int cluster_size) {
             b.definition().block_size = block_size;
             b.definition().min_waves = min_waves;
             b.definition().cluster_size = cluster_size;
           })
      .def("locate", &Builder::set_location)
      .def("type_of", [](Builder& b, ValueId id) { return ir::to_string(value_of(b, id).type()); })
      .def("parameter",
           [](Builder& b, std::string name, std::string_view type) {
             return b.parameter(std::move(name), type_named(type)).id;
           })
      .def("op", write_op, "name"_a, "operands"_a, "attributes"_a, "type"_a.none())
      .def("integer", [](Builder& b, int64_t value,
                         std::string_view type) { return b.integer(value, type_named(type)).id; })
      .def("real", [](Builder& b, double value,
                      std::string_view type) { return b.real(value, type_named(type)).id; })
      .def("function", write_function)
      .def("convert",
           [](Builder& b, ValueId x, std::string_view to, bool saturate) {
             return (saturate ? ir::saturate : ir::convert)(value_of(b, x), type_named(to).element)
                 .id;
           })
      .def("allocate_array",
           [](Builder& b, int64_t bytes, std::string_view element, std::string_view name) {
             return b.allocate_array(bytes, type_named(element).element, name).id;
           })
      .def("begin", [](Builder& b, std::string_view name,
                       const Ids& operands) { b.begin(ir::opcode(name), values_of(b, operands)); })
      .def("open_region", [](Builder& b) { return ids_of(b.open_region()); })
      .def("close_region",
           [](Builder& b, const Ids& yields) { b.close_region(values_of(b, yields)); })
      .def("end", [](Builder& b) { return ids_of(b.end()); });
}

const Part kBuilderPart(1, bind_builder_part);

}  // namespace
}  // namespace rocke::python
