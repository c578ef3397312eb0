// Loops and branches.
#include <algorithm>
#include <utility>

#include "lang/interpreter.h"
#include "lang/merge.h"
#include "lang/operators.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

// Builds a body that may run any number of times, and tracks which accesses it leaves pending.
void run_time_block(Context& context, bool repeats, const std::function<void()>& body) {
  const Accesses before = context.pending;
  Accesses seen = std::exchange(context.seen, {});
  ++context.run_time_depth;
  body();
  --context.run_time_depth;
  // The next round meets this one's accesses. Tiles that two rounds store to a tensor are apart.
  for (const size_t memory : context.seen.written) {
    const bool global = memory < Accesses::kFirstBuffer;
    const bool pending =
        context.pending.written.contains(memory) || context.pending.read.contains(memory);
    if (repeats && pending && (!global || context.seen.read.contains(memory)))
      context.barrier(global);
  }
  context.seen.add(seen);
  context.pending.add(before);
}

// Builds a body that some threads might not take.
void controlled(Context& context, Control control, const std::function<void()>& body) {
  context.control_keys.insert(control.key);
  context.controls.push_back(control);
  body();
  context.controls.pop_back();
}

Iteration over_range(Context& context, const Range& range) {
  const auto run = [&context, range, line = context.node->line](const ir::Carried& carried,
                                                                const Iteration::Body& body) {
    Objects bounds;
    for (const Object& bound : {range.first, range.end, range.step})
      bounds.emplace_back(to_index(context, bound, "a range's bound"));
    const DType type = common_dtype(bounds, "range");
    const auto bound = [&](size_t i) { return *converted(context, bounds[i], type).as<Dynamic>(); };
    const Dynamic first = bound(0), end = bound(1), step = bound(2);
    const int multiple = std::min(first.multiple, step.multiple);
    const auto* constant = range.step.as<int64_t>();
    const ir::Carried all = tile::operator+(carried, context.ring());
    ir::Builder& b = context.builder;
    const auto round = [&](Value counter, const Dynamic& item) {
      controlled(context, {counter.id, false, line}, [&] { body(item); });
    };
    if (constant && *constant < 0) {
      b.loop(0 - first.value, 0 - end.value, 0 - step.value, all,
             [&](Value i) { round(i, Dynamic{0 - i, multiple, end.natural}); });
      return;
    }
    // A step of 0 would never end, so then the loop does not run.
    const Value upper = constant ? end.value : select(equal(step.value, 0), first.value, end.value);
    if (!step.natural) {
      const Value sign = select(step.value < 0, b.integer(-1, type), 1);
      b.loop(first.value * sign, upper * sign, step.value * sign, all,
             [&](Value i) { round(i, Dynamic{i * sign, multiple, first.natural && end.natural}); });
      return;
    }
    b.loop(first.value, upper, step.value, all,
           [&](Value i) { round(i, Dynamic{i, multiple, first.natural}); });
  };
  return {run};
}

}  // namespace

void execute_if(Context& context, const Node& statement) {
  const Object test = evaluate(context, statement[0]);
  if (const auto truth = constant_truth(test)) return execute(context, statement[*truth ? 1 : 2]);
  context.at(statement);
  const Value condition = to_condition(context, test);
  Merge merge(context, statement);
  const auto variables = context.frame->variables;
  const Accesses before = context.pending;
  Accesses after;
  ir::Builder& b = context.builder;
  // The ring's place goes through the branch too, behind the variables.
  std::vector<Value*> ring;
  for (const ir::Variable& variable : context.ring()) ring.push_back(std::get<Value*>(variable));
  std::vector<Value> start;
  for (const Value* value : ring) start.push_back(*value);

  b.begin(Opcode::If, {&condition, 1});
  for (const size_t side : {1, 2}) {
    b.open_region();
    context.frame->variables = variables;
    context.pending = before;
    for (size_t i = 0; i < ring.size(); ++i) *ring[i] = start[i];
    controlled(context, {condition.id, side == 2, statement.line},
               [&] { run_time_block(context, false, [&] { execute(context, statement[side]); }); });
    merge.leave();
    for (const Value* value : ring) merge.values.push_back(*value);
    b.close_region(merge.values);
    after.add(context.pending);
  }
  merge.values = b.end();
  for (size_t i = 0; i < ring.size(); ++i)
    *ring[i] = merge.values[merge.values.size() - ring.size() + i];
  context.pending = after;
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
    for (const Object& item : tuple->items) body(item);
    return;
  }
  if (!sequence.as<Range>() && !sequence.as<Iteration>())
    wrong_kind("what a loop goes over", "a range, a tuple, tiles() or a pipeline()", sequence);
  const Iteration iteration =
      sequence.as<Range>() ? over_range(context, *sequence.as<Range>()) : *sequence.as<Iteration>();
  if (!iteration.repeats) return iteration.run({}, body);

  Merge merge(context, statement, iteration.is_pipeline);
  merge.leave();
  bool built = false;
  iteration.run({&merge.values}, [&](const Object& item) {
    built = true;
    merge.enter();
    run_time_block(context, true, [&] { body(item); });
    merge.leave();
  });
  merge.finish(!built);
}

// The condition is written twice, before the loop and at its end, and carried.
void execute_while(Context& context, const Node& statement) {
  Object test = evaluate(context, statement[0]);
  if (constant_truth(test) == false) return;
  ++context.effects;
  Value more = to_condition(context, test);
  Merge merge(context, statement);
  merge.leave();
  std::vector<Value*> extra = {&more};
  for (const ir::Variable& variable : context.ring()) extra.push_back(std::get<Value*>(variable));
  const auto all = [&] {
    std::vector<Value> values = merge.values;
    for (const Value* value : extra) values.push_back(*value);
    return values;
  };
  const auto take = [&](std::vector<Value> values) {
    for (size_t i = 0; i < extra.size(); ++i) *extra[i] = values[values.size() - extra.size() + i];
    merge.values = std::move(values);
  };
  ir::Builder& b = context.builder;
  b.begin(Opcode::While, all());
  take(b.open_region());
  const Control control{more.id, false, statement.line};
  b.close_region({&more, 1});
  take(b.open_region());
  merge.enter();
  controlled(context, control, [&] {
    run_time_block(context, true, [&] {
      execute(context, statement[1]);
      test = evaluate(context, statement[0]);
    });
  });
  if (constant_truth(test) == true) fail("this loop never ends: its condition is always true.");
  more = to_condition(context, test);
  merge.leave();
  b.close_region(all());
  take(b.end());
  merge.finish();
}

}  // namespace rocke::lang
