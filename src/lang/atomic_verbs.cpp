// Atomics on the elements of a tensor or a shared buffer.
#include <algorithm>

#include "kernels/common/access.h"
#include "lang/elements.h"
#include "lang/operators.h"
#include "lang/tensors.h"
#include "lang/verbs.h"
#include "support/error.h"
#include "support/text.h"
#include "tile/atomics.h"
#include "tile/exchange.h"

namespace rocke::lang {
namespace {

using tile::Update;

struct AtomicVerb {
  std::string_view name;
  Opcode code;  // by which the order of accesses knows it
  Update update = Update::Exchange;

  bool loads() const { return code == Opcode::AtomicLoad; }
  bool stores() const { return code == Opcode::AtomicStore; }
  bool updates() const { return !loads() && !stores(); }
};

constexpr auto kAtomicVerbs = std::to_array<AtomicVerb>({
    {"atomic_add", Opcode::AtomicAdd, Update::Add},
    {"atomic_min", Opcode::AtomicSmin, Update::Min},
    {"atomic_max", Opcode::AtomicSmax, Update::Max},
    {"atomic_and", Opcode::AtomicAnd, Update::And},
    {"atomic_or", Opcode::AtomicOr, Update::Or},
    {"atomic_xor", Opcode::AtomicXor, Update::Xor},
    {"atomic_exchange", Opcode::AtomicExchange},
    {"atomic_cas", Opcode::AtomicCas, Update::CompareAndSwap},
    {"atomic_load", Opcode::AtomicLoad},
    {"atomic_store", Opcode::AtomicStore},
});

struct MemoryOrder {
  bool acquires, releases;
  bool among_workgroups;
};

MemoryOrder to_memory_order(const AtomicVerb& verb, const Object& given, const Object& scope,
                            bool is_global) {
  const std::string order = given.is_none() ? "relaxed" : to_text(given, "order");
  std::vector<std::string> orders = {"relaxed"};
  if (!verb.stores()) orders.emplace_back("acquire");
  if (!verb.loads()) orders.emplace_back("release");
  if (verb.updates()) orders.emplace_back("acq_rel");
  if (std::ranges::count(orders, order) == 0)
    fail("the order of {} is one of {}, not {}.", verb.name, join(orders), in_quotes(order));
  const std::string among =
      scope.is_none() ? is_global ? "gpu" : "workgroup" : to_text(scope, "scope");
  if (among != "workgroup" && among != "gpu")
    fail("the scope of an atomic is workgroup or gpu, not {}.", in_quotes(among));
  if (among == "gpu" && !is_global)
    fail("only its own workgroup sees a shared buffer, so the scope cannot be gpu.");
  return {order.starts_with("acq"), order == "release" || order == "acq_rel", among == "gpu"};
}

void check_atomic_type(const AtomicVerb& verb, DType dtype, const TensorForm* form) {
  const bool on_bits = verb.update == Update::Exchange || verb.update == Update::CompareAndSwap;
  const bool bitwise =
      verb.update == Update::And || verb.update == Update::Or || verb.update == Update::Xor;
  if (bitwise && is_float(dtype))
    fail<TypeError>("{} works on integers, not on {}.", verb.name, numpy_name(dtype));
  if (!on_bits && (dtype > DType::F64 || (dtype == DType::I1 && verb.update == Update::Add)))
    fail<TypeError>("{} does not work on {}, which has no arithmetic.", verb.name,
                    numpy_name(dtype));
  if (form && verb.updates() && form->width * bytes(dtype) < 4)
    fail(
        "{} changes {} within a word of 4 bytes, and here such a word may reach outside the "
        "tensor. It needs a contiguous axis, and its address, other strides and extent along that "
        "axis must be multiples of {} elements. Pad it, or use a 32-bit type.",
        verb.name, numpy_name(dtype), 4 / bytes(dtype));
}

bool names_thread_value(const Node& node) {
  constexpr auto kSources = std::to_array<std::string_view>(
      {"thread_id", "lane_id", "wave_id", "op", "registers", "from_registers"});
  return ((node.kind == Syntax::Builtin || node.kind == Syntax::Attribute) &&
          std::ranges::count(kSources, node.text) > 0) ||
         std::ranges::any_of(node.children, names_thread_value);
}

// Whether the program has no means to give two threads different scalars.
bool has_only_common_scalars(const Context& context) {
  return std::ranges::none_of(context.program.functions, names_thread_value,
                              &Program::Function::node);
}

class AtomicCall {
 public:
  // `a` is the tensor or buffer and the index, the values and the mask if any, the order and scope.
  AtomicCall(Context& context, const AtomicVerb& verb, const Objects& a)
      : context_(context),
        verb_(verb),
        view_(a[0].as<View>()),
        dtype_(view_ ? form_of(context, *view_).dtype
                     : context.buffers[a[0].as<Buffer>()->index].tile.layout.dtype),
        stored_(signless(storage_type(dtype_))),
        loaded_(view_ ? loaded_type(dtype_) : dtype_),
        order_(to_memory_order(verb, a[a.size() - 2], a.back(), view_ != nullptr)),
        elements_(context, a[0], to_list(a[1]), values_of(a),
                  verb.loads() ? Object() : a[a.size() - 3], verb.name) {}

  Object run() {
    if (context_.producing) return verb_.stores() ? Object() : elements_.withheld_result(loaded_);
    MemoryAccess access{verb_.updates() ? AccessKind::Atomic
                        : verb_.loads() ? AccessKind::Read
                                        : AccessKind::Write};
    access.atomic = verb_.code;
    // As one that is written with single ops, a wait by atomics stays as the author wrote it.
    if (!elements_.is_tile() && (verb_.loads() || order_.acquires || order_.releases))
      context_.by_hand.emplace(*context_.frame->file, context_.node->line);
    std::vector<Value> old = elements_.is_tile() ? on_tile(access)
                             : !verb_.loads() && has_only_common_scalars(context_)
                                 ? once_for_all(access)
                                 : on_element(access);
    elements_.transfer(verb_.stores() ? AccessKind::Write : AccessKind::Atomic);
    if (verb_.stores()) return {};
    for (Value& value : old) {
      if (view_) value = from_memory(value, dtype_);
      noted_->results.push_back(value.id);
    }
    return elements_.result(old, loaded_);
  }

 private:
  Objects values_of(const Objects& a) const {
    check_atomic_type(verb_, dtype_, view_ ? &form_of(context_, *view_) : nullptr);
    if (context_.in_windows)
      fail("a pipeline calls its function for steps ahead, and more than once, so it cannot {}.",
           verb_.loads() ? "use atomics" : "write");
    Objects values;
    for (size_t i = 2; i + 3 < a.size(); ++i)
      values.push_back(view_ ? for_memory(context_, *view_, a[i])
                             : for_buffer(context_, *a[0].as<Buffer>(), a[i]));
    return values;
  }

  // Within a workgroup, the barriers that keep program order do the rest.
  void fence() const {
    if (order_.among_workgroups)
      context_.fence();
    else
      context_.builder.op(Opcode::Fence);
  }

  void begin(const MemoryAccess& access) {
    elements_.distribute();
    if (order_.releases) fence();
    noted_ = &elements_.note(access);
    // The rest of the word is written too.
    if (verb_.updates() && bytes(stored_) < 4) noted_->points.clear();
  }

  Value issue(int slot, int count) const {
    ir::Builder& b = context_.builder;
    const Value pointer = elements_.pointer(slot);
    if (verb_.loads())
      return bitcast(b.op(Opcode::AtomicLoad, {pointer}, {}, bits_type(stored_)), stored_);
    const bool compares = verb_.update == Update::CompareAndSwap;
    std::vector<Value> parts;
    for (int i = 0; i < count; ++i) parts.push_back(elements_.value(slot + i, compares ? 1 : 0));
    const Value value = ir::pack(parts);
    if (verb_.stores())
      return b.op(Opcode::AtomicStore, {pointer, bitcast(value, bits_type(stored_))});
    if (count == 4) return b.op(ir::opcode("global_add"), {pointer, value}, {0});
    const tile::Updated updated =
        update_atomically(verb_.update, pointer, value, is_unsigned(dtype_),
                          compares ? elements_.value(slot, 0) : Value());
    if (!elements_.is_tile())
      for (const Value each : updated.issued) context_.scalar_atomics.insert(each.id);
    return updated.old;
  }

  std::vector<Value> issue_all(bool gives, int width = 1, Value active = {}) const {
    return elements_.where_inside([this](int slot, int count) { return issue(slot, count); },
                                  gives ? std::optional(stored_) : std::nullopt, width, active);
  }

  // The first thread acts, and the barriers that hand on the old value also hand on the order.
  Value issue_for_all() const {
    return read_for_all(context_, stored_, [&] {
      const Value value = issue_all(true)[0];
      if (order_.acquires) context_.builder.op(Opcode::Fence);
      return value;
    });
  }

  // It is noted as every thread's access, so it is in order with all that the workgroup does.
  std::vector<Value> once_for_all(MemoryAccess access) {
    if (verb_.updates() && !order_.acquires) access.key = context_.next_key("atomic");
    begin(access);
    if (verb_.updates() && !(access.key && context_.inferences.own_reads.contains(*access.key)))
      return {issue_for_all()};
    issue_all(false, 1, equal(context_.team().thread(), 0));
    return {context_.builder.op(Opcode::Undefined, {}, {}, stored_)};
  }

  std::vector<Value> on_element(MemoryAccess access) {
    if (verb_.loads() && !context_.stage && !(view_ && view_->sliced))
      access.key = context_.next_key("atomic");
    begin(access);
    if (access.key && !context_.inferences.own_reads.contains(*access.key))
      return {issue_for_all()};
    std::vector<Value> old = issue_all(!verb_.stores());
    for (const Value value : old) context_.own_values.insert(value.id);
    if (order_.acquires) fence();
    return old;
  }

  // The most elements that one instruction may update.
  int widest(bool gives) const {
    if (verb_.update != Update::Add || !is_float(dtype_)) return 1;
    if (bits(dtype_) == 16) return 2;
    const bool vectors = view_ && !gives && context_.target().has(Feature::VectorAtomics);
    return dtype_ == DType::F32 && vectors ? 4 : 1;
  }

  // Gives neighbouring elements to neighbouring lanes, and tells how many a lane updates at once.
  int coalesce(const Elements::Runs& runs, bool gives) {
    const tile::Team& team = context_.team();
    const int most = widest(gives);
    const int width = runs.width >= most && elements_.shape()[runs.axis] % most == 0 ? most : 1;
    Layout spread = Layout::spread(elements_.shape(), runs.axis, width, team.threads());
    // Extents that share few factors with the number of threads would leave most of them idle.
    if (tile::has_copies(spread))
      if (const Layout usual = usual_layout(context_, elements_.shape(), stored_, runs.axis);
          usual.slot_count() < spread.slot_count())
        spread = usual;
    Tile tile = Tile::filled(spread, context_.builder.integer(0), 1);
    TiedLayout own;
    if (const Block* leader = elements_.leader()) {
      own = layout_of(*leader);
      if (leader->priority == LayoutPriority::Any)
        prefer(context_, leader->tie, spread, kCostOfScatteredStore);
      tile = in_registers(context_, *leader).held;
      // Where some waves hold the whole tile, the others may be elsewhere.
      const bool all_come = context_.run_time_depth == 0 || tile.layout().threads().back().step > 0;
      if (view_ && verb_.updates())
        tile =
            relayout(team, tile,
                     layout_for_atomics(team, tile, runs.axis, width, all_come && !context_.stage));
    }
    const int run = tile.layout().run_length(runs.axis, width) == width ? width : 1;
    elements_.follow(
        following(own, tile.rearranged(tile.layout().with_runs_first(runs.axis, run), 1), 2));
    return run;
  }

  std::vector<Value> on_tile(MemoryAccess access) {
    if (view_) ++context_.tensors[view_->tensor].tile_accesses;
    const Key key = context_.next_key("atomic");
    const bool gives = verb_.loads() || context_.inferences.used_old_values.contains(key);
    const std::optional<Elements::Runs> runs = elements_.runs();
    const int width = runs ? coalesce(*runs, gives) : 1;
    begin(access);
    const tile::Team& team = context_.team();
    const Layout& layout = elements_.layout();
    // Threads that hold copies of an element must not all act on it.
    const bool shared = tile::has_copies(layout) && !verb_.stores();
    // An old value that nothing uses is dead code, unless it takes barriers or narrower adds.
    const bool omits = !gives && (shared || width == 4);
    std::vector<Value> old = issue_all(!omits && !verb_.stores(), width,
                                       shared ? holds_first_copy(team, layout) : Value());
    if (order_.acquires) fence();
    if (omits) {
      noted_->key = key;
      return std::vector(elements_.slots(),
                         context_.builder.op(Opcode::Undefined, {}, {}, stored_));
    }
    return shared ? from_first_copies(team, {layout, old}).chunks() : old;
  }

  Context& context_;
  const AtomicVerb& verb_;
  const View* view_;
  DType dtype_, stored_, loaded_;
  MemoryOrder order_;
  Elements elements_;
  MemoryAccess* noted_ = nullptr;
};

}  // namespace

Verbs atomic_verbs() {
  Verbs verbs;
  for (const AtomicVerb& verb : kAtomicVerbs) {
    const std::string_view values = verb.loads()                     ? ""
                                    : verb.code == Opcode::AtomicCas ? "expected, value, mask?, "
                                                                     : "value, mask?, ";
    for (const std::string_view owner : {"Tensor", "Shared"})
      verbs.push_back({format("{}.{}(self, index, {}order?, scope?)", owner, verb.name, values),
                       [&verb](Context& context, const Objects& a) {
                         return AtomicCall(context, verb, a).run();
                       }});
  }
  return verbs;
}

}  // namespace rocke::lang
