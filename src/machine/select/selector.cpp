#include "machine/select/selector.h"

#include <algorithm>

#include "support/numbers.h"

namespace rocke::machine {

using enum ir::Opcode;

namespace {

// With this many sums, one wave's 256 VGPRs leave too few for the operands.
constexpr int kSumsForAgprs = 192;

}  // namespace

int piece_bits(ir::Type type) { return type.is_data() ? std::min(bits(type.element), 32) : 32; }

int piece_count(ir::Type type) {
  if (type.is_data()) return type.count * ceil_div(bits(type.element), 32);
  return type.space == ir::Space::Lds ? 1 : type.space == ir::Space::Global ? 2 : 4;
}

Selector::Selector(const ir::KernelDef& source, Builder& builder)
    : source_(source),
      e_(builder),
      i_(e_),
      variation_(find_variation(source)),
      origins_(source.types.size()),
      values_(source.types.size()) {
  for (size_t i = 0; i < source.body.arguments.size(); ++i) {
    const ir::Type type = type_of(source.body.arguments[i]);
    builder.parameter(source.parameter_names[i],
                      type.space == ir::Space::Global ? Builder::kPointer : bytes(type.element));
  }
  lds_ = static_cast<int16_t>(builder.lds("lds", source.lds_bytes));
  incoming_ = static_cast<int16_t>(builder.lds("incoming", 0));
  for (LdsBuffer& buffer : e_.kernel.buffers) buffer.address = 0;
  e_.kernel.arrays = source.arrays;
}

void Selector::run() {
  survey(source_.body);
  select(source_.body);
  e_.op("s_endpgm");
  e_.kernel.code = std::move(e_.code());
}

void Selector::survey(const ir::Region& region) {
  for (const Op& op : region.ops) {
    for (const ValueId operand : op.operands) {
      Origin& origin = origins_[operand];
      origin.used_in = origin.uses++ == 0 || origin.used_in == &region ? &region : nullptr;
    }
    if (op.code == If && is_uniform(op.operands[0])) branches_[op.regions.data()].parent = &region;
    for (const ValueId value : op.results) origins_[value] = {&op, &region};
    for (const ir::Region& inner : op.regions) survey(inner);
    if (op.code != For || e_.kernel.vector_budget() <= e_.kernel.budget(File::Vgpr)) continue;
    int sums = 0;
    for (const ValueId value : op.results) sums += is_sum(value) ? piece_count(type_of(value)) : 0;
    sums_in_agprs_ =
        sums_in_agprs_ || (sums >= kSumsForAgprs && sums <= e_.kernel.budget(File::Agpr));
  }
}

Selector::Values Selector::select(const ir::Region& region) {
  if (const auto own = branches_.find(&region); own != branches_.end())
    for (const Op* op : own->second.waiting) select(*op);
  for (const Op& op : region.ops) {
    if (op.code == Yield) return op.operands;
    const bool pure = ir::info(op.code).effect == ir::Effect::Pure && !op.operands.empty();
    const auto branch = pure ? branches_.find(origins_[op.results[0]].used_in) : branches_.end();
    if (branch != branches_.end() && branch->second.parent == &region)
      branch->second.waiting.push_back(&op);
    else
      select(op);
  }
  return {};
}

void Selector::select(const Op& op) {
  memory_changed_ = memory_changed_ || (op.code != If && may_change_memory(op));
  const size_t before = e_.code().size();
  if (!(select_structure(op) || select_integer(op) || select_float(op) || select_conversion(op) ||
        select_memory(op) || select_ordering(op) || select_input(op) || select_cross_lane(op) ||
        select_product(op)))
    unsupported(op);
  if (op.array == ir::kNoArray || op.array > INT16_MAX) return;
  for (Instruction& made : std::span(e_.code()).subspan(before))
    if (made.touches_lds()) made.array = static_cast<int16_t>(op.array);
}

void Selector::unsupported(const Op& op) const {
  const auto show = [&](Values values) {
    return join(values, ", ", [&](ValueId value) { return to_string(type_of(value)); });
  };
  const std::string place =
      op.location.line == 0
          ? ""
          : format(" at {}:{}", source_.files[op.location.file], op.location.line);
  refuse(0, "it has no instructions for {}({}){}{}{}.", ir::info(op.code).name, show(op.operands),
         op.results.empty() ? "" : " -> ", show(op.results), place);
}

const ir::Op* Selector::made_by(ValueId value, ir::Opcode code) const {
  const Op* op = origins_[value].op;
  return op != nullptr && op->code == code ? op : nullptr;
}

const ir::Op* Selector::made_only_for(const Op& user, ValueId value, ir::Opcode code) const {
  const Origin& origin = origins_[value];
  return origin.uses == 1 && origin.region == origins_[user.results[0]].region
             ? made_by(value, code)
             : nullptr;
}

// A parameter is loaded when it is first needed, which spares SGPRs until then.
const Pieces& Selector::pieces(ValueId value) {
  if (!values_[value].empty()) return values_[value];
  const auto& parameters = source_.body.arguments;
  const auto index = static_cast<size_t>(std::ranges::find(parameters, value) - parameters.begin());
  ensure(index < parameters.size(), "a value is used before it is selected");
  const ir::Type type = type_of(value);
  const Operand reg = e_.fresh(File::Sgpr, piece_count(type));
  e_.build([&](Builder& b) { b.argument(reg, static_cast<int>(index)); }, true);
  return values_[value] = unpack(reg, type);
}

Operand Selector::low(ValueId value, size_t element) {
  const Piece& piece = pieces(value)[element];
  return i_.apply(Lshr, piece.word, piece.shift);
}

Pair Selector::pair(ValueId value, size_t element) {
  const Pieces& all = pieces(value);
  return {all[2 * element].word, all[2 * element + 1].word};
}

Operands Selector::words(ValueId value) { return pack(pieces(value), piece_bits(type_of(value))); }

Operands Selector::pack(std::span<const Piece> pieces, int bits) {
  Operands packed;
  if (bits == 1 || bits == 32) {
    for (const Piece& piece : pieces)
      packed.push_back(bits == 1 ? i_.select(piece.word, number(1), number(0)) : piece.word);
    return packed;
  }
  // One permutation makes a word of bytes from two VGPRs.
  if (bits == 8 && pieces.size() > 4) {
    for (size_t i = 0; i < pieces.size(); i += 4)
      packed.push_back(pack(pieces.subspan(i, std::min<size_t>(4, pieces.size() - i)), 8)[0]);
    return packed;
  }
  if (bits == 8 && pieces.size() == 4) {
    const Operand low = pieces[0].word, high = pieces[3].word;
    int64_t selector = 0;
    bool from_two = low.in(File::Vgpr) && high.in(File::Vgpr);
    for (const int i : {0, 1, 2, 3}) {
      from_two = from_two && (pieces[i].word == low || pieces[i].word == high);
      selector |= int64_t{pieces[i].shift / 8 + (pieces[i].word == low ? 0 : 4)} << 8 * i;
    }
    if (from_two && selector == 0x03020100) return {low};
    if (from_two) return {e_.vector("v_perm_b32", {high, low, number(selector)})};
  }
  // Neighbours join into pieces of twice the width.
  Pieces wider;
  for (size_t i = 0; i < pieces.size(); i += 2) {
    const Piece& a = pieces[i];
    const Piece& b = pieces[std::min(i + 1, pieces.size() - 1)];
    if (&a == &b || (a.word == b.word && b.shift == a.shift + bits)) {
      wider.push_back(bits == 8 && a.shift < 24 ? a : Piece{i_.apply(Lshr, a.word, a.shift)});
    } else if (is_scalar(a.word) && is_scalar(b.word)) {
      const Operand low_part = i_.field(a.word, a.shift, bits, false);
      wider.push_back(
          {i_.apply(Or, low_part, i_.apply(Shl, i_.apply(Lshr, b.word, b.shift), bits))});
    } else {
      // v_perm numbers the bytes of its second source from 0 and its first from 4; 12 is a zero.
      const int from_a = a.shift / 8, from_b = 4 + b.shift / 8;
      const int selector = bits == 8 ? 0x0c0c0000 | from_b << 8 | from_a
                                     : (from_b * 0x101 + 0x100) << 16 | (from_a * 0x101 + 0x100);
      wider.push_back({e_.vector("v_perm_b32", {b.word, a.word, number(selector)})});
    }
  }
  return pack(wider, 2 * bits);
}

Pieces Selector::unpack(std::span<const Operand> words, ir::Type type) {
  const int bits = piece_bits(type);
  Pieces all(piece_count(type));
  for (int i = 0; i < std::ssize(all); ++i)
    all[i] = bits == 1 ? Piece{i_.compare(Relation::Ne, words[i], number(0))}
                       : Piece{words[i * bits / 32], i * bits % 32};
  return all;
}

Pieces Selector::unpack(Operand range, ir::Type type) {
  Operands parts;
  for (int i = 0; i < range.count; ++i) parts.push_back(range.part(i));
  return unpack(parts, type);
}

bool Selector::select_structure(const Op& op) {
  const ir::Type type = op.results.empty() ? ir::Type() : type_of(op.results[0]);
  const int bits = piece_bits(type), each = piece_count(type) / type.count;
  switch (op.code) {
    case If: select_if(op); break;
    case For: select_for(op); break;
    case While: select_while(op); break;
    case Const:
    case Undefined:
    case LdsAddress: {
      const int64_t value = op.attributes.empty() ? 0 : op.attributes[0];
      for (int i = 0; i < piece_count(type); ++i)
        result(op).push_back(
            {number(bits == 1 ? -(value & 1)
                              : static_cast<int64_t>(low_bits(value >> i % each * 32, bits)))});
      break;
    }
    case Pack:
      for (const ValueId part : op.operands)
        std::ranges::copy(pieces(part), std::back_inserter(result(op)));
      break;
    case Slice: {
      const auto first = pieces(op.operands[0]).begin() + op.attributes[0] * each;
      result(op).assign(first, first + piece_count(type));
      break;
    }
    case Bitcast: {
      const int from = piece_bits(type_of(op.operands[0]));
      if (from != bits && std::min(from, bits) == 1) return false;
      result(op) = from == bits ? pieces(op.operands[0]) : unpack(words(op.operands[0]), type);
      break;
    }
    case Select: {
      const Pieces &conditions = pieces(op.operands[0]), &a = pieces(op.operands[1]),
                   &b = pieces(op.operands[2]);
      if (conditions.size() == 1 && bits > 1) {
        Operands chosen = words(op.operands[1]);
        const Operands others = words(op.operands[2]);
        for (size_t i = 0; i < chosen.size(); ++i)
          chosen[i] = i_.select(conditions[0].word, chosen[i], others[i]);
        result(op) = unpack(chosen, type);
        break;
      }
      for (size_t i = 0; i < a.size(); ++i) {
        const Operand condition = conditions[conditions.size() == 1 ? 0 : i / each].word;
        if (bits > 1) {
          const Operand chosen = low(op.operands[1], i);
          result(op).push_back({i_.select(condition, chosen, low(op.operands[2], i))});
          continue;
        }
        const Operand change = i_.combine(And, condition, i_.combine(Xor, a[i].word, b[i].word));
        result(op).push_back({i_.combine(Xor, b[i].word, change)});
      }
      break;
    }
    default: return false;
  }
  return true;
}

bool Selector::select_input(const Op& op) {
  const auto axis_from = [&](ir::Opcode first) {
    const int axis = static_cast<int>(op.code) - static_cast<int>(first);
    return axis >= 0 && axis < 3 ? axis : -1;
  };
  const auto read = [&](ir::Opcode first, File file, void (Builder::*reader)(Operand, int)) {
    if (axis_from(first) < 0) return false;
    result(op) = {{e_.fresh(file)}};
    e_.build([&](Builder& b) { (b.*reader)(result(op)[0].word, axis_from(first)); }, true);
    return true;
  };
  if (op.code != LaneId)
    return read(ThreadIdX, File::Vgpr, &Builder::thread_id) ||
           read(BlockIdX, File::Sgpr, &Builder::block_id) ||
           read(GridDimX, File::Sgpr, &Builder::grid_size) ||
           read(BlockDimX, File::Sgpr, &Builder::workgroup_size);
  Operand lane = e_.vector("v_mbcnt_lo_u32_b32", {number(-1), number(0)});
  if (e_.kernel.mask_length() == 2) lane = e_.vector("v_mbcnt_hi_u32_b32", {number(-1), lane});
  result(op) = {{lane}};
  return true;
}

}  // namespace rocke::machine
