// The builder under rocke.core.ir. Types cross as their text.
#include "ir/builder.h"

#include <map>

#include "ir/arithmetic.h"
#include "ir/math.h"
#include "ir/narrow.h"
#include "python/bindings.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::python {

inline ir::Type type_named(std::string_view text) {
  if (const auto type = ir::find_type(text)) return *type;
  fail<TypeError>("{} is not a type.", in_quotes(text));
}

}  // namespace rocke::python

template <>
struct nanobind::detail::type_caster<rocke::ir::Type>
    : Converted<std::string_view, rocke::python::type_named> {};

namespace rocke::python {
namespace {

using ir::Builder;
using ir::Value;
using Values = std::vector<Value>;

std::optional<Value> write_op(Builder& b, std::string_view name, const Values& operands,
                              std::vector<int64_t> attributes,
                              std::optional<std::string_view> type) {
  const Value result = b.op(ir::opcode(name), operands, std::move(attributes),
                            type ? std::optional(type_named(*type)) : std::nullopt);
  return result ? std::optional(result) : std::nullopt;
}

Value write_function(std::string_view name, Value x) {
  static const std::map<std::string_view, Value (*)(Value)> functions = {
      {"exp", ir::exp},     {"exp2", ir::exp2},      {"log", ir::log}, {"log2", ir::log2},
      {"rsqrt", ir::rsqrt}, {"sin", ir::sin},        {"cos", ir::cos}, {"tanh", ir::tanh},
      {"erf", ir::erf},     {"sigmoid", ir::sigmoid}};
  const auto found = functions.find(name);
  if (found == functions.end()) fail("there is no function {}.", in_quotes(name));
  return found->second(x);
}

void bind_builder_part(nb::module_& m) {
  nb::class_<Value>(m, "Value", "It does not keep its builder alive.")
      .def_ro("id", &Value::id)
      .def_prop_ro("type", [](Value self) { return ir::to_string(self.type()); });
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
      .def("parameter", &Builder::parameter)
      .def("op", write_op, "name"_a, "operands"_a, "attributes"_a, "type"_a.none())
      .def("integer", &Builder::integer)
      .def("real", &Builder::real)
      .def("zero", &Builder::zero)
      .def_static("function", write_function)
      .def_static("convert",
                  [](Value x, ir::Type to, bool saturate) {
                    return (saturate ? ir::saturate : ir::convert)(x, to.element);
                  })
      .def("allocate_array",
           [](Builder& b, int64_t bytes, ir::Type of, std::string_view name) {
             return b.allocate_array(bytes, of.element, name);
           })
      .def("begin", [](Builder& b, std::string_view name,
                       const Values& operands) { b.begin(ir::opcode(name), operands); })
      .def("open_region", &Builder::open_region)
      .def("close_region", [](Builder& b, const Values& yields) { b.close_region(yields); })
      .def("end", &Builder::end);
}

const Part kBuilderPart(1, bind_builder_part);

}  // namespace
}  // namespace rocke::python
