#include "lang/interpreter.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "lang/assertions.h"
#include "lang/batches.h"
#include "lang/lists.h"
#include "lang/operators.h"
#include "lang/verbs.h"
#include "support/error.h"
#include "support/parse.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

constexpr int kMostDepth = 300;

class NestingGuard {
 public:
  NestingGuard(Context& context, const Node& node) : context_(context) {
    context.at(node);
    if (++context.depth > kMostDepth)
      fail("calls, blocks and expressions are nested more than {} deep.", kMostDepth);
  }
  ~NestingGuard() { --context_.depth; }
  NestingGuard(const NestingGuard&) = delete;
  NestingGuard& operator=(const NestingGuard&) = delete;

 private:
  Context& context_;
};

// Making or going over a sequence costs steps by its length, so that their limit bounds time and
// memory too.
const Object& charged(Context& context, const Object& object) {
  constexpr int kItemsInAStep = 16;
  constexpr double kLongestUnrolled = 4096;
  if (const auto* tuple = object.as<Tuple>())
    context.steps +=
        static_cast<int64_t>(std::max(tuple->weight, tuple->items.size())) / kItemsInAStep;
  const auto* range = object.as<Range>();
  if (range && range->first.as<int64_t>() && range->end.as<int64_t>()) {
    const double span = std::abs(static_cast<double>(*range->end.as<int64_t>()) -
                                 static_cast<double>(*range->first.as<int64_t>()));
    context.steps += static_cast<int64_t>(std::min(span, kLongestUnrolled)) / kItemsInAStep;
  }
  return object;
}

Object look_up(const Context& context, const std::string& name) {
  for (const Frame* frame = context.frame; frame; frame = frame->outer) {
    const auto found = frame->variables.find(name);
    if (found == frame->variables.end()) continue;
    if (const auto* missing = found->second.as<Missing>())
      fail("{} {}", name, missing->why.empty() ? "is used before it has a value." : missing->why);
    return found->second;
  }
  fail("{} is used before it has a value.", name);
}

// Runs `body` in a new frame. After an error the frame stays, so that the message can say where.
Object in_frame(Context& context, Frame frame, const std::function<Object()>& body) {
  const Node* caller = context.node;
  Frame* outer = std::exchange(context.frame, &context.frames.emplace_back(std::move(frame)));
  context.calling.push_back(outer);
  Object result = body();
  context.calling.pop_back();
  context.frame = outer;
  context.at(*caller);
  return result;
}

Object call_closure(Context& context, const Closure& closure, const Objects& arguments,
                    const Keywords& keywords) {
  const Node& code = *closure.code;
  const std::vector<Node>& parameters = code[0].children;
  if (arguments.size() > parameters.size())
    fail<TypeError>("{} takes {} arguments, but was given {}.", code.text, parameters.size(),
                    arguments.size());
  Frame frame{{}, closure.outer, closure.file};
  for (size_t i = 0; i < arguments.size(); ++i) frame.variables[parameters[i].text] = arguments[i];
  for (const auto& [name, value] : keywords)
    if (std::ranges::count(parameters, name, &Node::text) == 0 ||
        !frame.variables.emplace(name, value).second)
      fail<TypeError>("{} has no parameter {}, or was given it twice.", code.text, name);
  for (const Node& parameter : parameters)
    if (parameter.kind != Syntax::Keyword && !frame.variables.contains(parameter.text))
      fail<TypeError>("{} needs the argument {}.", code.text, parameter.text);
  if (closure.defaults > 0)
    for (const auto& each : context.defaults[closure.defaults - 1]) frame.variables.insert(each);
  frame.variables["return"] = {};
  context.callers.push_back(context.here());
  return in_frame(context, std::move(frame), [&] {
    for (const Node& parameter : parameters)
      if (!context.frame->variables.contains(parameter.text))
        assign(context, {Syntax::Name, 0, parameter.text}, evaluate(context, parameter[0]));
    execute(context, code[1]);
    Object result = look_up(context, "return");
    context.callers.pop_back();
    return result;
  });
}

// The arguments of a call or the items of a tuple.
Objects evaluate_list(Context& context, std::span<const Node> nodes, Keywords* keywords) {
  Objects items;
  for (const Node& node : nodes) {
    if (node.kind == Syntax::Keyword && keywords) {
      keywords->emplace_back(node.text, evaluate(context, node[0]));
    } else if (node.kind == Syntax::Star) {
      const Objects more = items_of(evaluate(context, node[0]));
      context.steps += std::ssize(more);
      items.insert(items.end(), more.begin(), more.end());
    } else {
      items.push_back(evaluate(context, node));
    }
  }
  return items;
}

// What Python might skip is computed in any case, but its reads heed the guard.
Object evaluate_side(Context& context, const Node& side, Value counts) {
  const int64_t before = context.effects;
  const Value outer = context.guard;
  const Key key = context.next_key("side");
  const int64_t collectives = context.collectives;
  // A thread that it does not count for may still read for those that it does.
  if (!context.inferences.unguarded.contains(key)) context.guard = outer ? outer & counts : counts;
  const size_t lists = std::exchange(context.lists_before_guard, context.lists.size());
  Object value = evaluate(context, side);
  context.lists_before_guard = lists;
  context.guard = outer;
  if (context.collectives != collectives || value.as<Block>())
    context.collective_guards[key] = counts.id;
  if (context.effects == before) return value;
  context.at(side);
  fail(
      "this would run whether or not the condition holds, so it may not write, print, assert, "
      "change a list, read by a pointer or have a while loop. Put it under an if statement.");
}

Object evaluate_logic(Context& context, const Node& node) {
  const Object first = evaluate(context, node[0]);
  const bool is_and = node.kind == Syntax::And;
  if (const auto truth = constant_truth(first))
    return *truth == is_and ? evaluate(context, node[1]) : first;
  const Value left = to_condition(context, first);
  const Object second = evaluate_side(context, node[1], is_and ? left : left ^ 1);
  const Value right = to_condition(context, second);
  context.at(node);
  if (common_dtype({first, second}, is_and ? "and" : "or") == DType::I1)
    return Dynamic{is_and ? left & right : left | right};
  return choose(context, Dynamic{left}, is_and ? second : first, is_and ? first : second);
}

Object evaluate_choice(Context& context, const Node& node) {
  const Object condition = evaluate(context, node[0]);
  if (const auto truth = constant_truth(condition)) return evaluate(context, node[*truth ? 1 : 2]);
  const Dynamic test{to_condition(context, condition)};
  const Object chosen = evaluate_side(context, node[1], test.value);
  const Object other = evaluate_side(context, node[2], test.value ^ 1);
  context.at(node);
  return choose(context, test, chosen, other);
}

// any() or all() of a generator: the items after the one that decides do not count.
Object decide(Context& context, const Node& node, const Objects& items) {
  const bool deciding = node.text == "any";
  Object result = !deciding;
  for (const Object& item : items) {
    const std::optional<bool> known = constant_truth(result);
    if (known == deciding) break;
    assign(context, node[0], item);
    const Object made =
        known ? evaluate(context, node[2])
              : evaluate_side(context, node[2], to_condition(context, result) ^ int{deciding});
    const Object truth = unary(context, "not", unary(context, "not", made));
    result = known ? truth : binary(context, deciding ? "|" : "&", result, truth);
  }
  return result;
}

// With the text "flat", its body gives a sequence for each item.
Object evaluate_comprehension(Context& context, const Node& node) {
  const Objects items = items_of(evaluate(context, node[1]));
  const Frame own{{}, context.frame, context.frame->file};
  if (node.text == "any" || node.text == "all")
    return in_frame(context, own, [&] { return decide(context, node, items); });
  Objects results;
  in_frame(context, own, [&] {
    for (const Object& item : items) {
      assign(context, node[0], item);
      const Object made = evaluate(context, node[2]);
      if (node.text == "flat")
        std::ranges::copy(items_of(charged(context, made)), std::back_inserter(results));
      else
        results.push_back(made);
    }
    return Object();
  });
  return Tuple(std::move(results));
}

// Its defaults are those of this moment.
Closure define(Context& context, const Node& function) {
  std::map<std::string, Object> defaults;
  for (const Node& parameter : function[0].children)
    if (parameter.kind == Syntax::Keyword)
      defaults[parameter.text] = evaluate(context, parameter[0]);
  context.defaults.push_back(std::move(defaults));
  return {&function, context.frame->file, context.frame, context.defaults.size()};
}

Object evaluate_leaf(Context& context, const Node& node) {
  switch (node.kind) {
    case Syntax::None: return {};
    case Syntax::Bool: return node.number != 0;
    case Syntax::Integer: return node.number;
    case Syntax::Real:
      if (const auto real = parse_number<double>(node.text)) return *real;
      fail("{} is not a number.", in_quotes(node.text));
    case Syntax::String: return node.text;
    case Syntax::Type: return to_type(node.text, "a type");
    case Syntax::Name: return look_up(context, node.text);
    case Syntax::Builtin: return builtin(node.text);
    case Syntax::Global: {
      if (node.number < 0 || node.number >= std::ssize(context.program.functions))
        fail("there is no function {}.", node.number);
      const Program::Function& function = context.program.functions[node.number];
      return Closure{&function.node, &function.file, nullptr};
    }
    case Syntax::Function: return define(context, node);
    default: fail("a statement stands where an expression must.");
  }
}

void assign_item(Context& context, const Node& target, const Object& whole, const Object& index,
                 const Object& value) {
  context.at(target);
  const auto* tuple = whole.as<Tuple>();
  if (!tuple || context.program.revision > 1) return set_item(context, whole, index, value);
  // In revision 1 a list is a tuple, and the name is given a new one.
  if (target[0].kind == Syntax::Name && !context.frame->variables.contains(target[0].text))
    fail("{} belongs to an outer function. Return the new list instead.", target[0].text);
  Objects items = tuple->items;
  items[position_in(items.size(), index)] = value;
  context.steps += std::ssize(items) / 16;
  assign(context, target[0], Tuple(std::move(items)));
}

Object operate(Context& context, std::string_view op, const Object& a, const Object& b) {
  if (op == "@") return matrix_product(context, a, b);
  return charged(context, binary(context, op, charged(context, a), charged(context, b)));
}

// The factors of `a @ b` or `mma(a, b)`.
std::span<const Node> factors_in(const Node& node) {
  if (node.kind == Syntax::Binary && node.text == "@") return node.children;
  const bool multiplies = node.kind == Syntax::Call && node[0].kind == Syntax::Builtin &&
                          node[0].text == "mma" && node.children.size() == 3;
  if (!multiplies) return {};
  const auto factors = std::span(node.children).subspan(1);
  const auto is_special = [](const Node& n) {
    return n.kind == Syntax::Keyword || n.kind == Syntax::Star;
  };
  return std::ranges::any_of(factors, is_special) ? std::span<const Node>() : factors;
}

// sums + a @ b. The matrix unit does the addition too, if the sums have the product's type and
// shape.
Object plus_product(Context& context, const Object& sums, const Node& product) {
  const Objects factors = evaluate_list(context, factors_in(product), nullptr);
  context.at(product);
  const Block *a = factors[0].as<Block>(), *b = factors[1].as<Block>(), *c = sums.as<Block>();
  if (a && b && c && c->rank == 2 && c->shape == Shape{a->shape[0], b->shape[1]} &&
      c->dtype == (is_integer(a->dtype) ? DType::I32 : DType::F32))
    return call(context, builtin("mma"), {factors[0], factors[1], sums});
  return operate(context, "+", sums, call(context, builtin("mma"), factors));
}

// `target op= value` computes the target's index once, and changes a list where it is.
void update(Context& context, const Node& statement) {
  const Node& target = statement[0];
  const bool item = target.kind == Syntax::Index;
  const Object whole = item ? evaluate(context, target[0]) : Object();
  const Object index = item ? evaluate(context, target[1]) : Object();
  context.at(target);
  const Object old = item ? get_item(context, whole, index) : evaluate(context, target);
  const bool multiplies = statement.text == "+" && !factors_in(statement[1]).empty();
  const Object operand = multiplies ? Object() : evaluate(context, statement[1]);
  context.at(statement);
  Object value = multiplies ? plus_product(context, old, statement[1])
                            : operate(context, statement.text, old, operand);
  if (list_state(old)) set_list_items(context, old, items_of(std::exchange(value, old)));
  if (!item) return assign(context, target, value);
  const size_t noted = context.accesses.size();
  assign_item(context, target, whole, index, value);
  if (context.accesses.size() == noted || !value.as<Dynamic>() || !operand.as<Dynamic>()) return;
  for (const std::vector<ir::ValueId>& point : context.accesses.rbegin()->second.points)
    context.updates.push_back(
        {point, operand.as<Dynamic>()->value.id, context.controls, context.here()});
}

}  // namespace

Objects items_of(const Object& sequence) {
  if (const auto* tuple = sequence.as<Tuple>()) return tuple->items;
  const auto* range = sequence.as<Range>();
  if (!range) wrong_kind("what is unrolled or unpacked", "a tuple or a range", sequence);
  if (!range->is_constant())
    fail<TypeError>(
        "this needs a range's items at compile time, but its bounds are run-time values. Use it "
        "directly in a for statement, compare with its bounds, or make them Const parameters.");
  const int64_t end = to_integer(range->end, "the end of an unrolled range");
  const int64_t step = to_integer(range->step, "the step of an unrolled range");
  Objects items;
  for (int64_t i = to_integer(range->first, "the start of an unrolled range");
       step > 0 ? i < end : i > end;) {
    if (items.size() == 4096) fail("an unrolled range has at most 4096 items.");
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return items;
}

Object call(Context& context, const Object& function, Objects arguments, const Keywords& keywords) {
  if (const auto* closure = function.as<Closure>())
    return call_closure(context, *closure, arguments, keywords);
  if (const auto* op = function.as<RawOp>()) return call_op(context, op->code, arguments, keywords);
  if (const auto* type = function.as<ir::Type>(); type && arguments.size() == 1 && keywords.empty())
    return converted(context, arguments[0], to_dtype(*type, "a conversion's type"));
  const auto* callable = function.as<Callable>();
  if (!callable) fail<TypeError>("{} cannot be called like this.", describe(function));
  arguments.insert(arguments.begin(), callable->first.begin(), callable->first.end());
  for (const Object& argument : arguments) charged(context, argument);
  for (const auto& keyword : keywords) charged(context, keyword.second);
  return call_verb(context, *callable->verb, std::move(arguments), keywords);
}

Object evaluate(Context& context, const Node& node) {
  const NestingGuard guard(context, node);
  switch (node.kind) {
    case Syntax::And:
    case Syntax::Or: return evaluate_logic(context, node);
    case Syntax::Choose: return evaluate_choice(context, node);
    case Syntax::Comprehension: return evaluate_comprehension(context, node);
    case Syntax::Tuple: return Tuple(evaluate_list(context, node.children, nullptr));
    case Syntax::List: {
      Objects items = evaluate_list(context, node.children, nullptr);
      context.at(node);
      return make_list(context, std::move(items));
    }
    case Syntax::Call: {
      const Object function = evaluate(context, node[0]);
      Keywords keywords;
      Objects arguments = evaluate_list(context, std::span(node.children).subspan(1), &keywords);
      context.at(node);
      return call(context, function, std::move(arguments), keywords);
    }
    case Syntax::Unary:
    case Syntax::Binary:
    case Syntax::Attribute:
    case Syntax::Index:
    case Syntax::Slice: break;
    default: return evaluate_leaf(context, node);
  }
  const Object first = evaluate(context, node[0]);
  if (node.kind == Syntax::Binary && node.text == "+" && !factors_in(node[1]).empty())
    return plus_product(context, first, node[1]);
  const Object second = node.children.size() > 1 ? evaluate(context, node[1]) : Object();
  context.at(node);
  if (node.kind == Syntax::Unary) return unary(context, node.text, first);
  if (node.kind == Syntax::Attribute) return attribute(context, first, node.text);
  if (node.kind == Syntax::Index) return charged(context, get_item(context, first, second));
  if (node.kind == Syntax::Binary) return operate(context, node.text, first, second);
  const Object step = node.children.size() > 2 ? evaluate(context, node[2]) : Object();
  for (const Object& bound : {first, second, step})
    if (bound.as<Slice>() || bound.as<Tuple>()) wrong_kind("a slice's bound", "an integer", bound);
  return Slice{first, second, step};
}

void assign(Context& context, const Node& target, const Object& value) {
  if (target.kind == Syntax::Name) {
    context.frame->variables[target.text] = value;
  } else if (target.kind == Syntax::Index) {
    const Object whole = evaluate(context, target[0]);
    assign_item(context, target, whole, evaluate(context, target[1]), value);
  } else if (target.kind == Syntax::Tuple || target.kind == Syntax::List) {
    Objects items = items_of(value);
    const auto star = std::ranges::find(target.children, Syntax::Star, &Node::kind);
    if (star != target.children.end() && items.size() + 1 >= target.children.size()) {
      const auto first = items.begin() + (star - target.children.begin());
      const auto end = items.end() - (target.children.end() - star - 1);
      const Object rest = call(context, builtin("list"), {Tuple(Objects(first, end))});
      items.insert(items.erase(first, end), charged(context, rest));
    }
    if (items.size() != target.children.size())
      fail("{} values cannot be unpacked into {} names.", items.size(), target.children.size());
    for (size_t i = 0; i < items.size(); ++i)
      assign(context, target[i].kind == Syntax::Star ? target[i][0] : target[i], items[i]);
  } else {
    fail("only names, items and tuples of them can be assigned.");
  }
}

void execute(Context& context, const Node& statement) {
  const NestingGuard guard(context, statement);
  switch (statement.kind) {
    case Syntax::Block:
      for (const Node& inner : statement.children) execute(context, inner);
      return;
    case Syntax::Assign: {
      const Object value = evaluate(context, statement[1]);
      context.at(statement);
      return assign(context, statement[0], value);
    }
    case Syntax::Update: return update(context, statement);
    case Syntax::If: return execute_if(context, statement);
    case Syntax::For: return execute_for(context, statement);
    case Syntax::While: return execute_while(context, statement);
    case Syntax::Assert: return execute_assert(context, statement);
    default: evaluate(context, statement);
  }
}

}  // namespace rocke::lang
