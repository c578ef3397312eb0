// How the kernels of the chunked rule find their tokens.
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/delta/prefill.h"
#include "support/format.h"

namespace rocke::delta {

using namespace tile;

const Atom& atom_for(DType dtype, const Target& target) {
  require_type("the type of q, k and v", dtype, {DType::F16, DType::BF16});
  return find_atom(target, dtype, 16, target.has(Feature::Amdgpu) ? 16 : 8,
                   target.has(Feature::MfmaDoubleDepth) ? 32 : 16);
}

Sequences::Sequences(Builder& b, DType dtype, bool packed)
    : count(b.parameter("sequences", DType::I32)),
      tokens(b.parameter("tokens", DType::I32)),
      places(b.parameter("places", DType::I32)),
      heads(b.parameter("heads", DType::I32)),
      group(b.parameter("group", DType::I32)),
      keys(b.parameter("keys", DType::I32)),
      matrices_(pointer_parameter(b, "matrices", dtype)),
      factors_(pointer_parameter(b, "factors", DType::F32)),
      starts_(packed ? pointer_parameter(b, "starts", DType::I32) : Value()) {}

// A packed sequence has the places of the whole chunks before its start, and one for each earlier
// sequence's last chunk. So no sum over the sequences is needed.
Sequence Sequences::at(Value index) const {
  Builder& b = *index.builder;
  if (!starts_) return {index, b.integer(0), tokens, index * ir::ceil_div(tokens, kChunk)};
  const auto start_of = [&](Value sequence) {
    const Value start = b.op(Opcode::Load, {offset_by(starts_, sequence)}, {0, 4}, DType::I32);
    return ir::uniform(min(max(start, 0), tokens));
  };
  const Value start = start_of(index);
  return {b.integer(0), start, max(start_of(index + 1), start) - start, start / kChunk + index};
}

Sequence Sequences::holding(Value place) const {
  Builder& b = *place.builder;
  if (!starts_) return at(place / ir::ceil_div(tokens, kChunk));
  const Value rounds = 32 - b.op(Opcode::LeadingZeros, {count});
  Value found = b.integer(0);
  b.loop(found, rounds, b.integer(1), {&found}, [&](Value round) {
    const Value tried = min(found + (1 << (rounds - 1 - round)), count - 1);
    found = select(at(tried).first_place <= place, tried, found);
  });
  return at(found);
}

TensorView Sequences::of_chunks(Value base, int rows, Value head, Value place, Value chunks) const {
  Builder& b = *base.builder;
  return {offset_by(base, (wide(head) * wide(places) + wide(place)) * (rows * kChunk)),
          {1, kChunkBytes / bytes(base.type().element)},
          {chunks * rows, b.integer(kChunk)},
          {b.integer(kChunk, DType::I64), b.integer(1, DType::I64)}};
}

TensorView Sequences::matrices(Value head, Value place, Value chunks) const {
  return of_chunks(matrices_, 2 * kChunk, head, place, chunks);
}

TensorView Sequences::factors(Value head, Value place, Value chunks) const {
  return of_chunks(factors_, kFactors, head, place, chunks);
}

TensorView Sequences::gates(Value head, Value place) const {
  return factors(heads + head, place, head.builder->integer(1));
}

TokenTensor::TokenTensor(Builder& b, const std::string& name, DType dtype)
    : base_(pointer_parameter(b, name, dtype)) {
  for (size_t axis = 0; axis < strides_.size(); ++axis)
    strides_[axis] = b.parameter(format("{}_stride{}", name, axis), DType::I64);
}

void TokenTensor::add_arguments(std::vector<Argument>& arguments, const TensorArg& tensor) {
  // A single token still needs the pitch of a row.
  const int64_t pitch = tensor.size(1) > 1 ? tensor.stride(1) : tensor.size(-1);
  arguments.insert(arguments.end(), {Pointer{tensor.address}, Scalar::of(tensor.stride(0)),
                                     Scalar::of(pitch), Scalar::of(tensor.stride(2))});
}

Value TokenTensor::address(const Sequence& sequence, Value token, Value head) const {
  return offset_by(base_, wide(sequence.batch) * strides_[0] +
                              wide(sequence.start + token) * strides_[1] +
                              wide(head) * strides_[2]);
}

TensorView TokenTensor::rows(const Sequence& sequence, Value head, Value dim) const {
  Builder& b = *head.builder;
  return {address(sequence, b.integer(0), head),
          {1, 8},
          {sequence.length, dim},
          {strides_[1], b.integer(1, DType::I64)}};
}

}  // namespace rocke::delta
