#include "lang/lists.h"

#include <algorithm>

#include "lang/merge.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

ListState& changing(Context& context, const Object& list) {
  ListState* state = list_state(list);
  if (!state) fail<TypeError>("{} cannot be changed. Use a list.", describe(list));
  if (state->outer)
    fail("this list is from outside the kernel, which cannot change it. Copy it with list().");
  check_no_alias(context, *state);
  if (state->serial < context.lists_before_guard) ++context.effects;
  if (state->serial < context.lists_before_windows && context.in_windows)
    fail("a pipeline calls its function for steps ahead, so that cannot change a list.");
  state->changed = context.steps;
  return *state;
}

}  // namespace

ListState* list_state(const Object& object) {
  const auto* tuple = object.as<Tuple>();
  return tuple ? tuple->list.get() : nullptr;
}

Object make_list(Context& context, Objects items, std::optional<Key> key) {
  Tuple tuple(std::move(items));
  if (!key) key = context.next_key("list");
  tuple.list = std::make_shared<ListState>(ListState{*key, context.lists.size()});
  tuple.list->origins = {tuple.list->serial};
  return context.lists_by_key[*key] = context.lists.emplace_back(std::move(tuple));
}

Object sequence_like(Context& context, const Object& model, Objects items) {
  return list_state(model) ? make_list(context, std::move(items)) : Tuple(std::move(items));
}

void set_list_item(Context& context, const Object& list, size_t position, const Object& value) {
  const size_t serial = changing(context, list).serial;
  for (Merge* merge : context.merges)
    if (serial < merge->lists_before()) merge->carry_item(list, position);
  list.as<Tuple>()->items[position] = value;
}

void set_list_items(Context& context, const Object& list, Objects items) {
  const size_t serial = changing(context, list).serial;
  if (!context.merges.empty() && serial < context.merges.back()->lists_before())
    fail(
        "a list's length cannot change in a run-time loop or branch. Unroll the loop, or give the "
        "list its length first.");
  list.as<Tuple>()->items = Tuple(std::move(items)).items;
}

std::vector<ListState*> lists_in(const Objects& objects) {
  std::vector<ListState*> found;
  const std::function<void(const Object&)> enter = [&](const Object& each) {
    if (ListState* state = list_state(each)) found.push_back(state);
    if (const auto* tuple = each.as<Tuple>())
      for (const Object& item : tuple->items) enter(item);
  };
  for (const Object& object : objects) {
    check_size(object);
    enter(object);
  }
  return found;
}

bool may_be_one(const ListState& a, const ListState& b) {
  return &a == &b ||
         ((a.apart == 0 || a.apart != b.apart) &&
          std::ranges::any_of(a.origins, [&](size_t i) { return b.origins.contains(i); }));
}

void check_no_alias(Context& context, const ListState& list, const std::set<std::string>& dead) {
  if (!context.lists_copied || !context.list_refusal.empty()) return;
  Objects named;
  std::vector<const Frame*> frames = context.calling;
  frames.push_back(context.frame);
  const auto hold = [&](const Object& value) {
    if (value.as<Tuple>()) named.push_back(value);
    if (const auto* closure = value.as<Closure>()) {
      frames.push_back(closure->outer);
      if (closure->defaults == 0) return;
      for (const auto& [name, usual] : context.defaults[closure->defaults - 1])
        if (usual.as<Tuple>()) named.push_back(usual);
    }
  };
  std::ranges::for_each(context.iterated, hold);
  for (std::set<const Frame*> seen = {nullptr}; !frames.empty();) {
    const Frame* frame = frames.back();
    frames.pop_back();
    if (!seen.insert(frame).second) continue;
    frames.push_back(frame->outer);
    for (const auto& [name, value] : frame->variables)
      if (!name.starts_with('=') && (frame != context.frame || !dead.contains(name))) hold(value);
  }
  for (const Object& each : named)
    context.steps += static_cast<int64_t>(each.as<Tuple>()->weight) / 256;
  for (const ListState* other : lists_in(named))
    if (other != &list && may_be_one(*other, list))
      context.list_refusal = format(
          "{}: a list is changed here that another name may or may not hold, as a run-time loop "
          "or branch decides. Give one of them a copy, with list().",
          context.here());
}

}  // namespace rocke::lang
