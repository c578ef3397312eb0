// Building IR. ir::Builder trusts its caller with values and with the order of calls, so both are
// checked here.
#include "ir/builder.h"

#include <atomic>

#include "capi/core/handles.h"
#include "ir/typing.h"
#include "support/text.h"

using namespace rocke;
using namespace rocke::capi;

struct rocke_builder {  // NOLINT(readability-identifier-naming)
  // Control flow that has begun and not ended.
  struct Pending {
    ir::Opcode code;
    size_t carried;  // for a branch, known when its first region closes
    int regions_left;
    bool open = false;
  };

  std::vector<ir::Value> values(const rocke_value* first, size_t count) const {
    std::vector<ir::Value> found;
    for (const rocke_value value : items(first, count, "the list of values")) {
      const auto id = static_cast<ir::ValueId>(value);
      if (value >> 32 != serial || id >= builder->definition().types.size())
        fail("entry {} of the list is not a value of this builder.", found.size());
      found.push_back({builder.get(), id});
    }
    return found;
  }
  rocke_value handle(ir::Value value) const { return value ? serial << 32 | value.id : 0; }

  // For writing an op, which goes inside a region.
  ir::Builder& writer() {
    if (!pending.empty() && !pending.back().open)
      fail("an op cannot go between regions. Open one, or end the control flow.");
    return *builder;
  }
  Pending& innermost(bool open, bool complete, std::string_view call) {
    if (pending.empty() || pending.back().open != open ||
        (pending.back().regions_left == 0) != complete)
      fail("{} is out of order. Control flow is begin, open and close for each region, then end.",
           call);
    return pending.back();
  }
  template <class Make>
  void give(rocke_value* to, size_t count, size_t made, const Make& make) const {
    if (count != made) fail("count is {}, but this gives {} values.", count, made);
    const std::span<rocke_value> places = items(to, count, "the place for the values");
    const std::vector<ir::Value> results = make();
    for (size_t i = 0; i < count; ++i) places[i] = handle(results.at(i));
  }

  static inline std::atomic<uint32_t> last_serial;

  std::unique_ptr<ir::Builder> builder;
  uint64_t serial = ++last_serial;
  std::vector<Pending> pending;
};

namespace {

ir::Type type_named(const char* name) {
  if (const std::optional<ir::Type> type = ir::find_type(text(name, "type"))) return *type;
  fail("{} is not a type. Types are like i32, f16x8 and ptr<f32,global>.", in_quotes(name));
}

template <class Make>
rocke_status define(rocke_builder* builder, rocke_value* value, const Make& make) {
  return guarded([&] {
    required(value, "value") = 0;
    const ir::Value made = make(required(builder, "builder").writer());
    *value = builder->handle(made);
  });
}

}  // namespace

rocke_status rocke_builder_create(const char* name, const char* arch, int block_size,
                                  rocke_builder** builder) {
  return create(builder, [&] {
    if (block_size < 0 || block_size > kMaxBlockSize)
      fail("block_size is {}, but must be from 0 to {}.", block_size, kMaxBlockSize);
    auto made = std::make_unique<ir::Builder>(
        &required(name, "name"), text_or_empty(arch).empty() ? nullptr : &target(arch));
    made->definition().block_size = block_size;
    return made;
  });
}

rocke_status rocke_builder_parameter(rocke_builder* builder, const char* name, const char* type,
                                     rocke_value* value) {
  return define(builder, value, [&](ir::Builder& b) {
    return b.parameter(&required(name, "name"), type_named(type));
  });
}

rocke_status rocke_builder_integer(rocke_builder* builder, int64_t number, const char* type,
                                   rocke_value* value) {
  return define(builder, value,
                [&](ir::Builder& b) { return b.integer(number, type_named(type)); });
}

rocke_status rocke_builder_real(rocke_builder* builder, double number, const char* type,
                                rocke_value* value) {
  return define(builder, value, [&](ir::Builder& b) { return b.real(number, type_named(type)); });
}

rocke_status rocke_builder_lds(rocke_builder* builder, const char* element, int64_t count,
                               rocke_value* value) {
  return define(builder, value, [&](ir::Builder& b) {
    const ir::Type type = type_named(element);
    if (type != ir::Type(type.element))
      fail<TypeError>("an element of LDS must be a scalar, not {}.", element);
    if (count < 1 || count > INT32_MAX) fail("cannot allocate {} elements of LDS.", count);
    return b.allocate_array(count * bytes(type.element), type.element);
  });
}

rocke_status rocke_builder_op(rocke_builder* builder, const char* op, const rocke_value* operands,
                              size_t operand_count, const int64_t* attributes,
                              size_t attribute_count, const char* type, rocke_value* result) {
  rocke_value unused = 0;
  // The result may be stored over an operand, so it is written last.
  const rocke_status status = define(builder, &unused, [&](ir::Builder& b) {
    const std::span<const int64_t> numbers = items(attributes, attribute_count, "attributes");
    return b.op(ir::opcode(text(op, "op")), builder->values(operands, operand_count),
                {numbers.begin(), numbers.end()},
                type ? std::optional(type_named(type)) : std::nullopt);
  });
  if (result) *result = unused;
  return status;
}

rocke_status rocke_builder_begin(rocke_builder* builder, const char* op,
                                 const rocke_value* operands, size_t count) {
  return guarded([&] {
    const ir::Opcode code = ir::opcode(text(op, "op"));
    if (!ir::is_control_flow(code) || code == ir::Opcode::Yield)
      fail("{} is not for, while or if.", in_quotes(op));
    const bool counted = code == ir::Opcode::For;
    if (counted && count < 3) fail("for takes a lower bound, an upper bound and a step first.");
    ir::Builder& b = required(builder, "builder").writer();
    b.begin(code, builder->values(operands, count));
    builder->pending.push_back(
        {code, code == ir::Opcode::If ? 0 : count - (counted ? 3 : 0), counted ? 1 : 2});
  });
}

rocke_status rocke_builder_open(rocke_builder* builder, rocke_value* arguments, size_t count) {
  return guarded([&] {
    rocke_builder::Pending& flow = required(builder, "builder").innermost(false, false, "open");
    const size_t made =
        flow.code == ir::Opcode::If ? 0 : flow.carried + (flow.code == ir::Opcode::For);
    builder->give(arguments, count, made, [&] { return builder->builder->open_region(); });
    flow.open = true;
  });
}

rocke_status rocke_builder_close(rocke_builder* builder, const rocke_value* yields, size_t count) {
  return guarded([&] {
    rocke_builder::Pending& flow = required(builder, "builder").innermost(true, false, "close");
    builder->builder->close_region(builder->values(yields, count));
    if (flow.code == ir::Opcode::If) flow.carried = count;
    flow.open = false;
    --flow.regions_left;
  });
}

rocke_status rocke_builder_end(rocke_builder* builder, rocke_value* results, size_t count) {
  return guarded([&] {
    const size_t made = required(builder, "builder").innermost(false, true, "end").carried;
    builder->give(results, count, made, [&] { return builder->builder->end(); });
    builder->pending.pop_back();
  });
}

rocke_status rocke_builder_finish(const rocke_builder* builder, rocke_kernel** kernel) {
  return create(kernel,
                [&] { return recipe::Kernel{required(builder, "builder").builder->snapshot()}; });
}

void rocke_builder_free(rocke_builder* builder) { delete builder; }
