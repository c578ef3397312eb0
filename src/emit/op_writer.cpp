#include "emit/op_writer.h"

#include "emit/spelling.h"
#include "support/error.h"

namespace rocke::emit {

using namespace ir;

namespace {

// A shufflevector mask of `count` elements: index(i), or poison where that is negative.
template <class Index>
std::string mask(int count, Index index) {
  std::string text = format("<{} x i32> <", count);
  for (int i = 0; i < count; ++i) {
    const int chosen = index(i);
    text.append(i == 0 ? "i32 " : ", i32 ").append(chosen < 0 ? "poison" : std::to_string(chosen));
  }
  return text + '>';
}

// An attribute as the instruction encodes it.
std::string encoded(int64_t value, std::string_view as) {
  if (as == "cache") return value == 16 ? "cg" : "ca";  // only 16-byte copies can skip L1
  // CDNA's s_waitcnt, on one counter alone. The load counter's six bits are split in two.
  if (as == "vmcnt") value = 0x0F70 | (value & 15) | (value >> 4) << 14;
  if (as == "lgkmcnt") value = 0xC07F | value << 8;
  if (as == "bits") value *= 8;
  if (as == "swizzle") value = value << 10 | 31;
  if (as == "row_ror") value += 0x120;
  return std::to_string(value);
}

std::string_view spelled_by(const Flavor& flavor, std::string_view what) {
  if (what == "buffer_suffix") return flavor.buffer_suffix;
  if (what == "size_cast") return flavor.size_cast;
  if (what == "size_type") return flavor.size_type;
  ensure(what == "fence_tag", "the op table names a spelling that flavors lack");
  return flavor.fence_tag;
}

// A line may start with a mark that keeps it to some flavors. This gives the mark's length, or
// nothing if the line is not for `flavor`.
std::optional<size_t> mark_of(const Line& line, const Flavor& flavor) {
  const std::string_view own = flavor.llvm_major < 22 ? "before 22: " : "since 22: ";
  const std::string_view other = flavor.llvm_major < 22 ? "since 22: " : "before 22: ";
  if (line[0].text.starts_with(other)) return std::nullopt;
  return line[0].text.starts_with(own) ? own.size() : 0;
}

}  // namespace

OpWriter::OpWriter(const KernelDef& kernel, const Target& target, const Flavor& flavor)
    : kernel_(kernel), target_(target), flavor_(flavor), names_(kernel.types.size()) {}

const std::string& OpWriter::define(ValueId value) {
  return names_[value] = "%v" + std::to_string(next_value_++);
}

// Dynamic shared memory has no size in PTX, so its name tells the runtime: see runtime/ptx.h.
std::string OpWriter::lds_symbol() const {
  return target_.has(Feature::Ptx) ? format("@rocke$lds${}", kernel_.lds_bytes) : "@rocke.lds";
}

const std::string& OpWriter::spell(Type type) {
  const uint32_t key = static_cast<uint32_t>(type.element) |
                       static_cast<uint32_t>(type.space) << 8 | type.count << 16;
  std::string& text = spellings_[key];
  if (text.empty()) text = llvm_type(type);
  return text;
}

void OpWriter::write(const Op& op) {
  if (op.code == Opcode::Const) {
    alias(op.results[0], llvm_constant(kernel_.types[op.results[0]], op.attributes[0]));
    return;
  }
  temporary_ = "%t" + std::to_string(next_op_++) + '.';
  if (!op.results.empty()) define(op.results[0]);
  if (op.code == Opcode::Pack) return write_pack(op);
  if (op.code == Opcode::Slice) return write_slice(op);

  const OpInfo& row = info(op.code);
  const Bindings types = type_op(kernel_, op).bindings;
  const Lowering& lowering = select_lowering(row, types, target_);
  if (!lowering.input.empty()) inputs.insert(lowering.input);
  if (!lowering.ptx.empty()) return write_ptx(op, lowering, types);
  for (const Line& pieces : lines_of(row, lowering)) {
    const std::optional<size_t> mark = mark_of(pieces, flavor_);
    if (!mark) continue;
    for (const Piece& cast : pieces)
      if (cast.kind == Piece::Kind::Cast)
        line("{}{} = bitcast {} {} to {}", temporary_, row.operands[cast.index].name,
             type_of(op.operands[cast.index]), name(op.operands[cast.index]), cast.text);
    const size_t start = body.size();
    body.append("  ").append(pieces[0].text, *mark);
    for (const Piece& piece : std::span(pieces).subspan(1)) write_piece(body, piece, op, types);
    const std::string_view text = std::string_view(body).substr(start);
    if (const size_t at = text.find("@llvm."); at != std::string_view::npos) {
      const std::string_view intrinsic = text.substr(at, text.find('(', at) - at);
      if (!declarations.contains(intrinsic)) declarations.emplace(intrinsic, declaration_of(text));
    }
    body.append(suffix) += '\n';
  }
}

void OpWriter::write_piece(std::string& to, const Piece& piece, const Op& op,
                           const Bindings& types) {
  const std::string& property = piece.text;
  switch (piece.kind) {
    case Piece::Kind::Text: to += piece.text; return;
    case Piece::Kind::Result: to += name(op.results[0]); return;
    case Piece::Kind::Temporary: to.append(temporary_) += piece.text; return;
    case Piece::Kind::Operand: to += name(op.operands[piece.index]); return;
    case Piece::Kind::Cast:
      to += format("{} {}{}", piece.text, temporary_, info(op.code).operands[piece.index].name);
      return;
    case Piece::Kind::Target:
      if (property == "scope")
        to += target_.has(Feature::Ptx) ? "device" : "agent";
      else if (property == "lds")
        to += lds_symbol();
      else
        to += std::to_string(target_.buffer_flags);
      return;
    case Piece::Kind::Flavor: to += spelled_by(flavor_, property); return;
    case Piece::Kind::Attribute: to += encoded(op.attributes[piece.index], property); return;
    case Piece::Kind::Type: break;
  }
  Type type = types[piece.index].value_or(Type());
  if (property.starts_with("bits")) type = as_bits(type);
  const bool e4m3 = type.element == DType::FP8E4M3 || type.element == DType::FP8E4M3FNUZ;
  if (property.ends_with("mangled"))
    to += mangled(type);
  else if (property == "amd")
    to += e4m3 ? "fp8" : "bf8";
  else if (property == "ptx")
    to += e4m3 ? "e4m3" : "e5m2";
  else if (property == "bytes")
    to += std::to_string(type.bits() / 8);
  else if (property == "twice")
    to += std::to_string(2 * type.count);
  else
    to += spell(type);
}

void OpWriter::write_slice(const Op& op) {
  const ValueId from = op.operands[0];
  const int count = kernel_.types[op.results[0]].count;
  const auto first = static_cast<int>(op.attributes[0]);
  if (count == 1)
    line("{} = extractelement {} {}, i32 {}", name(op.results[0]), type_of(from), name(from),
         first);
  else
    line("{0} = shufflevector {1} {2}, {1} poison, {3}", name(op.results[0]), type_of(from),
         name(from), mask(count, [&](int i) { return first + i; }));
}

void OpWriter::write_pack(const Op& op) {
  const std::string& whole = type_of(op.results[0]);
  const int total = kernel_.types[op.results[0]].count;
  const int each = kernel_.types[op.operands[0]].count;
  std::string so_far = "poison";
  for (int i = 0; i * each < total; ++i) {
    const ValueId part = op.operands[i];
    std::string next =
        (i + 1) * each == total ? name(op.results[0]) : temporary_ + std::to_string(i);
    if (each == 1) {
      line("{} = insertelement {} {}, {} {}, i32 {}", next, whole, so_far, type_of(part),
           name(part), i);
    } else {
      const std::string wide = format("{}wide{}", temporary_, i);
      line("{0} = shufflevector {1} {2}, {1} poison, {3}", wide, type_of(part), name(part),
           mask(total, [&](int j) { return j < each ? j : -1; }));
      line("{0} = shufflevector {1} {2}, {1} {3}, {4}", next, whole, so_far, wide,
           mask(total, [&](int j) { return j / each == i ? total + j % each : j; }));
    }
    so_far = std::move(next);
  }
}

}  // namespace rocke::emit
