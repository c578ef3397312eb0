// The parameters of the chunked rule's kernels, and how they find their tokens.
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/delta/prefill.h"

namespace rocke::delta {
namespace {

using namespace tile;

Signature common_signature(DType dtype, bool packed, bool by_channel) {
  Signature signature;
  signature.integers({"sequences", "tokens", "places", "heads", "group", "keys"});
  signature.tensor("matrices", dtype).tensor("factors", DType::F32);
  if (by_channel) signature.tensor("decayed", dtype).tensor("decays", DType::F32);
  if (packed) signature.tensor("starts", DType::I32);
  return signature.tensor("q", dtype, 3).tensor("k", dtype, 3);
}

}  // namespace

Signature signature_of(const ChunksSpec& spec) {
  return common_signature(spec.dtype, spec.packed, spec.pieces > 0)
      .tensor("g", spec.g, 3)
      .tensor("beta", spec.beta, 3)
      .real("scale");
}

Signature signature_of(const ScanSpec& spec) {
  Signature signature = common_signature(spec.dtype, spec.packed, spec.by_channel);
  signature.tensor("v", spec.dtype, 3).tensor("out", spec.dtype, 3).integers({"values"});
  if (spec.by_channel) signature.tensor("g", spec.g, 3).real("scale");
  if (spec.initial) signature.tensor("initial", DType::F32);
  if (spec.final) signature.tensor("final", DType::F32);
  return signature;
}

const Atom& atom_for(DType dtype, const Target& target) {
  require_type("the type of q, k and v", dtype, {DType::F16, DType::BF16});
  return find_atom(target, dtype, 16, target.has(Feature::Amdgpu) ? 16 : 8,
                   target.has(Feature::MfmaDoubleDepth) ? 32 : 16);
}

Value Sequence::address(const TensorView& tensor, Value token, Value head) const {
  return offset_by(tensor.base, wide(batch) * tensor.strides[0] +
                                    wide(start + token) * tensor.strides[1] +
                                    wide(head) * tensor.strides[2]);
}

TensorView Sequence::rows(const TensorView& tensor, Value head, Value dim) const {
  Builder& b = *head.builder;
  return {address(tensor, b.integer(0), head),
          {1, kChunkBytes / bytes(tensor.dtype())},
          {length, dim},
          {tensor.strides[1], b.integer(1, DType::I64)}};
}

// A packed sequence has the places of the whole chunks before its start, and one for each earlier
// sequence's last chunk. So no sum over the sequences is needed.
Sequence Sequences::at(Value index) const {
  Builder& b = *index.builder;
  if (!p_["starts"]) return {index, b.integer(0), tokens, index * ir::ceil_div(tokens, chunk_)};
  const auto start_of = [&](Value sequence) {
    const Value start = b.op(Opcode::Load, {offset_by(p_["starts"], sequence)}, {0, 4}, DType::I32);
    return ir::uniform(min(max(start, 0), tokens));
  };
  const Value start = start_of(index);
  return {b.integer(0), start, max(start_of(index + 1), start) - start, start / chunk_ + index};
}

Value Sequences::index_holding(Value place) const {
  Builder& b = *place.builder;
  if (!p_["starts"]) return place / ir::ceil_div(tokens, chunk_);
  const Value rounds = 32 - b.op(Opcode::LeadingZeros, {count});
  Value found = b.integer(0);
  b.loop(found, rounds, b.integer(1), {&found}, [&](Value round) {
    const Value tried = min(found + (1 << (rounds - 1 - round)), count - 1);
    found = select(at(tried).first_place <= place, tried, found);
  });
  return found;
}

TensorView Sequences::of_chunks(Value base, int rows, Value head, Value place, Value chunks,
                                int columns) const {
  Builder& b = *base.builder;
  return {offset_by(base, (wide(head) * wide(places) + wide(place)) * (rows * columns)),
          {1, kChunkBytes / bytes(base.type().element)},
          {chunks * rows, b.integer(columns)},
          {b.integer(columns, DType::I64), b.integer(1, DType::I64)}};
}

TensorView Sequences::matrices(Value head, Value place, Value chunks) const {
  return of_chunks(p_["matrices"], 2 * kChunk, head, place, chunks);
}

TensorView Sequences::factors(Value head, Value place, Value chunks) const {
  return of_chunks(p_["factors"], kFactors, head, place, chunks);
}

TensorView Sequences::gates(Value head, Value place) const {
  return factors(heads + head, place, head.builder->integer(1));
}

TensorView Sequences::decayed(Value head, Value place, Value chunks, int pieces) const {
  return of_chunks(p_["decayed"], kDecayedTiles * kChunk, head, place, chunks, pieces * kChunk);
}

TensorView Sequences::decays(Value head, Value place, Value chunks, int pieces) const {
  return of_chunks(p_["decays"], pieces, head, place, chunks);
}

}  // namespace rocke::delta
