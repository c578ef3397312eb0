#include "kernels/delta/causal_conv_patches.h"

namespace rocke::causal {

using namespace tile;

Value PatchKernel::Part::at(Value token, int channel) const {
  return offset_by(view.base, wide(token) * view.strides[0] + view.strides[1] * channel);
}

PatchKernel::Part PatchKernel::part(std::string_view name, const ConvTensor& tensor,
                                    Value batch) const {
  TensorView view = p_.tensor(name);
  if (tensor.memory.width > 1) view.strides[1 + tensor.memory.inner] = b_.integer(1, DType::I64);
  view = view.at(0, batch);
  view.base = offset_by(view.base, wide(channel_) * view.strides[1]);
  return {view, tensor.memory};
}

PatchKernel::Part PatchKernel::by_single_tokens(Part of) {
  if (of.along_tokens()) of.form = {1, 1};
  return of;
}

void PatchKernel::each_run(
    const Part& of, int count,
    const std::function<void(int, int, const std::vector<int>&)>& move) const {
  for (int first = 0; first < count * width_; first += of.form.width) {
    std::vector<int> places;
    for (int i = first; i < first + of.form.width; ++i)
      places.push_back(of.along_tokens() ? i % count * width_ + i / count : i);
    move(places[0] / width_, places[0] % width_, places);
  }
}

std::vector<Value> PatchKernel::read_runs(const Part& from, Value first, int count,
                                          const Wanted& wanted) const {
  std::vector<Value> runs;
  each_run(from, count, [&](int token, int channel, const std::vector<int>&) {
    const Value at = offset_by(from.at(first, channel), from.view.strides[0] * token);
    runs.push_back(read_if(wanted(token), at, from.form.width));
  });
  return runs;
}

Patch PatchKernel::patch_of(const Part& from, const std::vector<Value>& runs) const {
  std::vector<Value> all(runs.size() * from.form.width);
  const int count = static_cast<int>(all.size()) / width_;
  auto run = runs.begin();
  each_run(from, count, [&](int, int, const std::vector<int>& places) {
    const Value values = convert(*run++, DType::F32);
    for (int i = 0; i < from.form.width; ++i) all[places[i]] = slice(values, i);
  });
  Patch patch;
  for (auto token = all.begin(); token != all.end(); token += width_)
    patch.push_back(ir::pack({token, token + width_}));
  return patch;
}

Patch PatchKernel::read(const Part& from, Value first, int count, const Wanted& wanted) const {
  return patch_of(from, read_runs(from, first, count, wanted));
}

Patch PatchKernel::read_all(const Part& from, int count, Value wanted) const {
  return read(from, zero_, count, [&](int) { return wanted; });
}

void PatchKernel::write(const Part& to, Value first, const Patch& patch,
                        const Wanted& wanted) const {
  each_run(to, static_cast<int>(patch.size()),
           [&](int token, int channel, const std::vector<int>& places) {
             std::vector<Value> run;
             for (const int place : places)
               run.push_back(slice(patch[place / width_], place % width_));
             write_if(wanted(token), offset_by(to.at(first, channel), to.view.strides[0] * token),
                      convert(ir::pack(run), to.view.dtype()));
           });
}

Patch PatchKernel::read_filter(const ConvTensor& w, const ConvTensor& bias, Value wanted) const {
  Patch filter = read_all(part("w", w, zero_), before_ + 1, wanted);
  filter.push_back(bias.present ? read_all(part("bias", bias, zero_), 1, wanted)[0]
                                : splat(b_.real(0), width_));
  return filter;
}

Value PatchKernel::filtered(const Patch& filter, const Patch& x, int last) const {
  Value sum = filter.back();
  for (int tap = 0; tap <= before_; ++tap) sum = fma(filter[tap], x[last - before_ + tap], sum);
  return sum;
}

Value PatchKernel::entry(std::string_view name, Value index) const {
  return wide(p_.tensor(name).load({index}));
}

Value PatchKernel::start_of(Value sequence) const {
  return convert(min(max(entry("cu_seqlens", sequence), 0), wide(tokens_)), DType::I32);
}

Value PatchKernel::sequence_at(Value token, Value count) const {
  Value sequence = zero_;
  const Value rounds = 32 - b_.op(Opcode::LeadingZeros, {count});
  b_.loop(zero_, rounds, b_.integer(1), {&sequence}, [&](Value round) {
    const Value tried = min(sequence + (1 << (rounds - 1 - round)), count - 1);
    sequence = select(start_of(tried) <= token, tried, sequence);
  });
  return sequence;
}

}  // namespace rocke::causal
