// Python's own functions, and what a program may ask of the target and of types.
#include <algorithm>
#include <cmath>

#include "lang/lists.h"
#include "lang/operators.h"
#include "lang/verbs.h"
#include "lang/wide.h"
#include "support/error.h"
#include "support/parse.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

Object range(Context&, Objects a) {
  for (Object& bound : a)
    if (bound.as<bool>()) bound = to_integer(bound, "a range's bound");
  for (const Object& bound : a)
    if (!bound.is_none() && !bound.as<int64_t>() && !bound.as<Dynamic>())
      wrong_kind("a range's bound", "an integer", bound);
  if (a[2].as<int64_t>() && *a[2].as<int64_t>() == 0) fail("a range's step cannot be 0.");
  return a[1].is_none() ? Range{0, a[0], 1} : Range{a[0], a[1], a[2].is_none() ? 1 : a[2]};
}

// Python's min and max keep the earlier number unless the later one wins, which shows with a NaN.
Object combined(Context& context, std::string_view op, const Object& earlier, const Object& later) {
  const bool chooses = op != "+" && context.program.revision > 1 && !earlier.as<Block>() &&
                       !later.as<Block>() && (earlier.as<Dynamic>() || later.as<Dynamic>());
  if (!chooses || !is_float(common_dtype({earlier, later}, op)))
    return binary(context, op, earlier, later);
  return choose(context, binary(context, op == "max" ? ">" : "<", later, earlier), later, earlier);
}

Object folded(Context& context, std::string_view op, const Objects& arguments) {
  const Objects items = arguments.size() == 1 ? items_of(arguments[0]) : arguments;
  if (items.empty()) fail("{} needs something to choose from.", op);
  Object result = items[0];
  for (size_t i = 1; i < items.size(); ++i) result = combined(context, op, result, items[i]);
  return result;
}

// Items that are each made of the same place of all the sequences.
Object following(const Objects& sequences, const std::function<size_t(size_t, size_t)>& place,
                 const std::function<Object(size_t, Objects)>& make) {
  Objects sources;
  size_t count = sequences.empty() ? 0 : SIZE_MAX;
  for (const Object& sequence : sequences) {
    const auto* tuple = sequence.as<Tuple>();
    // One that follows others in turn is taken as it stands, so that no chain grows long.
    sources.push_back(tuple && tuple->follows < 4 ? sequence : Tuple(items_of(sequence)));
    count = std::min(count, sources.back().as<Tuple>()->items.size());
  }
  const auto present = [=](size_t i) {
    Objects parts;
    for (const Object& source : sources) {
      if (place(i, count) >= source.as<Tuple>()->items.size())
        fail("a list was emptied in a loop over it.");
      parts.push_back(source.as<Tuple>()->item(place(i, count)));
    }
    return make(i, std::move(parts));
  };
  Objects items;
  for (size_t i = 0; i < count; ++i) items.push_back(present(i));
  Tuple result(std::move(items));
  result.present = present;
  for (const Object& source : sources)
    result.follows = std::max(result.follows, source.as<Tuple>()->follows + 1);
  return result;
}

size_t forwards(size_t i, size_t) { return i; }

Object zip(Context&, const Objects& sequences) {
  return following(sequences, forwards,
                   [](size_t, Objects parts) { return Tuple(std::move(parts)); });
}

Object enumerate(Context& context, const Objects& a) {
  return following({a[0]}, forwards,
                   [&context, start = a[1].is_none() ? 0 : a[1]](size_t i, Objects parts) {
                     return Tuple({binary(context, "+", start, static_cast<int64_t>(i)), parts[0]});
                   });
}

Object reversed(Context&, const Objects& a) {
  const auto* range = a[0].as<Range>();
  if (!range || range->is_constant())
    return following(
        a, [](size_t i, size_t count) { return count - 1 - i; },
        [](size_t, Objects parts) { return parts[0]; });
  Range turned = *range;
  turned.reversed = !turned.reversed;
  to_integer(range->step, "the step of a reversed range");
  return turned;
}

Object text_of(Context&, const Objects& parts) {
  std::string text;
  for (const Object& part : parts) {
    const std::optional<std::string> piece = constant_text(part);
    if (!piece)
      fail<TypeError>(
          "a string is made at compile time, so it cannot hold {}. To print that, pass it as an "
          "argument of its own: print(\"x is\", x).",
          describe(part));
    if ((text += *piece).size() > 4096) fail("a string has at most 4096 bytes.");
  }
  return text;
}

// Of a run-time float. It is an i32, but has all its digits where it meets an i64.
Object whole_number(Context& context, const Object& x, std::optional<Opcode> rounding) {
  const Object exact = can_have_all_digits(x) ? converted(context, x, DType::F64) : x;
  const Object whole = rounding ? pointwise(context, {exact}, *rounding) : exact;
  const auto as = [&context, whole](DType dtype) { return converted(context, whole, dtype); };
  return as(DType::I32).with(std::make_shared<Object::Wide>(Object::Wide{[as] {
    return as(DType::I64);
  }}));
}

Object as_int(Context& context, const Object& x) {
  if (const auto* text = x.as<std::string>()) {
    if (const auto number = parse_number<int64_t>(*text)) return *number;
    fail("{} is no integer.", in_quotes(*text));
  }
  if (is_run_time(x)) {
    if (is_float(dtype_of(x, "it"))) return whole_number(context, x, {});
    return dtype_of(x, "it") == DType::I1 ? converted(context, x, DType::I32) : x;
  }
  const auto* real = x.as<double>();
  if (real && !(std::abs(*real) < 0x1p62)) fail("{} is no integer.", *real);
  return real ? static_cast<int64_t>(*real) : to_integer(x, "int's argument");
}

Object as_float(Context& context, const Object& x) {
  if (const auto* text = x.as<std::string>()) {
    if (const auto number = parse_number<double>(text->substr(text->starts_with('+') ? 1 : 0)))
      return *number;
    fail("{} is not a number.", in_quotes(*text));
  }
  return is_float(dtype_of(x, "float's argument")) ? x : binary(context, "*", x, 1.0);
}

// As in Python, the result is an integer.
Verb rounding(const std::string& name, Opcode op, double (*on_constant)(double)) {
  return {name + "(x)", [=](Context& context, const Objects& a) -> Object {
            if (const auto* real = a[0].as<double>()) return as_int(context, on_constant(*real));
            if (is_integer(dtype_of(a[0], "x"))) return as_int(context, a[0]);
            return whole_number(context, a[0], op);
          }};
}

// any() and all(). No item can have an effect, since all are computed by now.
Verb of_truths(const std::string& name, bool deciding) {
  return {name + "(items)", [=](Context& context, const Objects& a) {
            Object result = !deciding;
            for (const Object& item : items_of(a[0]))
              result = binary(context, deciding ? "|" : "&", result,
                              unary(context, "not", unary(context, "not", item)));
            return result;
          }};
}

Object extend(Context& context, const Object& list, const Objects& more) {
  Objects items = items_of(list);
  items.insert(items.end(), more.begin(), more.end());
  set_list_items(context, list, std::move(items));
  return {};
}

// A list from outside the kernel.
Object outer_list(Context& context, const Objects& items) {
  Object list = make_list(context, items);
  list_state(list)->outer = true;
  return list;
}

Object length(Context&, const Objects& a) {
  if (const auto* block = a[0].as<Block>()) return block->shape[2 - block->rank];
  if (const auto* view = a[0].as<View>(); view && !view->axes.empty()) return view->extent(0);
  return static_cast<int64_t>(items_of(a[0]).size());
}

Digits to_digits(const Object& list) {
  Digits digits;
  for (const Object& item : items_of(list)) {
    const Objects parts = items_of(item);
    if (parts.size() != 3) fail("a layout's digit is (size, axis, step).");
    digits.push_back({to_count(parts[0], "a digit's size", 1, 1 << 20),
                      to_count(parts[1], "a digit's axis", 0, 1),
                      to_count(parts[2], "a digit's step", 0, 1 << 20)});
  }
  return digits;
}

Object has(Context& context, const Objects& a) {
  const std::optional<bool> found = context.target().has_named(to_text(a[1], "a feature"));
  if (!found)
    fail("there is no feature {}. docs/language.md lists them.", in_quotes(to_text(a[1], "it")));
  return *found;
}

}  // namespace

Verbs python_verbs() {
  using A = const Objects&;
  const auto as_tuple = [](Context&, A a) { return Tuple(items_of(a[0])); };
  return {
      {"range(first, end?, step?)", range},
      {"unroll(items)", as_tuple},
      {"tuple(items)", as_tuple},
      {"list(items?)",
       [](Context& c, A a) -> Object {
         Objects items = a[0].is_none() ? Objects() : items_of(a[0]);
         return c.program.revision > 1 ? make_list(c, std::move(items)) : Tuple(std::move(items));
       }},
      {"filter(test)", [](Context&, A a) { return to_flag(a[0], "a comprehension's condition"); }},
      {"outer_list(*items)", outer_list},
      {"List.append(self, item)", [](Context& c, A a) { return extend(c, a[0], {a[1]}); }},
      {"List.extend(self, items)", [](Context& c, A a) { return extend(c, a[0], items_of(a[1])); }},
      {"len(items)", length},
      {"zip(*sequences)", zip},
      {"enumerate(items, start?)", enumerate},
      {"reversed(items)", reversed},
      {"min(*items)", [](Context& c, A a) { return folded(c, "min", a); }},
      {"max(*items)", [](Context& c, A a) { return folded(c, "max", a); }},
      {"sum(items, start?)",
       [](Context& c, A a) {
         Objects items = items_of(a[0]);
         if (!a[1].is_none() || items.empty())
           items.insert(items.begin(), a[1].is_none() ? 0 : a[1]);
         return folded(c, "+", {Tuple(std::move(items))});
       }},
      of_truths("any", true),
      of_truths("all", false),
      {"pow(a, b)", [](Context& c, A a) { return binary(c, "**", a[0], a[1]); }},
      {"divmod(a, b)",
       [](Context& c, A a) {
         return Tuple({binary(c, "//", a[0], a[1]), binary(c, "%", a[0], a[1])});
       }},
      {"int(x)", [](Context& c, A a) { return as_int(c, a[0]); }},
      {"float(x)", [](Context& c, A a) { return as_float(c, a[0]); }},
      rounding("round", Opcode::Rint, [](double x) { return std::nearbyint(x); }),
      rounding("round_down", Opcode::Floor, [](double x) { return std::floor(x); }),
      rounding("round_up", Opcode::Ceil, [](double x) { return std::ceil(x); }),
      {"bool(x)", [](Context& c, A a) { return unary(c, "not", unary(c, "not", a[0])); }},
      {"str(*parts)", text_of},
      {"Layout(threads, slots)",
       [](Context&, A a) { return Layout(to_digits(a[0]), to_digits(a[1])); }},
      {"Layout.T", [](Context&, A a) { return a[0].as<Layout>()->transposed(); }},
      {"Layout.shape",
       [](Context&, A a) {
         return Tuple({a[0].as<Layout>()->shape()[0], a[0].as<Layout>()->shape()[1]});
       }},
      {"vector(dtype, count)",
       [](Context&, A a) {
         return ir::Type::vector(to_dtype(a[0], "dtype"), to_integer(a[1], "count"));
       }},
      {"Type.bits", [](Context&, A a) { return to_type(a[0], "it").bits(); }},
      {"Target.name", [](Context& c, A) { return std::string(c.target().name); }},
      {"Target.wave_size", [](Context& c, A) { return c.target().wave_size; }},
      {"Target.lds_bytes", [](Context& c, A) { return c.target().lds_bytes; }},
      {"Target.has(self, feature)", has},
  };
}

}  // namespace rocke::lang
