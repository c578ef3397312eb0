#include "kernels/attention/arguments.h"

#include <algorithm>
#include <bit>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

using namespace tile;

// Only tensors that move as tiles have a form worth a kernel of its own.
MemoryForm form_of(Role role, const TensorArg& tensor) {
  const bool tiled = role <= Role::VCache || role == Role::Parts;
  if (role == Role::Stats) return {};
  if (!tiled || (tensor.stride(3) != 1 && tensor.size(3) > 1)) return {1, 1, true};
  const int size = bytes(tensor.dtype);
  int64_t all = static_cast<int64_t>(tensor.address % kChunkBytes) / size | kChunkBytes / size |
                tensor.size(3);
  for (int axis = 0; axis < 3; ++axis) all |= tensor.stride(axis);
  return {1, static_cast<int>(all & -all),
          tensor.stride(1) < tensor.size(3) || tensor.stride(1) >= kNearStrideBytes / size};
}

TensorMap tensor_map(const TensorArg& tensor, std::array<int, 2> box) {
  const auto size = static_cast<uint32_t>(bytes(tensor.dtype));
  TensorMap map{tensor.address, size, {static_cast<uint64_t>(tensor.size(3))}};
  for (const int axis : {1, 2, 0}) {
    map.shape.push_back(tensor.size(axis));
    if (tensor.size(axis) < 1 || tensor.size(3) < 1 ||
        (tensor.size(axis) > 1 && tensor.stride(axis) <= 0))
      fail("TMA needs tensors that are not empty and have positive strides. Use copy=async.");
    map.stride_bytes.push_back(tensor.size(axis) == 1 ? kChunkBytes : tensor.stride(axis) * size);
  }
  map.box = {static_cast<uint32_t>(box[0]), static_cast<uint32_t>(box[1]), 1, 1};
  map.swizzle_bytes = box[1] == 1 ? 0 : map.box[0] * size;
  return map;
}

}  // namespace

int64_t Problem::tiles_of(int64_t rows, int height) const {
  // Each ragged sequence may end in a partial tile, as may the tokens before and after them all.
  return has(Role::StartsQ) ? rows / height + batch + 2 : ceil_div<int64_t>(rows, height);
}

Spec Problem::spec(const Config& config) const {
  Spec result{.config = config,
              .dims = dims,
              .softcap = softcap != 0,
              .any_scale = !(scale * k_factor > 1e-30),
              .interleaved = interleaved};
  result.config.splits = 1;
  for (size_t i = 0; i < kRoles; ++i)
    if (const std::optional<TensorArg>& tensor = tensors.at(i))
      result.tensors.at(i) = {true, tensor->dtype, form_of(static_cast<Role>(i), *tensor)};
  // A split's columns start at a multiple of the head size.
  int& width = result.tensors[Role::Parts].memory.width;
  width = std::min(width, dims[1] & -dims[1]);
  return result;
}

Problem Problem::only(std::initializer_list<Role> roles) const {
  Problem fewer = *this;
  fewer.tensors = {};
  fewer.softcap = 0;
  for (const Role role : roles) fewer.tensors[role] = tensors[role];
  return fewer;
}

std::vector<Mapped> mapped_tensors(const RingPlan& plan, const std::vector<Role>& roles) {
  std::vector<Mapped> maps;
  for (size_t i = 0; plan.options.engine == CopyEngine::Tma && i < roles.size(); ++i)
    maps.push_back({roles[i], tma_box(plan.channels.at(i), 1)});
  return maps;
}

LaunchPlan plan_launch(Problem problem, double workgroups, int block_size,
                       const std::vector<Mapped>& maps) {
  // HIP cannot launch 2^32 threads along an axis.
  if (const uint32_t most = UINT32_MAX / block_size; workgroups > most)
    fail("it would take {:.0f} workgroups; the limit is {}. Split the batch.", workgroups, most);
  LaunchPlan launch{{static_cast<uint32_t>(workgroups)}, {static_cast<uint32_t>(block_size)}};
  const auto add = [&](auto value) { launch.arguments.emplace_back(Scalar::of(value)); };
  const auto divisor = [&](const char*, int64_t value) {
    const auto d = static_cast<uint64_t>(std::max<int64_t>(value, 1));
    const auto shift = static_cast<uint64_t>(std::bit_width(d - 1));
    for (const uint64_t each : {d, (((uint64_t{1} << shift) - d) << 32) / d + 1, shift})
      add(static_cast<uint32_t>(each));
  };
  problem.visit([&](const char*, int64_t value) { add(static_cast<int32_t>(value)); }, divisor,
                [&](const char*, double value) { add(static_cast<float>(value)); });
  for (const std::optional<TensorArg>& tensor : problem.tensors) {
    if (!tensor) continue;
    launch.arguments.emplace_back(Pointer{tensor->address});
    for (const int64_t stride : tensor->strides) add(stride);
  }
  for (const Mapped& map : maps)
    launch.arguments.emplace_back(tensor_map(problem[map.role], map.box));
  return launch;
}

Value Divisor::quotient(Value n) const {
  return (n.builder->op(Opcode::MulHi, {n, magic}) + n) >> shift;
}

Value View::step(int axis) const {
  if (axis == 3 && (form.width > 1 || !form.far))
    return base.builder->integer(bytes(dtype()), DType::I64);
  return strides.at(axis) * bytes(dtype());
}

Value View::offset(const Index& at) const {
  const std::array index = {at.batch, at.row, at.head, at.column};
  Value result = base.builder->integer(0, DType::I64);
  for (const int axis : {0, 2, 1, 3})
    if (index.at(axis))
      result =
          result + base.builder->op(Opcode::Zext, {index.at(axis)}, {}, DType::I64) * step(axis);
  return result;
}

Value View::load(const Index& at) const {
  const Value value = base.builder->op(Opcode::Load, {pointer(at)}, {0, bytes(dtype())}, dtype());
  return boolean ? convert(value, DType::I1) : value;
}

Value View::clamped(const Index& at, ir::Term low, ir::Term high) const {
  Value value = load(at);
  if (dtype() == DType::I64) value = convert(max(min(value, INT32_MAX), INT32_MIN), DType::I32);
  return max(min(value, high), low);
}

void View::store(const Index& at, Value value) const {
  base.builder->op(Opcode::Store, {pointer(at), convert(value, dtype())}, {0, bytes(dtype())});
}

Arguments::Arguments(Builder& b, const Spec& spec, size_t map_count) {
  const auto integer = [&](const std::string& name, Value& value) {
    value = b.parameter(name, DType::I32);
  };
  const auto divisor = [&](const std::string& name, Divisor& d) {
    integer(name, d.value);
    integer(name + "_magic", d.magic);
    integer(name + "_shift", d.shift);
  };
  visit(integer, divisor,
        [&](const char* name, Value& value) { value = b.parameter(name, DType::F32); });
  for (size_t i = 0; i < kRoles; ++i) {
    const TensorForm& form = spec.tensors.at(i);
    if (!form.present) continue;
    const std::string label(name(static_cast<Role>(i)));
    View& view = views.at(i);
    view.form = form.memory;
    view.boolean = form.dtype == DType::I1;
    view.base = b.parameter(
        label, ir::Type::pointer(view.boolean ? DType::I8 : form.dtype, ir::Space::Global));
    for (int axis = 0; axis < 4; ++axis)
      view.strides.at(axis) = b.parameter(format("{}_stride{}", label, axis), DType::I64);
  }
  for (size_t i = 0; i < map_count; ++i)
    maps.push_back(b.parameter(format("map{}", i), ir::Type::tensor_map()));
}

Value agreed(Value value) {
  return value.builder->target()->has(Feature::Amdgpu) ? uniform(value) : value;
}

}  // namespace rocke::attention
