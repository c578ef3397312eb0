#include "lang/verbs.h"

#include <algorithm>

#include "ir/typing.h"
#include "lang/lists.h"
#include "lang/operators.h"
#include "lang/wide.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

std::string_view class_of(const Object& object) {
  if (object.as<Block>()) return "Tile";
  if (object.as<View>()) return "Tensor";
  if (object.as<Buffer>()) return "Shared";
  if (list_state(object)) return "List";
  if (object.as<Layout>()) return "Layout";
  if (object.as<ir::Type>()) return "Type";
  if (object.as<Namespace>()) return "Target";
  return object.as<Dynamic>() || is_number(object) ? "Value" : "";
}

// The first position of a slice with constant bounds, and that at which it stops.
std::pair<int, int> bounds_in(int size, const Slice& slice, int step) {
  const int low = step < 0 ? -1 : 0, high = low + size;
  const auto bound = [&](const Object& given, bool is_high) {
    if (given.is_none()) return is_high ? high : low;
    const int64_t position = to_integer(given, "this slice's bound");
    return static_cast<int>(
        std::clamp<int64_t>(position < 0 ? position + size : position, low, high));
  };
  return {bound(slice.first, step < 0), bound(slice.end, step > 0)};
}

Objects items_in(const Objects& items, const Slice& slice) {
  const int step = slice.step.is_none() ? 1 : to_count(slice.step, "the step", -(1 << 20), 1 << 20);
  if (step == 0) fail("a slice's step cannot be 0.");
  const auto [first, end] = bounds_in(static_cast<int>(items.size()), slice, step);
  Objects taken;
  for (int i = first; step > 0 ? i < end : i > end; i += step) taken.push_back(items[i]);
  return taken;
}

[[noreturn]] void refuse_keyword(std::string_view verb, std::span<const std::string_view> names,
                                 std::string_view keyword) {
  std::vector<std::string_view> known;
  for (const std::string_view name : names)
    if (name != "self") known.push_back(name.substr(0, name.find('?')));
  const bool is_about_edges = verb == "Tensor.load" && (keyword == "mask" || keyword == "other");
  fail<TypeError>("{} has no parameter {}.{}{}", verb, keyword,
                  known.empty() ? "" : format(" It has {}.", join(known)),
                  is_about_edges ? " What is outside the tensor reads as zero, or as `fill`. For "
                                   "another mask, use where()."
                                 : "");
}

// Puts each keyword's value at the place of its name. What is left out is None.
Objects in_order(std::string_view signature, std::span<const std::string_view> names,
                 Objects arguments, const Keywords& keywords) {
  const size_t positional = arguments.size();
  arguments.resize(std::max(positional, names.size()));
  for (const auto& [name, value] : keywords) {
    size_t i = 0;
    while (i < names.size() && names[i] != name && names[i] != name + '?') ++i;
    if (i == names.size()) refuse_keyword(signature.substr(0, signature.find('(')), names, name);
    if (i < positional) fail<TypeError>("{} was given {} twice.", signature, name);
    arguments[i] = value;
  }
  return arguments;
}

Object run_verb(Context& context, const Verb& verb, const Objects& arguments) {
  const Object result = verb.run(context, arguments);
  if (!verb.in_f64) return result;
  return remembering(context, result, arguments,
                     [&context, &verb](const Objects& wide) { return verb.run(context, wide); });
}

// A Python number takes the type that the op's signature or another operand gives it.
Object to_operand(Context& context, const ir::OpInfo& row, const Objects& operands, size_t i) {
  if (is_run_time(operands[i])) return operands[i];
  const ir::TypeExpr& wanted = row.operands[i].type;
  ir::Type type = wanted.form == ir::TypeExpr::Form::Fixed
                      ? wanted.fixed
                      : dtype_of(operands[i], row.operands[i].name);
  for (size_t j = 0; wanted.form == ir::TypeExpr::Form::Variable && j < operands.size(); ++j) {
    const ir::TypeExpr& other = row.operands[j].type;
    if (other.form == wanted.form && other.variable == wanted.variable && is_run_time(operands[j]))
      type = operands[j].as<Block>() ? operands[j].as<Block>()->dtype
                                     : operands[j].as<Dynamic>()->value.type();
  }
  return Dynamic{
      ir::splat(assignable(context, operands[i], type.element).as<Dynamic>()->value, type.count)};
}

Object op_on_tiles(Context& context, Opcode code, const Objects& operands,
                   const std::vector<int64_t>& attributes, std::optional<ir::Type> result) {
  const ir::OpInfo& row = ir::info(code);
  const auto is_pointer = [](const Object& x) {
    return x.as<Dynamic>() && !x.as<Dynamic>()->value.type().is_data();
  };
  const auto refuse = [&name = row.name] {
    fail<TypeError>("{} is no function of single numbers, so it takes no tile. Pass .registers().",
                    name);
  };
  if (row.effect >= ir::Effect::Lanes || std::ranges::any_of(operands, is_pointer)) refuse();
  // Some ops take only scalars.
  return pointwise(context, operands, [=](std::span<const Value> vectors) {
    std::vector<Value> results;
    for (int i = 0; i < vectors[0].type().count; ++i) {
      std::vector<Value> scalars;
      for (const Value vector : vectors) scalars.push_back(ir::slice(vector, i));
      results.push_back(vectors[0].builder->op(code, scalars, attributes, result));
      if (results.back().type().count != 1) refuse();
    }
    return ir::pack(results);
  });
}

}  // namespace

const std::map<std::string, Verb, std::less<>>& all_verbs() {
  static const auto table = [] {
    std::map<std::string, Verb, std::less<>> verbs;
    for (const auto group :
         {python_verbs, math_verbs, launch_verbs, tile_verbs, shape_verbs, axis_verbs, number_verbs,
          scaled_product_verbs, tensor_verbs, atomic_verbs, shared_verbs, product_verbs,
          pipeline_verbs, print_verbs})
      for (const Verb& verb : group())
        verbs.emplace(verb.signature.substr(0, verb.signature.find('(')), verb);
    return verbs;
  }();
  return table;
}

Object builtin(std::string_view name) {
  if (name == "target" || name == "op") return Namespace{std::string(name)};
  const auto found = all_verbs().find(name);
  if (found == all_verbs().end() || name.find('.') != std::string_view::npos)
    fail("the language has no {}.", in_quotes(name));
  return Callable{&found->second};
}

Object attribute(Context& context, const Object& object, const std::string& name) {
  if (const auto* space = object.as<Namespace>(); space && space->name == "op")
    return RawOp{
        ir::opcode(name.ends_with('_') ? name.substr(0, name.size() - 1) : name)};  // as in and_
  const std::string prefix = format("{}.", class_of(object));
  const auto found = all_verbs().find(prefix + name);
  if (found != all_verbs().end())
    return found->second.signature.ends_with(')') ? Callable{&found->second, {object}}
                                                  : run_verb(context, found->second, {object});
  std::vector<std::string> known;
  for (const auto& [other, verb] : all_verbs())
    if (other.starts_with(prefix)) known.push_back(other.substr(prefix.size()));
  fail<TypeError>("{} has no .{}.{}", describe(object), name,
                  known.empty() ? "" : format(" It has {}.", join(known)));
}

Object call_verb(Context& context, const Verb& verb, Objects arguments, const Keywords& keywords) {
  const std::string_view text = verb.signature;
  const size_t open = text.find('(');
  const std::string_view list = text.substr(open + 1, text.size() - open - 2);
  const std::vector<std::string_view> names =
      list.empty() ? std::vector<std::string_view>() : split(list, ", ");
  const bool variadic = !names.empty() && names.back().starts_with('*');
  if (!variadic && arguments.size() > names.size())
    fail<TypeError>("{} was given {} arguments.", text, arguments.size());
  const size_t positional = arguments.size();
  const size_t named = names.size() - (variadic ? 1 : 0);
  arguments = in_order(text, std::span(names).first(named), std::move(arguments), keywords);
  for (size_t i = positional; i < named; ++i)
    if (!names[i].ends_with('?') &&
        std::ranges::count(keywords, names[i], &Keywords::value_type::first) == 0)
      fail<TypeError>("{} needs the argument {}.", text, names[i]);
  return run_verb(context, verb, arguments);
}

Object call_op(Context& context, Opcode code, const Objects& arguments, const Keywords& keywords) {
  const ir::OpInfo& row = ir::info(code);
  if (row.structural || code == Opcode::LdsAddress)
    fail("{} is written in Python's own way, not as an op.", row.name);
  const size_t count = row.operands.size();
  const std::string signature = row.name + row.signature;
  std::vector<std::string_view> names;
  for (const auto& operand : row.operands) names.push_back(operand.name);
  for (const auto& attribute : row.attributes) names.push_back(attribute.name);
  if (arguments.size() > names.size())
    fail<TypeError>("{} was given {} arguments.", signature, arguments.size());
  names.emplace_back("result");
  Objects all = in_order(signature, names, arguments, keywords);
  std::optional<ir::Type> result;
  if (!all.back().is_none()) result = to_type(all.back(), "result");
  all.pop_back();
  std::vector<int64_t> attributes;
  for (size_t i = count; i < all.size(); ++i)
    attributes.push_back(all[i].is_none() && names[i] == "offset" ? 0
                                                                  : to_integer(all[i], names[i]));
  all.resize(count);
  Objects typed;
  for (size_t i = 0; i < count; ++i) typed.push_back(to_operand(context, row, all, i));
  if (std::ranges::any_of(typed, &Object::as<Block>))
    return op_on_tiles(context, code, typed, attributes, result);
  std::vector<Value> operands;
  for (const Object& operand : typed) operands.push_back(operand.as<Dynamic>()->value);

  if (row.effect == ir::Effect::Write || row.effect == ir::Effect::Read) ++context.effects;
  if (context.producing && (row.effect == ir::Effect::Write || row.effect == ir::Effect::Lanes)) {
    ir::Op op{code, {}, attributes};
    for (const Value operand : operands) op.operands.push_back(operand.id);
    const std::optional<ir::Type> type =
        ir::type_op(context.builder.definition(), op, result).result;
    return type ? Dynamic{context.withheld(*type)} : Object();
  }
  if (context.specialized && (code == Opcode::Sync || code == Opcode::SyncLds))
    fail("the waves that copy for a specialized pipeline never reach {}. Use sync().", row.name);
  // An op on a tensor's pointer may write it.
  for (size_t i = 0; row.effect == ir::Effect::Write && i < count; ++i)
    if (operands[i].type().space == ir::Space::Global ||
        operands[i].type().space == ir::Space::Buffer)
      context.writes_by_pointer = true;
  context.by_hand.emplace(*context.frame->file, context.node->line);
  if (code == Opcode::Fence) {
    context.fence();
    return {};
  }
  const Value value = context.builder.op(code, operands, std::move(attributes), result);
  if (row.effect == ir::Effect::Lanes) ++context.collectives;
  if (value &&
      (row.effect == ir::Effect::Write || code == Opcode::ThreadIdX || code == Opcode::LaneId))
    context.own_values.insert(value.id);
  return value ? Dynamic{value} : Object();
}

size_t position_in(size_t size, const Object& index) {
  const int64_t position = to_integer(index, "this index");
  const auto length = static_cast<int64_t>(size);
  if (position < -length || position >= length)
    fail("the index {} is outside a length of {}.", position, size);
  return static_cast<size_t>(position < 0 ? position + length : position);
}

void refuse_step(const Slice& slice) {
  if (!slice.step.is_none())
    fail("only a slice of a tuple or list can have a step, or one of a tile.");
}

std::pair<int, int> span_in(int size, const Object& index) {
  const auto* slice = index.as<Slice>();
  if (!slice) return {static_cast<int>(position_in(size, index)), 1};
  refuse_step(*slice);
  const auto [first, end] = bounds_in(size, *slice, 1);
  return {first, std::max(end - first, 0)};
}

Object get_item(Context& context, const Object& object, const Object& index) {
  if (object.as<Block>()) {
    const auto take = [&context, indices = to_list(index)](const Objects& x) {
      return tile_item(context, *x[0].as<Block>(), indices);
    };
    return remembering(context, take({object}), {object}, take);
  }
  if (const auto* view = object.as<View>()) return view_item(context, *view, to_list(index));
  if (const auto* buffer = object.as<Buffer>())
    return buffer_item(context, *buffer, to_list(index), nullptr);
  if (const auto* tuple = object.as<Tuple>()) {
    if (const auto* slice = index.as<Slice>())
      return sequence_like(context, object, items_in(tuple->items, *slice));
    const Object& item = tuple->items[position_in(tuple->items.size(), index)];
    if (const auto* missing = item.as<Missing>()) fail("this item {}", missing->why);
    return item;
  }
  const auto* vector = object.as<Dynamic>();
  if (!vector) fail<TypeError>("{} has no items.", describe(object));
  const auto [first, length] = span_in(vector->value.type().count, index);
  return Dynamic{.value = ir::slice(vector->value, first, length),
                 .is_unsigned = vector->is_unsigned};
}

void set_item(Context& context, const Object& object, const Object& index, const Object& value) {
  if (const auto* view = object.as<View>())
    return set_view_item(context, *view, to_list(index), value);
  if (const auto* tuple = object.as<Tuple>())
    return set_list_item(context, object, position_in(tuple->items.size(), index), value);
  const auto* buffer = object.as<Buffer>();
  if (!buffer)
    fail<TypeError>("the items of {} cannot be assigned. Make a new one, as with where().",
                    describe(object));
  buffer_item(context, *buffer, to_list(index), &value);
}

}  // namespace rocke::lang
