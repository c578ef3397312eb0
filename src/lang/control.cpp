// Loops and branches.
#include <algorithm>
#include <utility>

#include "lang/interpreter.h"
#include "lang/layout_sites.h"
#include "lang/merge.h"
#include "lang/operators.h"
#include "lang/staging.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

// Builds a body that may run any number of times.
void run_time_block(Context& context, const std::function<void()>& body) {
  ++context.run_time_depth;
  body();
  --context.run_time_depth;
}

// Builds a body that some threads might not take.
void controlled(Context& context, Control control, const std::function<void()>& body) {
  context.control_keys.insert(control.key);
  context.controls.push_back(control);
  body();
  context.controls.pop_back();
}

// Its first item, end and step, in one type.
std::array<Dynamic, 3> bounds_of(Context& context, const Range& range) {
  Objects bounds;
  for (const Object& bound : {range.first, range.end, range.step})
    bounds.emplace_back(to_index(context, bound, "a range's bound"));
  const DType type = common_dtype(bounds, "range");
  const auto bound = [&](size_t i) { return *converted(context, bounds[i], type).as<Dynamic>(); };
  return {bound(0), bound(1), bound(2)};
}

Iteration over_range(Context& context, const Range& range) {
  const auto run = [&context, range, line = context.node->line](const ir::Carried& carried,
                                                                const Iteration::Body& body) {
    const std::array bounds = bounds_of(context, range);
    const Dynamic first = bounds[0], end = bounds[1], step = bounds[2];
    const DType type = first.value.type().element;
    const int multiple = std::min(first.multiple, step.multiple);
    const auto* constant = range.step.as<int64_t>();
    const ir::Carried all = context.with_ring(carried);
    ir::Builder& b = context.builder;
    // Reversed, item i stands for first + last - i.
    Value ends;
    if (range.reversed) {
      const bool up = constant && *constant > 0;
      const Value span = up ? end.value - first.value : first.value - end.value;
      const Value stride = up ? step.value : 0 - step.value;
      ends = first.value + first.value + (span - 1) / stride * step.value;
    }
    const auto round = [&](Value counter, Value item, bool natural) {
      controlled(context, {counter.id, false, line},
                 [&] { body(Dynamic{ends ? ends - item : item, multiple, natural}); });
    };
    // A loop counts up. -1 - x turns the order round, and unlike -x it never wraps.
    if (constant && *constant < 0) {
      b.loop(-1 - first.value, -1 - end.value, 0 - step.value, all,
             [&](Value i) { round(i, -1 - i, end.natural); });
      return;
    }
    // A step of 0 would never end, so then the loop does not run.
    const Value upper = constant ? end.value : select(equal(step.value, 0), first.value, end.value);
    if (!step.natural) {
      const Value turn = select(step.value < 0, b.integer(-1, type), 0);
      const Value sign = turn | 1, lower = first.value ^ turn;
      // As a product, it shows that the items are whole steps apart.
      b.loop(lower, upper ^ turn, step.value * sign, all, [&](Value i) {
        round(i, first.value + (i - lower) * sign, first.natural && end.natural);
      });
      return;
    }
    b.loop(first.value, upper, step.value, all, [&](Value i) { round(i, i, first.natural); });
  };
  return {run};
}

// The same loop, counted in rounds from 0. That needs a step whose sign is known.
bool has_rounds(Context& context, const Range& range) {
  return range.step.as<int64_t>() || bounds_of(context, range)[2].natural;
}

Iteration staged_range(Context& context, const Range& range, Loop& loop) {
  const std::array bounds = bounds_of(context, range);
  const Dynamic first = bounds[0], end = bounds[1], step = bounds[2];
  const bool down = range.step.as<int64_t>() && *range.step.as<int64_t>() < 0;
  const Value low = down ? end.value : first.value, high = down ? first.value : end.value;
  const Value stride = down ? 0 - step.value : step.value;
  const Value rounds =
      select((low < high) & (stride > 0), (high - low - 1) / max(stride, 1) + 1, 0);
  return staged_rounds(
      context, loop, convert(min(rounds, INT32_MAX), DType::I32),
      [=, reversed = range.reversed](Value counted) {
        const Value round = convert(counted, rounds.type().element);
        const Value item =
            first.value + (reversed ? max(rounds - 1 - round, 0) : round) * step.value;
        return Dynamic{down ? max(item, end.value) : item, std::min(first.multiple, step.multiple),
                       down ? end.natural : first.natural};
      });
}

// Builds the body of a loop. `loop` is its record, if it has one.
void in_loop(Context& context, Loop* loop, const std::function<void()>& body) {
  const size_t products = context.products.size();
  Loop* outer = std::exchange(context.loop, loop);
  run_time_block(context, [&] { loop ? build_round(context, *loop, body) : body(); });
  context.loop = outer;
  if (outer) outer->has_inner_products |= context.products.size() != products;
}

}  // namespace

void execute_if(Context& context, const Node& statement) {
  const Object test = evaluate(context, statement[0]);
  if (const auto truth = constant_truth(test)) return execute(context, statement[*truth ? 1 : 2]);
  context.at(statement);
  const Value condition = to_condition(context, test);
  Merge merge(context, statement);
  const auto variables = context.frame->variables;
  ir::Builder& b = context.builder;
  // The ring's place goes through the branch too, behind the variables.
  std::vector<Value*> ring;
  for (const ir::Variable& variable : context.with_ring({}))
    ring.push_back(std::get<Value*>(variable));
  std::vector<Value> start;
  for (const Value* value : ring) start.push_back(*value);

  bool moves = false;
  b.begin(Opcode::If, {&condition, 1});
  for (const size_t side : {1, 2}) {
    b.open_region();
    context.frame->variables = variables;
    merge.restore_items();
    for (size_t i = 0; i < ring.size(); ++i) *ring[i] = start[i];
    controlled(context, {condition.id, side == 2, statement.line},
               [&] { run_time_block(context, [&] { execute(context, statement[side]); }); });
    merge.leave();
    for (size_t i = 0; i < ring.size(); ++i) {
      merge.values.push_back(*ring[i]);
      moves |= ring[i]->id != start[i].id;
    }
    b.close_region(merge.values);
  }
  merge.values = b.end();
  // If it stays, the waves that copy have no need of the branch, whose condition they may not know.
  for (size_t i = 0; i < ring.size(); ++i)
    *ring[i] = moves ? merge.values[merge.values.size() - ring.size() + i] : start[i];
  merge.finish();
}

void execute_for(Context& context, const Node& statement) {
  const Object sequence = evaluate(context, statement[1]);
  context.at(statement);
  const auto body = [&](const Object& item) {
    assign(context, statement[0], item);
    execute(context, statement[2]);
  };
  if (const auto* tuple = sequence.as<Tuple>()) {
    // The body may change a list, and add to it.
    context.iterated.push_back(sequence);
    for (size_t i = 0; i < tuple->items.size(); ++i) body(tuple->item(i));
    context.iterated.pop_back();
    return;
  }
  if (!sequence.as<Range>() && !sequence.as<Iteration>())
    wrong_kind("what a loop goes over", "a range, a tuple, tiles() or a pipeline()", sequence);
  const auto* range = sequence.as<Range>();
  Loop* loop = range && has_rounds(context, *range) ? &open_loop(context) : nullptr;
  const Iteration iteration = loop && loop->staging ? staged_range(context, *range, *loop)
                              : range               ? over_range(context, *range)
                                                    : *sequence.as<Iteration>();
  if (!iteration.repeats) return iteration.run({}, body);

  Merge merge(context, statement, iteration.is_pipeline);
  merge.leave();
  bool built = false;
  std::optional<LayoutLoop> layouts(context);
  iteration.run({&merge.values}, [&](const Object& item) {
    built = true;
    merge.enter();
    in_loop(context, loop, item.is_none() ? std::function<void()>() : [&] { body(item); });
    merge.leave();
  });
  layouts.reset();
  merge.finish(!built);
}

// The condition is written twice, before the loop and at its end, and carried.
void execute_while(Context& context, const Node& statement) {
  const size_t loops_before = context.loops.size();
  Object test = evaluate(context, statement[0]);
  if (constant_truth(test) == false) return;
  // No load is staged after a wait, so the waves that only copy need not take a lock.
  if (context.producing && !context.has_pipeline && statement[1].children.empty() &&
      context.loops.size() == loops_before)
    return;
  ++context.effects;
  context.at(statement);
  Value more = to_condition(context, test);
  Merge merge(context, statement);
  merge.leave();
  Control control{more.id, false, statement.line};
  const auto condition = [&] {
    control.key = more.id;
    return more;
  };
  std::optional<LayoutLoop> layouts(context);
  context.builder.loop_while(context.with_ring({&merge.values, &more}), condition, [&] {
    merge.enter();
    controlled(context, control, [&] {
      in_loop(context, nullptr, [&] {
        execute(context, statement[1]);
        test = evaluate(context, statement[0]);
      });
    });
    if (constant_truth(test) == true) fail("this loop never ends: its condition is always true.");
    more = to_condition(context, test);
    merge.leave();
  });
  layouts.reset();
  merge.finish();
}

}  // namespace rocke::lang
