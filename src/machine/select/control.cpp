// Where a wave agrees on a condition, it branches. Elsewhere EXEC switches lanes off, and a value
// that control flow carries sits in VGPRs, in which the idle lanes keep theirs.
#include <algorithm>

#include "machine/select/selector.h"
#include "support/numbers.h"

namespace rocke::machine {
namespace {

using Kind = Instruction::Kind;

// A long value is carried in several registers, so that it needs no long range.
constexpr int kLongestHome = 32;

}  // namespace

// Whether a matrix product made it, perhaps inside control flow.
bool Selector::is_sum(ValueId value) const {
  const Op* op = origins_[value].op;
  if (op == nullptr) return false;
  if (op->regions.empty()) return ir::info(op->code).name.starts_with("mfma");
  const auto index = std::ranges::find(op->results, value) - op->results.begin();
  return is_sum(op->regions[op->code == ir::Opcode::While].ops.back().operands[index]);
}

// Floats are computed in VGPRs even where they are uniform.
File Selector::file_for(ValueId result, ValueId yielded) const {
  if (sums_in_agprs_ && is_sum(yielded)) return File::Agpr;
  const ir::Type type = type_of(result);
  return is_uniform(result) && (!type.is_data() || (type.is_integer() && type.count <= 4))
             ? File::Sgpr
             : File::Vgpr;
}

Operands Selector::make_home(ValueId result, File file) {
  const ir::Type type = type_of(result);
  const int bits = piece_bits(type);
  Operands home;
  for (int left = ceil_div(piece_count(type) * (bits == 1 ? 32 : bits), 32); left > 0;
       left -= kLongestHome)
    home.push_back(e_.fresh(file, std::min(left, kLongestHome)));
  return home;
}

std::vector<Operands> Selector::words(Values values) {
  std::vector<Operands> all;
  for (const ValueId value : values) all.push_back(words(value));
  return all;
}

void Selector::bind(const Homes& homes, Values values) {
  for (size_t i = 0; i < homes.size(); ++i) {
    Operands parts;
    for (const Operand& reg : homes[i]) {
      e_.claim(reg);
      for (int part = 0; part < reg.count; ++part) parts.push_back(reg.part(part));
    }
    values_[values[i]] = unpack(parts, type_of(values[i]));
  }
}

// All at once: a value that is in one of the homes is set aside before any is written.
void Selector::assign(const Homes& homes, std::vector<Operands> values) {
  if (homes.empty()) return;
  const int first = homes.front().front().id, last = homes.back().back().id;
  for (size_t i = 0; i < homes.size(); ++i) {
    for (size_t part = 0; part < values[i].size(); ++part) {
      Operand& word = values[i][part];
      const Operand own = homes[i][part / kLongestHome].part(static_cast<int>(part % kLongestHome));
      if (word.kind != Operand::Kind::Virtual || word.id < first || word.id > last || word == own)
        continue;
      const Operand aside = e_.fresh(word.file);
      e_.copy(aside, {&word, 1});
      word = aside;
    }
  }
  // A word that goes to two homes passes through the first, and so can share its register.
  for (size_t i = homes.size(); i-- > 0;) {
    if (values[i].size() != 1 || values[i][0].kind != Operand::Kind::Virtual) continue;
    const Operand first_home = homes[std::ranges::find(values, values[i]) - values.begin()][0];
    if (first_home != homes[i][0] && first_home.file == values[i][0].file) values[i] = {first_home};
  }
  for (size_t i = 0; i < homes.size(); ++i)
    for (size_t chunk = 0; chunk < homes[i].size(); ++chunk)
      e_.copy(homes[i][chunk],
              std::span(values[i]).subspan(chunk * kLongestHome, homes[i][chunk].count));
}

void Selector::select_if(const Op& op) {
  const Operand condition = pieces(op.operands[0])[0].word;
  Homes homes;
  for (size_t i = 0; i < op.results.size(); ++i)
    homes.push_back(
        make_home(op.results[i], file_for(op.results[i], op.regions[0].ops.back().operands[i])));
  const auto write = [&](const ir::Region& region) {
    e_.open(false);
    assign(homes, words(select(region)));
    return e_.close();
  };
  // Where lanes differ, an `else` that computes nothing becomes the values that the results start
  // with. Otherwise its copies stay in it, where they are easier to coalesce.
  const bool has_else =
      op.regions[1].ops.size() > 1 || (is_uniform(op.operands[0]) && !homes.empty());
  if (!has_else) assign(homes, words(select(op.regions[1])));
  const Code then = write(op.regions[0]);
  const Code otherwise = has_else ? write(op.regions[1]) : Code();
  if (is_uniform(op.operands[0])) {
    e_.push(i_.test(condition));
    e_.mark(Kind::If);
  } else {
    // The path that skips both parts is never taken, but liveness does not know that.
    for (size_t i = 0; has_else && i < homes.size(); ++i)
      for (const Operand& reg : homes[i]) e_.mark(Kind::Undefined, {reg});
    e_.mark(Kind::IfLanes, {condition});
  }
  e_.append(then);
  if (has_else) e_.mark(Kind::Else);
  e_.append(otherwise);
  e_.mark(Kind::End);
  bind(homes, op.results);
}

Selector::Homes Selector::enter_loop(const Op& op) {
  Homes homes;
  for (size_t i = 0; i < op.results.size(); ++i)
    homes.push_back(make_home(op.results[i],
                              file_for(op.results[i], op.regions.back().ops.back().operands[i])));
  assign(homes, words(Values(op.operands).last(homes.size())));
  return homes;
}

void Selector::select_for(const Op& op) {
  const ir::Region& region = op.regions[0];
  const ValueId index_value = region.arguments[0];
  const int width = bits(type_of(index_value).element);
  const bool uniform = control_of(op, variation_) != Varies::ByLane;
  const auto bound = [&](ValueId value) {
    Pair both = width == 64 ? pair(value) : Pair{low(value), number(0)};
    for (Operand* word : {&both.low, &both.high})
      if (uniform && !is_scalar(*word)) *word = e_.in_sgpr(*word);
    return both;
  };
  const Pair lower = bound(op.operands[0]), upper = bound(op.operands[1]),
             step = bound(op.operands[2]);
  const auto compare = [&](Relation relation, Pair a, Pair b) {
    return width == 64 ? i_.compare(relation, a, b) : i_.compare(relation, a.low, b.low);
  };
  const auto apply = [&](ir::Opcode binary, Pair a, Pair b) {
    return width == 64 ? i_.apply(binary, a, b) : Pair{i_.apply(binary, a.low, b.low)};
  };
  const Homes homes = enter_loop(op);
  const Operand index = e_.fresh(is_uniform(index_value) ? File::Sgpr : File::Vgpr, width / 32);
  const auto set_index = [&](Pair value) {
    e_.copy(index, index.count == 2 ? Operands{value.low, value.high} : Operands{value.low});
  };
  const bool simple = uniform && width == 32;

  e_.open(true);
  e_.claim(index);
  values_[index_value] = unpack(index, type_of(index_value));
  bind(homes, Values(region.arguments).subspan(1));
  assign(homes, words(select(region)));
  const Operand top = e_.kernel.add_label();
  if (!simple) {
    // The distance that is left decides, so an index near the largest integer cannot wrap.
    const Pair now = {index.part(0), index.part(index.count - 1)};
    const Operand more = compare(Relation::Ugt, apply(ir::Opcode::Sub, upper, now), step);
    set_index(apply(ir::Opcode::Add, now, step));
    const Operand exec = e_.kernel.exec();
    e_.op(e_.kernel.for_masks("s_and"), {uniform ? e_.fresh_mask() : exec, more, exec});
    e_.op("s_cbranch_scc1", {top});
  }
  const Code body = e_.close();

  if (simple) {
    const Operand stride = step.low.is_integer() && upper.low.is_integer() && step.low.value > 64
                               ? e_.in_sgpr(step.low)
                               : step.low;
    e_.mark(Kind::For, {index, lower.low, upper.low, stride});
  } else {
    set_index(lower);
    e_.mark(Kind::IfLanes, {compare(Relation::Lt, lower, upper)});
    e_.mark(Kind::Label, {top});
  }
  e_.append(body);
  e_.mark(Kind::End);
  bind(homes, op.results);
}

void Selector::select_while(const Op& op) {
  const bool uniform = control_of(op, variation_) != Varies::ByLane;
  const Homes homes = enter_loop(op);
  const Operand top = e_.kernel.add_label(), end = e_.kernel.add_label();
  const Operand exec = e_.kernel.exec(), saved = e_.fresh_mask();
  if (!uniform) e_.mark(Kind::Copy, {saved, exec});
  e_.open(true);
  e_.mark(Kind::Label, {top});
  bind(homes, op.regions[0].arguments);
  const Operand condition = pieces(select(op.regions[0])[0])[0].word;
  e_.push(uniform ? i_.test(condition)
                  : e_.kernel.make(e_.kernel.for_masks("s_and"), {exec, condition, exec}));
  e_.op("s_cbranch_scc0", {end});
  bind(homes, op.regions[1].arguments);
  assign(homes, words(select(op.regions[1])));
  e_.op("s_branch", {top});
  e_.append(e_.close());
  e_.mark(Kind::Label, {end});
  if (!uniform) e_.mark(Kind::Copy, {exec, saved});
  bind(homes, op.results);
}

}  // namespace rocke::machine
