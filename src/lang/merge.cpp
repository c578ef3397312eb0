#include "lang/merge.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "lang/operators.h"
#include "lang/wide.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

// What a loop knows of a multiple falls by one run at a time.
constexpr int kMostCarriedMultiple = 16;

// With each name, whether only its items are assigned.
void find_targets(const Node& target, bool item, std::map<std::string, bool>& names) {
  if (target.kind == Syntax::Name) names.emplace(target.text, item).first->second &= item;
  if (target.kind == Syntax::Index) find_targets(target[0], true, names);
  if (target.kind == Syntax::Tuple || target.kind == Syntax::List || target.kind == Syntax::Star)
    for (const Node& part : target.children) find_targets(part, item, names);
}

void find_assigned(const Node& node, std::map<std::string, bool>& names) {
  if (node.kind == Syntax::Assign || node.kind == Syntax::Update || node.kind == Syntax::For)
    find_targets(node[0], false, names);
  if (node.kind <= Syntax::While)
    for (const Node& inner : node.children) find_assigned(inner, names);
}

std::optional<Form> carried_form(const Object& value) {
  if (value.is_none()) return Form{Form::Kind::None};
  if (const auto* tuple = value.as<Tuple>()) {
    Form form{.kind = Form::Kind::Tuple, .list = tuple->list != nullptr};
    for (const Object& item : tuple->items) {
      const std::optional<Form> part = carried_form(item);
      if (!part) return std::nullopt;
      form.parts.push_back(*part);
    }
    return form;
  }
  // An integer has all its digits too.
  const bool python = is_python_float(value) || is_number(value);
  const bool from_parameter = value.wide() && value.wide()->from_parameter;
  if (const auto* block = value.as<Block>())
    return Form{.kind = Form::Kind::Tile,
                .type = block->dtype,
                .shape = block->shape,
                .rank = block->rank,
                .python = python,
                .from_parameter = from_parameter};
  if (const auto* known = value.as<Dynamic>()) {
    ir::Type type = known->value.type();
    if (known->is_unsigned) type.element = dtype_of(value, "it");
    return Form{.kind = Form::Kind::Scalar,
                .type = type,
                .multiple = std::min(known->multiple, kMostCarriedMultiple),
                .natural = known->natural,
                .python = python,
                .from_parameter = from_parameter};
  }
  if (const auto* whole = value.as<int64_t>())
    return Form{.type = dtype_of(value, "it"),
                .multiple = std::min(multiple_of(*whole), kMostCarriedMultiple),
                .natural = *whole >= 0,
                .python = true};
  if (value.as<double>() || value.as<bool>())
    return Form{.type = dtype_of(value, "it"), .python = true};
  return std::nullopt;
}

std::optional<Form> unify(Form a, Form b) {
  if (a.kind < b.kind) std::swap(a, b);
  if (a.kind >= Form::Kind::Tuple) {
    if (b.kind != a.kind || a.parts.size() != b.parts.size()) return std::nullopt;
    for (size_t i = 0; i < a.parts.size(); ++i) {
      const std::optional<Form> part = unify(a.parts[i], b.parts[i]);
      if (!part) return std::nullopt;
      a.parts[i] = *part;
    }
    a.list |= b.list;
    return a;
  }
  if (a.kind == Form::Kind::Constant) a.type = std::max(a.type.element, b.type.element);
  const bool adapts = b.kind == Form::Kind::Constant && a.type.is_data() && a.type.count == 1 &&
                      (is_float(a.type.element) ||
                       (b.type.is_integer() && (a.type != DType::I1 || b.type == DType::I1)));
  if ((a.type != b.type && !adapts) ||
      (b.kind == Form::Kind::Tile && (a.shape != b.shape || a.rank != b.rank)))
    return std::nullopt;
  a.multiple = std::min(a.multiple, b.multiple);
  a.natural &= b.natural;
  a.python &= b.python;
  a.from_parameter |= b.from_parameter;
  return a;
}

bool same_types(const Form& a, const Form& b) {
  return (a.kind == Form::Kind::None) == (b.kind == Form::Kind::None) && a.type == b.type &&
         a.shape == b.shape && a.rank == b.rank && std::ranges::equal(a.parts, b.parts, same_types);
}

bool same_facts(const Form& a, const Form& b) {
  return a.multiple == b.multiple && a.natural == b.natural && a.list == b.list &&
         std::ranges::equal(a.parts, b.parts, same_facts);
}

bool same_python_floats(const Form& a, const Form& b) {
  return (a.type != DType::F32 || (a.python == b.python && a.from_parameter == b.from_parameter)) &&
         std::ranges::equal(a.parts, b.parts, same_python_floats);
}

void forget_facts(Form& form) {
  form.multiple = 1;
  form.natural = false;
  for (Form& part : form.parts) forget_facts(part);
}

// Calls `visit` for each of the object's scalars, with the part of the form that stands for it.
void each_scalar(Form& form, const Object& object,
                 const std::function<void(Form&, ir::ValueId)>& visit) {
  if (const auto* scalar = object.as<Dynamic>()) return visit(form, scalar->value.id);
  const auto* tuple = object.as<Tuple>();
  for (size_t i = 0; tuple && tuple->items.size() == form.parts.size() && i < form.parts.size();
       ++i)
    each_scalar(form.parts[i], tuple->items[i], visit);
}

// An object of that form, whose numbers and tiles come from `make`, in order.
Object assembled(const Form& form, const std::function<Object(const Form&)>& make) {
  if (form.kind == Form::Kind::None) return {};
  if (form.kind != Form::Kind::Tuple) return make(form);
  Objects items;
  for (const Form& part : form.parts) items.push_back(assembled(part, make));
  return Tuple(std::move(items));
}

const Form* form_in(const std::optional<std::variant<Form, Missing>>& held) {
  return held ? std::get_if<Form>(&*held) : nullptr;
}

}  // namespace

Merge::Merge(Context& context, const Node& statement, bool keeps_running)
    : context_(context),
      statement_(statement),
      keeps_running_(keeps_running),
      lists_before_(context.lists.size()),
      first_step_(context.steps) {
  context.at(statement);
  key_ = context.next_key();
  std::map<std::string, bool> names;
  find_assigned(statement, names);
  for (const auto& [name, only_items] : names) {
    const auto held = context.frame->variables.find(name);
    // In revision 1, to assign an item is to assign the name.
    if (only_items && (context.program.revision > 1 || held == context.frame->variables.end() ||
                       !held->second.as<Tuple>()))
      continue;
    add(name).initial = held == context.frame->variables.end() ? Missing{} : held->second;
  }
  if (statement.kind == Syntax::If) find_assigned(statement[2], assigned_otherwise_);
  std::set<std::pair<size_t, size_t>> items;
  for (const auto& [list, position] : context.inferences.merged_items[key_])
    if (const auto found = context.lists_by_key.find(list);
        found != context.lists_by_key.end() && position < found->second.as<Tuple>()->items.size())
      items.emplace(list_state(found->second)->serial, position);
  for (const auto& [serial, position] : items) add_item(context.lists[serial], position);
  inner_merges_ = context.merges_met.size();
  context.merges.push_back(this);
}

Merge::~Merge() { std::erase(context_.merges, this); }

Merge::Variable& Merge::add(const std::string& name) {
  const Key key{key_.node, key_.occurrence, key_.producing, name};
  Variable& variable = variables_.emplace_back(Variable{name, key});
  if (const auto inferred = context_.inferences.merges.find(key);
      inferred != context_.inferences.merges.end() && !is_kept(variable)) {
    if (auto* form = std::get_if<Form>(&inferred->second);
        form && context_.inferences.runs_for_types >= kMostRunsForFacts)
      forget_facts(*form);
    variable.carried = variable.found = inferred->second;
  }
  context_.merges_met.push_back(key);
  return variable;
}

Merge::Variable& Merge::add_item(const Object& list, size_t position) {
  const Key& made = list_state(list)->key;
  const std::string name = format("{} {} {} [{}]", static_cast<const void*>(made.node),
                                  made.occurrence, made.part, position);
  Variable& variable = add(name);
  variable.list = list;
  variable.position = position;
  variable.initial = place_of(variable);
  return variable;
}

void Merge::carry_item(const Object& list, size_t position) {
  if (std::ranges::any_of(variables_, [&](const Variable& each) {
        return list_state(each.list) == list_state(list) && each.position == position;
      }))
    return;
  context_.inferences.merged_items[key_].emplace(list_state(list)->key, position);
  context_.request_rerun(Rerun::Lists);
  Variable& variable = add_item(list, position);
  variable.carried.reset();
  if (paths_ > 0) variable.found = unified(variable, variable.initial);
}

void Merge::restore_items() {
  for (const Variable& variable : variables_)
    if (!variable.list.is_none()) place_of(variable) = variable.initial;
}

Object& Merge::place_of(const Variable& variable) const {
  if (const auto* list = variable.list.as<Tuple>()) return list->items[variable.position];
  return context_.frame->variables.try_emplace(variable.name, Missing{}).first->second;
}

bool Merge::is_kept(const Variable& variable) const {
  return context_.inferences.kept_lists.contains(variable.key);
}

// What each variable's copy of a list may be, after this path.
void Merge::note_lists() {
  const auto changed = [&](const ListState* list) { return list->changed > first_step_; };
  std::set<std::string> dead;
  std::vector<ListState*> all;
  for (const Variable& variable : variables_)
    if (!form_in(variable.found)) dead.insert(variable.name);
  for (Variable& variable : variables_) {
    variable.held.push_back(list_state(place_of(variable)));
    if (dead.contains(variable.name)) continue;
    const std::vector<ListState*> lists = lists_in({place_of(variable)});
    for (ListState* list : lists) {
      variable.origins.insert(list->origins.begin(), list->origins.end());
      lists_apart_ &=
          std::ranges::none_of(all, [&](auto* other) { return may_be_one(*list, *other); });
      all.push_back(list);
    }
    context_.steps += std::ssize(lists) * std::ssize(all) / 256;
    if (variable.copies.empty()) continue;
    // The body was built for what the loop starts with, and will now also get these.
    if (std::ranges::none_of(variable.copies, changed) && std::ranges::none_of(lists, changed))
      continue;
    std::set<std::string> others = dead;
    for (const Variable& each : variables_) others.insert(each.name);
    for (const ListState* list : lists)
      if (std::ranges::count(variable.copies, list) == 0)
        check_no_alias(context_, {.origins = list->origins}, others);
  }
  if (!lists_apart_ && std::ranges::any_of(variables_, [&](const Variable& each) {
        return std::ranges::any_of(each.copies, changed);
      }))
    for (const ListState* list : all) check_no_alias(context_, {.origins = list->origins}, dead);
}

// The tuples in `value` that stand for lists, as new lists.
Object Merge::with_lists(Variable& variable, const Form& form, const Object& value) {
  if (form.kind != Form::Kind::Tuple) return value;
  Objects items;
  for (size_t i = 0; i < form.parts.size(); ++i)
    items.push_back(with_lists(variable, form.parts[i], value.as<Tuple>()->items[i]));
  if (!form.list) return Tuple(std::move(items));
  Key key = variable.key;
  key.part += format(" copy {} {}", paths_, variable.copies.size());
  Object list = make_list(context_, std::move(items), key);
  ListState& state = *variable.copies.emplace_back(list_state(list));
  state.origins.insert(variable.origins.begin(), variable.origins.end());
  state.apart = lists_apart_ ? first_step_ * 4 + paths_ : 0;
  context_.lists_copied = true;
  return list;
}

bool Merge::is_wide(const Variable& variable, const Form& form) const {
  return form.python && form.type == DType::F32 &&
         context_.inferences.wide_merges.contains(variable.key);
}

// A Python float is carried as an f64 once something has asked for its digits.
Object Merge::with_digits(const Variable& variable, const Form& form, const Object& carried) const {
  if (!form.python || form.type != DType::F32) return carried;
  const auto make = [&context = context_, key = variable.key, carried] {
    if (context.inferences.wide_merges.insert(key).second) context.request_rerun(Rerun::Digits);
    return converted(context, carried, DType::F64);
  };
  return converted(context_, carried, DType::F32)
      .with(std::make_shared<Object::Wide>(Object::Wide{make, 1, form.from_parameter}));
}

std::variant<Form, Missing> Merge::unified(Variable& variable, const Object& value) const {
  const std::string place = format(
      "the {} on line {}", statement_.kind == Syntax::If ? "branch" : "loop", statement_.line);
  if (variable.found && !form_in(variable.found)) return *variable.found;
  if (const auto* missing = value.as<Missing>(); missing && !missing->why.empty()) return *missing;
  if (value.as<Missing>())
    return Missing{
        format("has no value unless {} gives it one. Give it a value before that.", place)};
  if (variable.first_seen.empty()) variable.first_seen = describe(value);
  check_size(value);
  std::optional<Form> form = carried_form(value);
  if (!form)
    return Missing{
        format("is {}, which {} cannot choose at run time. Only numbers, tiles and tuples of them "
               "can change there.",
               describe(value), place)};
  if (const Form* earlier = form_in(variable.found)) form = unify(*earlier, *form);
  if (form) return *form;
  return Missing{
      format("is {} on one path through {}, but {} on another. Give it one type and shape.",
             variable.first_seen, place, describe(value))};
}

// What to carry, after the first path, if no run has seen them all. A loop carries what it starts
// with. A branch's second side leaves a variable as it was, or is taken to give it the same type.
std::optional<std::variant<Form, Missing>> Merge::guessed(const Variable& variable) const {
  if (statement_.kind != Syntax::If || assigned_otherwise_.contains(variable.name))
    return variable.found;
  Variable copy = variable;
  return unified(copy, variable.initial);
}

Tile Merge::flatten_tile(Variable& variable, const Form& form, const Object& value, size_t index) {
  const DType dtype = form.type.element;
  const Block block =
      value.as<Block>()
          ? *value.as<Block>()
          : filled(form.shape, form.rank, converted(context_, value, dtype).as<Dynamic>()->value);
  LayoutChoices& choices = context_.inferences.layouts;
  const bool first = index == variable.leaves.size();
  if (first) {
    Key key = variable.key;
    key.part += format(" {}", index);
    const CarriedChunks chunks = choices.chunks[key];
    variable.leaves.push_back({open_site(context_, key, first_layout(context_, block)), chunks});
  }
  Leaf& leaf = variable.leaves[index];
  const TiedLayout layout = layout_of_site(context_, leaf.site);
  // Moving a product's registers would stop it.
  const bool untouched = leaf.chunks.running && block.running && block.held.layout() == layout &&
                         block.held.width() == leaf.chunks.width;
  if (untouched) ask_for(context_, block, layout);
  const Tile tile = untouched ? block.held : in_layout(context_, block, layout);
  if (first)
    leaf.chunks.width = std::gcd(std::max(leaf.chunks.width, tile.width()), layout.slot_count());
  leaf.given.width = std::max(leaf.given.width, (block.make ? tile : block.held).width());
  leaf.given.running |= keeps_running_ && block.running;
  if (!block.make && block.priority > leaf.priority) {
    leaf.priority = block.priority;
    if (block.priority == LayoutPriority::Fixed && block.shape == form.shape)
      leaf.foreseen = block.held.layout();
  }
  if (!first && !choices.are_final) {
    const CarriedChunks wanted = {std::max(leaf.chunks.width, leaf.given.width),
                                  leaf.given.running};
    const CarriedChunks before =
        std::exchange(choices.chunks[context_.sites[leaf.site].key], wanted);
    context_.is_sketch |= wanted != leaf.chunks && wanted != before;
  }
  return tile.rearranged(layout, leaf.chunks.width);
}

void Merge::flatten(Variable& variable, const Form& form, const Object& value, size_t& leaf) {
  if (form.kind == Form::Kind::None) return;
  if (form.kind == Form::Kind::Tuple) {
    for (size_t i = 0; i < form.parts.size(); ++i)
      flatten(variable, form.parts[i], value.as<Tuple>()->items[i], leaf);
  } else if (is_wide(variable, form)) {
    Form wide = form;
    wide.type = DType::F64;
    flatten(variable, wide, converted(context_, value, DType::F64), leaf);
  } else if (form.kind != Form::Kind::Tile) {
    values.push_back((value.as<Dynamic>() ? value : converted(context_, value, form.type.element))
                         .as<Dynamic>()
                         ->value);
  } else if (!context_.producing) {
    const Tile tile = flatten_tile(variable, form, value, leaf++);
    values.insert(values.end(), tile.chunks().begin(), tile.chunks().end());
  }
}

Block Merge::rebuild_tile(const Leaf& leaf, const Form& form, size_t& next) const {
  const TiedLayout layout = layout_of_site(context_, leaf.site);
  const auto chunks = std::span(values).subspan(next, layout.slot_count() / leaf.chunks.width);
  next += chunks.size();
  for (const Value chunk : chunks) context_.carried_tiles.insert(chunk.id);
  Block block = following(layout, {layout, {chunks.begin(), chunks.end()}}, form.rank);
  // Python floats may be carried as f64.
  block.dtype = is_float(form.type.element) ? chunks[0].type().element : form.type.element;
  block.priority = leaf.priority;
  block.running = leaf.chunks.running;
  // What follows may choose its instructions by this tile's layout, so it is shown the likely one.
  const Layout& likely = leaf.foreseen ? *leaf.foreseen : layout;
  const int width = std::gcd(std::max(leaf.chunks.width, leaf.given.width), likely.slot_count());
  if (paths_ > 1 && !context_.inferences.layouts.are_final &&
      (likely != layout || width != leaf.chunks.width)) {
    block.held = Tile::filled(likely, block.held.slots(0, 1), width);
    block.running = false;
    context_.is_sketch = true;
  }
  return block;
}

Object Merge::rebuild(const Variable& variable, const Form& whole, size_t& next) const {
  size_t leaf = 0;
  return assembled(whole, [&](const Form& form) {
    if (form.kind != Form::Kind::Tile)
      return with_digits(
          variable, form,
          with_sign(Dynamic{values.at(next++), form.multiple, form.natural}, form.type.element));
    if (context_.producing) return stand_in(form, true);
    return with_digits(variable, form, rebuild_tile(variable.leaves.at(leaf++), form, next));
  });
}

Object Merge::stand_in(const Form& whole, bool withhold) const {
  ir::Builder& b = context_.builder;
  return assembled(whole, [&](const Form& form) -> Object {
    ir::Type type = form.type;
    type.element = signless(type.element);
    // A parameter can have any type, and no kernel with such a stand-in is kept.
    const Value value = withhold ? context_.withheld(type)
                        : type.is_data()
                            ? b.zero(type)
                            : b.parameter(format("stand-in {}", b.definition().types.size()), type);
    return with_sign(form.kind == Form::Kind::Tile ? Object(filled(form.shape, form.rank, value))
                                                   : Dynamic{value, form.multiple, form.natural},
                     form.type.element);
  });
}

void Merge::leave() {
  context_.at(statement_);
  values.clear();
  for (Variable& variable : variables_) {
    if (is_kept(variable)) continue;
    const Object value = variable.left = place_of(variable);
    const bool first = variable.first_seen.empty() && !variable.found;
    variable.found = unified(variable, value);
    if (first) variable.carried = guessed(variable);
    const Form* carried = form_in(variable.carried);
    if (!carried) continue;
    const Form* found = form_in(variable.found);
    size_t leaf = 0;
    flatten(variable, *carried,
            found && same_types(*found, *carried) ? value : stand_in(*carried, false), leaf);
  }
  note_lists();
  ++paths_;
}

void Merge::enter() {
  size_t next = 0;
  for (Variable& variable : variables_) {
    variable.copies.clear();
    if (const Form* form = form_in(variable.carried)) {
      variable.entered = rebuild(variable, *form, next);
      place_of(variable) = with_lists(variable, *form, variable.entered);
    } else if (variable.carried) {
      place_of(variable) = std::get<Missing>(*variable.carried);
    }
  }
}

// Where a round only moves one variable to another, as along a delay line, that one will get all
// that the first has got. This shows it without a run for each.
void Merge::follow_moves() {
  std::map<ir::ValueId, const Form*> sources;
  std::multimap<ir::ValueId, Form*> moves;
  for (Variable& variable : variables_) {
    Form* form = variable.found ? std::get_if<Form>(&*variable.found) : nullptr;
    if (!form) continue;
    each_scalar(*form, variable.entered, [&](Form& part, ir::ValueId id) { sources[id] = &part; });
    each_scalar(*form, variable.left,
                [&](Form& part, ir::ValueId id) { moves.emplace(id, &part); });
  }
  for (bool changed = true; std::exchange(changed, false);) {
    for (const auto& [id, to] : moves) {
      const auto from = sources.find(id);
      const auto both = from == sources.end() ? std::nullopt : unify(*to, *from->second);
      if (both) changed |= std::exchange(*to, *both) != *both;
    }
  }
}

void Merge::finish(bool withhold) {
  context_.at(statement_);
  if (statement_.kind != Syntax::If) follow_moves();
  std::erase(context_.merges, this);
  for (const Variable& variable : variables_) {
    const ListState* start = variable.copies.empty() ? nullptr : variable.copies.back();
    const bool same =
        variable.held.size() == 2 && variable.held[0] &&
        (variable.held[1] == variable.held[0] || (start && variable.held[1] == start));
    if (same && !is_kept(variable)) context_.keepable_lists.insert(variable.key);
    if (!same && !withhold && is_kept(variable)) {
      context_.inferences.kept_lists.erase(variable.key);
      throw Restart{Rerun::Lists};
    }
  }
  for (Variable& variable : variables_) {
    const Form *carried = form_in(variable.carried), *found = form_in(variable.found);
    if (!carried || !found || !same_types(*carried, *found)) continue;
    // A loop's body has counted on the facts. The sides of a branch have not.
    const bool repeats = statement_.kind != Syntax::If;
    const bool wide = context_.inferences.wide_merges.contains(variable.key);
    const bool same_floats = same_python_floats(*carried, *found);
    if ((repeats && !same_facts(*carried, *found)) || (wide && !same_floats))
      context_.request_rerun(Rerun::Types);
    context_.mistook_floats |= repeats && !same_floats;
    if (!wide || same_floats) variable.carried = variable.found;
  }
  enter();
  bool retyped = false;
  for (Variable& variable : variables_) {
    if (is_kept(variable)) continue;
    const Form* carried = form_in(variable.carried);
    const Form* found = form_in(variable.found);
    Object& held = place_of(variable);
    if (variable.found && (found || carried))
      context_.inferences.merges[variable.key] = *variable.found;
    if (!found) held = std::get<Missing>(variable.found.value_or(Missing()));
    const bool right = carried && found ? same_types(*carried, *found) : carried == found;
    variable.copies.clear();
    if (found && (withhold || !right))
      held = with_lists(variable, *found, stand_in(*found, withhold));
    retyped |= !right;
    if (!right) context_.request_rerun(Rerun::Types);
  }
  // What was inferred inside a loop stood on the wrong types.
  if (retyped && statement_.kind != Syntax::If)
    for (size_t i = inner_merges_; i < context_.merges_met.size(); ++i)
      context_.inferences.merges.erase(context_.merges_met[i]);
}

}  // namespace rocke::lang
