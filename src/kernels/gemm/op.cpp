// The ops gemm, for a[..., M, K] and b[..., K, N], and grouped_gemm, for a[M, K] and b[groups, K,
// N]. docs/gemm.md describes their tensors and options.
#include <algorithm>

#include "kernels/common/views.h"
#include "kernels/gemm/decoding.h"
#include "kernels/gemm/gather.h"
#include "kernels/gemm/groups.h"
#include "kernels/gemm/normed.h"
#include "kernels/gemm/ragged.h"
#include "kernels/gemm/several.h"
#include "kernels/gemm/sliced.h"
#include "kernels/gemm/stacked.h"
#include "kernels/gemm/streamed.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke {
namespace {

using tile::Activation;

// No sum of this many int8 products overflows an int32.
constexpr int64_t kLongestIntegerSum = INT32_MAX / (128 * 128);

const TensorArg* groups_of(const Call& call) {
  return call.operation().name == "grouped_gemm" ? &call["group_sizes"] : nullptr;
}

// The ports of a matrix and of its bias.
using PartPorts = std::pair<std::string_view, std::string_view>;
constexpr std::array<PartPorts, 3> kPartPorts = {{{"b", "bias"}, {"b1", "bias1"}, {"b2", "bias2"}}};

std::span<const PartPorts> part_ports(const Call& call) {
  return std::span(kPartPorts).first(groups_of(call) ? 1 : kPartPorts.size());
}

// Those that have columns, or else b.
std::vector<PartPorts> parts_of(const Call& call) {
  std::vector<PartPorts> parts;
  for (const PartPorts& ports : part_ports(call))
    if (call.has(ports.first) && call[ports.first].size(-1) > 0) parts.push_back(ports);
  if (parts.empty()) parts.push_back(kPartPorts[0]);
  return parts;
}

// Of all the b together.
int64_t checked_columns(const Call& call) {
  const TensorArg& b = call["b"];
  int64_t columns = 0;
  for (const auto& [port, bias] : part_ports(call)) {
    const TensorArg* part = call.find(port);
    if (!part && call.has(bias)) fail("{} is the bias of {}, and there is none.", bias, port);
    if (!part) continue;
    if (port == "b2" && !call.has("b1")) fail("b2 follows b1, and there is none.");
    if (part->dtype != b.dtype)
      fail<TypeError>("{} holds {}, but b holds {}.", port, numpy_name(part->dtype),
                      numpy_name(b.dtype));
    if (part->rank() != b.rank() ||
        !std::equal(b.shape.begin(), b.shape.end() - 1, part->shape.begin()))
      fail("{} has shape {} and b has shape {}, but only their last axes may differ.", port,
           shape_text(part->shape), shape_text(b.shape));
    columns += part->size(-1);
  }
  return columns;
}

void check_types(const Call& call, DType a, DType b) {
  const auto widens = [](DType x, DType y) { return is_narrow(x) && (is_narrow(y) || is_half(y)); };
  if (!(a == b && (is_half(a) || a == DType::F32)) && !widens(a, b) && !widens(b, a))
    fail<TypeError>(
        "a and b hold {} and {}. They must both be float16, bfloat16 or float32, unless one or "
        "both have 8 bits or fewer and neither is float32.",
        numpy_name(a), numpy_name(b));
  if (call.get<bool>("tf32") && a != DType::F32)
    fail<TypeError>("tf32 is a way to multiply float32, not {}.", numpy_name(a));
  if (const Nested nested = format_of(call, 1).nested; nested != Nested::None) {
    if (!is_half(a))
      fail<TypeError>("a must hold float16 or bfloat16 beside a b in {}, not {}.", name(nested),
                      numpy_name(a));
    for (const std::string_view port : {"scale_b", "zero_b"})
      if (call.has(port))
        fail("a b in {} holds its own scales, and takes no {}.", name(nested), port);
  }
  const TensorArg* zeros = call.find("zero_b");
  if (zeros && !is_int4(b) && !(b == DType::I8 && is_half(a)))
    fail<TypeError>(
        "zero_b is for a b of 4-bit integers, or of int8 beside a 16-bit a; not of {} beside {}.",
        numpy_name(b), numpy_name(a));
  if (zeros && b == DType::I8) require_type("zero_b of an int8 b", zeros->dtype, {DType::I8});
}

void check_a_columns(const Call& call, const GemmProblem& problem) {
  require_index("a_columns", call["a_columns"].dtype);
  if (problem.packed[0]) fail("a_columns cannot pick from an a that is packed. Unpack it.");
  if (const auto& scale = problem.blocks[kScaleA]; scale && scale->block[1] > 0)
    fail("with a_columns, scale_a must not vary along K.");
}

// The batch axes and then M, N and K. Leading axes broadcast as in NumPy.
Extents sizes_of(const Call& call) {
  const TensorArg& a = call["a"];
  const TensorArg& b = call["b"];
  const auto refuse = [&](std::string_view why) {
    fail("a has shape {} and b has shape {}, but {}.", shape_text(a.shape), shape_text(b.shape),
         why);
  };
  const TensorArg* groups = groups_of(call);
  if (groups && (a.rank() != 2 || b.rank() != 3 || b.size(0) == 0))
    refuse("they must be [rows, K] and [groups, K, N], with at least one group");
  if (a.rank() < 2 || b.rank() < 2)
    refuse("each needs at least two axes. Give a vector an axis of length 1");
  const std::array per_unit = {format_of(call, 0).per_unit(), format_of(call, 1).per_unit()};
  const int64_t k = a.size(-1) * per_unit[0];
  int64_t depth = b.size(-2);
  for (const TensorArg& each : checked_below(call)) depth += each.size(-2);
  if (depth != b.size(-2) && k != depth)
    refuse(format("with b_below it has {} rows, and a's columns must be as many", depth));
  if (const GemmMatrix stored = format_of(call, 1); stored.nested != Nested::None) {
    if (depth_of(stored, b.size(-2)) != k)
      refuse(format("{} takes {} bytes for each 256 of K, rounded up to a multiple of 16",
                    name(stored.nested), block_bytes(stored.nested)));
  } else if (k != depth * per_unit[1])
    refuse(per_unit[0] == per_unit[1] ? "a's columns and b's rows must be as many"
                                      : "the packed one must be half as long along K as the other");
  if (groups && groups->shape != Extents{b.size(0)})
    refuse(format("group_sizes has shape {}", shape_text(groups->shape)));
  auto shape = broadcast_shapes(std::span(a.shape).first(a.rank() - 2),
                                std::span(b.shape).first(b.rank() - 2));
  if (!shape) refuse("their leading axes do not broadcast");
  Extents sizes = std::move(shape).value_or(Extents());
  sizes.push_back(k);
  if (const TensorArg* columns = call.find("a_columns");
      columns && (columns->rank() == 0 || columns->size(-1) != k ||
                  broadcast_shapes(columns->shape, sizes) != sizes))
    fail("a_columns has shape {}, but must be ({},) or {}.", shape_text(columns->shape), k,
         shape_text(sizes));
  sizes.insert(sizes.end() - 1, {a.size(-2), checked_columns(call)});
  return sizes;
}

// The size of each of `count` blocks that cover `extent`; 0 if it is one. Blocks are equal, or else
// have the usual size and a shorter one at the end. Nothing if neither fits, or both do.
std::optional<int64_t> block_size(int64_t extent, int64_t count, int64_t usual, int64_t grain) {
  if (count == 1 && (extent != usual || usual != kMicroBlock)) return 0;
  if (count == 0) return extent == 0 ? std::optional<int64_t>(0) : std::nullopt;
  const bool ragged = ceil_div(extent, usual) == count;
  const int64_t even = extent % count == 0 && extent > 0 ? extent / count : 0;
  if (!ragged) return even > 0 ? std::optional(even) : std::nullopt;
  const bool ambiguous = even > 0 && even != usual && even % grain == 0;
  return ambiguous ? std::nullopt : std::optional(usual);
}

// Rows, then k.
std::array<int, 2> block_of(const Call& call, BlockIndex kind, const Extents& sizes) {
  const std::string_view port = kBlockNames[kind];
  const TensorArg& table = call[port];
  const bool of_a = kind == kScaleA;
  const std::string option = of_a ? "block_a" : "block_b";
  const int64_t k = sizes.back();
  const std::array<int64_t, 2> extents =
      of_a ? std::array{sizes.end()[-3], k} : std::array{k, sizes.end()[-2]};
  const Extents stated = call.get<Extents>(option);
  if (call.has(option) && (stated.size() != 2 || std::ranges::min(stated) < 1))
    fail("{} must be two positive sizes, not {}.", option, shape_text(stated));
  if (table.elements() == 1 && table.rank() < 2) return {0, 0};
  const auto refuse = [&](std::string_view why) {
    fail("{} has shape {}, but {}.", port, shape_text(table.shape), why);
  };
  if (table.rank() < 2)
    refuse(of_a ? "must be a scalar or [M/bm, K/bk]; for a scale in each row, [M, 1]"
                : "must be a scalar or [K/bk, N/bn]; for one in each column, [1, N]");
  const Extents batch(sizes.begin(), sizes.end() - (of_a && groups_of(call) ? 4 : 3));
  if (broadcast_shapes(std::span(table.shape).first(table.rank() - 2), batch) != batch)
    refuse(format("its leading axes must broadcast to {}", shape_text(batch)));
  std::array<int, 2> block{};
  for (const int axis : {0, 1}) {
    const bool along_k = axis == (of_a ? 1 : 0);
    const int64_t count = table.size(axis - 2);
    std::optional<int64_t> size =
        block_size(extents[axis], count, along_k && table.dtype == DType::E8M0 ? kMicroBlock : 128,
                   along_k ? kBlockGrain : 1);
    if (!stated.empty() && count != 1)
      size = ceil_div(extents[axis], stated[axis]) == count ? std::optional(stated[axis])
                                                            : std::nullopt;
    if (!size && stated.empty())
      refuse(format(
          "that gives no one size for the blocks of a {}x{} matrix. Check the shape, or give {}",
          extents[0], extents[1], option));
    if (!size)
      refuse(format("a {}x{} matrix does not have that many blocks of {}", extents[0], extents[1],
                    shape_text(stated)));
    block[along_k ? 1 : 0] = static_cast<int>(std::min(size.value_or(0), tile::kMaxExtent));
  }
  // One row of microscaled elements is still microscaled.
  if (extents[of_a ? 0 : 1] == 1 && table.dtype == DType::E8M0) block[0] = 1;
  const auto reach = [&](int axis) {
    return std::abs(table.stride(axis)) * std::max<int64_t>(table.size(axis) - 1, 0);
  };
  if (reach(-1) + reach(-2) > INT32_MAX / bytes(table.dtype))
    refuse("one matrix of it may span at most 2 GiB. Pass a dense copy");
  return block;
}

DType default_result(const Call& call, DType a, DType b) {
  if (!is_narrow(a) || !is_narrow(b)) return is_narrow(a) ? b : a;
  if (a != DType::I8 || b != DType::I8) return DType::BF16;
  const auto is_real = [&](std::string_view port) {
    return call.has(port) && call[port].dtype != DType::I32;
  };
  const bool scaled = call.has("scale_a") || call.has("scale_b") || call.has("scale_out") ||
                      call.has("divisor") || call.has("alpha");
  const bool real_bias = std::ranges::any_of(part_ports(call), is_real, &PartPorts::second);
  return scaled || real_bias || is_real("residual") || call.has("epilogue") ||
                 gemm_activation_of(call).first > Activation::Relu
             ? DType::F32
             : DType::I32;
}

// Matrices stacked on one b are one tall matrix, which wastes less of each tile.
void fold_into_rows(GemmProblem& problem, std::vector<JointAxis>& axes) {
  const int64_t rows = problem.m();
  // A function is told each element's row, and blocks of rows start anew in each matrix.
  const std::optional<BlockArgument>& scale = problem.blocks[kScaleA];
  if (axes.empty() || problem.group_sizes || !problem.function.empty() ||
      (scale && scale->block[0] > 1))
    return;
  const JointAxis& last = axes.back();
  if (last.size > tile::kMaxExtent / std::max<int64_t>(rows, 1)) return;
  const std::vector<TensorArg*> matrices = problem.matrices();
  std::vector<bool> of_b;
  for (size_t i = 0; i < matrices.size(); ++i) {
    const auto holds = [&](BlockIndex kind) {
      return problem.blocks[kind] && matrices[i] == &problem.blocks[kind]->matrix;
    };
    const bool one_scale = holds(kScaleA) && scale->block[0] == 0 && last.strides[i] == 0;
    const bool is_part = std::ranges::any_of(
        problem.more, [&](const GemmPart& part) { return matrices[i] == &part.b; });
    of_b.push_back(i == 0 || is_part || holds(kScaleB) || holds(kZeroB) || one_scale ||
                   (problem.a_columns && i + 1 == matrices.size()));
    if (of_b[i] ? last.strides[i] != 0
                : rows != 1 && last.strides[i] != matrices[i]->strides[0] * rows)
      return;
    if (holds(kScaleA) && !one_scale &&
        ((scale->block[0] == 0 && rows != 1) ||
         std::abs(last.strides[i]) * last.size > INT32_MAX / 16))
      return;
  }
  for (size_t i = 0; i < matrices.size(); ++i) {
    if (of_b[i]) continue;
    if (rows == 1) matrices[i]->strides[0] = last.strides[i];
    matrices[i]->shape[0] = rows * last.size;
    if (scale && matrices[i] == &scale->matrix) problem.blocks[kScaleA]->block[0] = 1;
  }
  axes.pop_back();
}

// A call as one problem, repeated over any batch axes beyond the two that a kernel has.
struct GemmRequest {
  GemmProblem problem;
  std::vector<JointAxis> axes;  // with the strides of problem.matrices()
};

GemmRequest read_gemm_call(const Call& call) {
  const Extents sizes = sizes_of(call);
  const size_t rank = sizes.size() - 3;
  std::vector<JointAxis> axes(rank);
  // In the order of GemmProblem::matrices.
  const auto matrix = [&](const TensorArg& tensor, DType type, std::array<int64_t, 2> shape) {
    const Extents strides = broadcast_strides(tensor, std::span(sizes).first(rank + 2));
    for (size_t i = 0; i < rank; ++i) {
      axes[i].size = sizes[i];
      axes[i].strides.push_back(strides[i]);
    }
    return TensorArg{
        tensor.address, type, {shape[0], shape[1], 1, 1}, {strides[rank], strides[rank + 1], 0, 0}};
  };
  const auto whole = [&](const TensorArg& tensor, DType type) {
    return matrix(tensor, type,
                  tensor.rank() < 2 ? std::array<int64_t, 2>{1, 1}
                                    : std::array{tensor.size(-2), tensor.size(-1)});
  };
  GemmProblem problem;
  const std::vector<PartPorts> parts = parts_of(call);
  problem.b = transposed(whole(call[parts[0].first], format_of(call, 1).dtype));
  problem.a = whole(call["a"], format_of(call, 0).dtype);
  problem.c = whole(call["out"], call["out"].dtype);
  problem.k = sizes.back();
  problem.packed = {format_of(call, 0).packed, format_of(call, 1).packed};
  for (const BlockIndex kind : {kScaleA, kScaleB, kZeroB}) {
    const TensorArg* table = call.find(kBlockNames[kind]);
    if (!table) continue;
    const std::array<int, 2> block = block_of(call, kind, sizes);
    const TensorArg given = whole(*table, table->dtype);
    problem.blocks[kind] = {kind == kScaleA ? given : transposed(given), block};
  }
  std::tie(problem.activation, problem.gated) = gemm_activation_of(call);
  // What is only added to is a residual, which arrives during the products.
  const bool accumulates =
      call.get<double>("beta") == 1 && problem.activation == Activation::None &&
      (is_half(problem.c.dtype) || problem.c.dtype == DType::F32) && !call.has("residual") &&
      !call.has("bias") && parts.size() == 1 && parts[0] == kPartPorts[0];
  for (size_t i = 0; i < kInputKinds; ++i) {
    const std::string_view port = i == kBias                      ? parts[0].second
                                  : i == kResidual && accumulates ? "out"
                                                                  : kInputNames[i];
    if (!call.has(port)) continue;
    TensorArg tensor = call[port];
    // With groups, a bias has the axes [groups, N].
    if (i == kBias && groups_of(call) && tensor.rank() == 2) tensor = with_axis(tensor, 1);
    problem.inputs[i] =
        matrix(tensor, tensor.dtype, {problem.m(), i == kBias ? problem.n() : problem.c.shape[1]});
  }
  for (const auto& [port, bias] : std::span(parts).subspan(1)) {
    GemmPart& part = problem.more.emplace_back(transposed(whole(call[port], problem.b.dtype)));
    if (const TensorArg* given = call.find(bias))
      part.bias = matrix(*given, given->dtype, {problem.m(), part.b.shape[0]});
  }
  if (!groups_of(call)) {
    problem.norm = checked_norm(call);
    problem.constant_b = call.get<bool>("constant_b");
  }
  for (const TensorArg& each : checked_below(call))
    if (each.rank() == 2)
      problem.below.push_back({each.address,
                               each.dtype,
                               {each.size(1), each.size(0), 1, 1},
                               {each.stride(1), each.stride(0), 0, 0}});
  problem.nested = format_of(call, 1).nested;
  problem.rounded[1] = format_of(call, 1).rounded;
  if (const TensorArg* columns = call.find("a_columns"))
    problem.a_columns = whole(with_axis(*columns, columns->rank() - 1), columns->dtype);
  problem.alpha = call.get("alpha", 1.0);
  problem.beta = accumulates ? 0 : call.get("beta", 0.0);
  problem.divisor = call.get("divisor", 1.0);
  problem.function = call.get<std::string>("epilogue");
  problem.tf32 = call.get<bool>("tf32");
  problem.fast_sums = call.get<bool>("fast_sums");
  problem.invariant = is_batch_invariant(call);
  problem.prepacked[1] = call.get<bool>("prepacked");
  if (const TensorArg* groups = groups_of(call)) problem.group_sizes = *groups;

  axes = folded(std::move(axes));
  fold_into_rows(problem, axes);
  const auto shrink = [](std::optional<TensorArg>& input) {
    for (int axis = 0; input && axis < 2; ++axis)
      if (input->strides[axis] == 0) input->shape[axis] = 1;
  };
  std::ranges::for_each(problem.inputs, shrink);
  std::ranges::for_each(problem.more, shrink, &GemmPart::bias);
  std::ranges::stable_sort(axes, {}, &JointAxis::size);
  for (int axis = kInnerBatch; axis >= kOuterBatch && !axes.empty(); --axis, axes.pop_back()) {
    size_t index = 0;
    for (TensorArg* each : problem.matrices()) {
      each->shape[axis] = axes.back().size;
      each->strides[axis] = axes.back().strides[index++];
    }
  }
  return {std::move(problem), std::move(axes)};
}

// A table is for the columns of all the b, and a launch may take only one of them.
void check_blocks_of_parts(const GemmProblem& problem) {
  int64_t first = 0;
  for (const GemmPart& part : problem.parts()) {
    for (const BlockIndex kind : {kScaleB, kZeroB})
      if (const auto& table = problem.blocks[kind];
          table && table->block[0] > 0 && first % table->block[0] != 0)
        fail("{} has blocks of {} columns, but one of the b starts at column {}, inside a block.",
             kBlockNames[kind], table->block[0], first);
    first += part.b.shape[0];
  }
}

void check_gemm_call(Call& call) {
  const DType a = format_of(call, 0).dtype;
  const DType b = format_of(call, 1).dtype;
  check_types(call, a, b);
  const TensorArg* groups = groups_of(call);
  if (groups && groups->dtype != DType::I32)
    fail<TypeError>("group_sizes must hold int32, not {}.", numpy_name(groups->dtype));
  if (call.get<double>("beta") != 0 && !call.has("out"))
    fail("beta scales what out holds, so it needs out=.");
  if (!groups) check_range("split_k", call.get<int64_t>("split_k", 1), 1, kMaxSplitK);
  if (is_batch_invariant(call) && !groups && call.get<int64_t>("split_k") > 1)
    fail("under batch_invariant, K is not split. Leave out split_k.");
  for (const auto& [option, port] : {std::pair("block_a", "scale_a"), {"block_b", "scale_b"}})
    if (call.has(option) && !call.has(port))
      fail("{} is the size of the blocks of {}, and there is none.", option, port);
  const Extents sizes = sizes_of(call);
  if (a == DType::I8 && b == DType::I8 && sizes.back() > kLongestIntegerSum)
    fail("K is {}, but an int32 holds a sum of at most {} int8 products. Split K.", sizes.back(),
         kLongestIntegerSum);

  const Extents product(sizes.begin(), sizes.end() - 1);
  Extents shape(product.begin() + (groups ? 1 : 0), product.end());
  if (gemm_activation_of(call).second) {
    if (shape.back() % 2 != 0)
      fail("a gated activation takes the first half of b's columns as the gate, but there are {}.",
           shape.back());
    shape.back() /= 2;
  }
  call.output("out", call.get("out_dtype", default_result(call, a, b)), shape,
              call.has("out_dtype"));
  const auto check_input = [&](std::string_view port, const Extents& wanted) {
    if (call.has(port) && broadcast_shapes(call[port].shape, wanted) != wanted)
      fail("{} has shape {}, which does not broadcast to {}.", port, shape_text(call[port].shape),
           shape_text(wanted));
  };
  for (const auto& [port, bias] : part_ports(call)) {
    if (!call.has(port)) continue;
    Extents wanted = product;
    wanted.back() = call[port].size(-1);
    if (groups) wanted.erase(wanted.begin() + 1);
    check_input(bias, wanted);
    if (port != "b" && call.has(bias))
      require_type(bias, call[bias].dtype, {DType::F16, DType::BF16, DType::F32, DType::I32});
  }
  for (size_t i = kResidual; i < kInputKinds; ++i) check_input(kInputNames[i], shape);
  GemmProblem problem = read_gemm_call(call).problem;
  check_blocks_of_parts(problem);
  if (problem.a_columns) check_a_columns(call, problem);
  for (const GemmPart& part : problem.parts()) {
    problem.inputs[kBias] = part.bias;
    check_epilogue(problem.form(a == b && a == DType::I8 ? a : DType::F32));
  }
}

void add_launches(Planner& planner, const GemmChoice& choice, int split_k, GemmProblem problem,
                  std::span<const JointAxis> axes) {
  if (axes.empty()) return add_several_launches(planner, problem, choice, split_k);
  for (int64_t i = 0; i < axes[0].size; ++i) {
    add_launches(planner, choice, split_k, problem, axes.subspan(1));
    size_t index = 0;
    for (TensorArg* each : problem.matrices())
      each->address += axes[0].strides[index++] * bytes(each->dtype);
  }
}

// The caller's split_k, or 0.
int split_of(const Call& call) {
  return call.operation().name == "gemm" ? static_cast<int>(call.get<int64_t>("split_k")) : 0;
}

void plan(const Call& call, const Settings& config, Planner& planner) {
  constexpr int64_t kMostLaunches = 4096;
  const auto [problem, axes] = read_gemm_call(call);
  int64_t launches = 1;
  for (const JointAxis& axis : axes) launches *= axis.size;
  if (launches > kMostLaunches)
    fail(
        "its batch axes are so scattered that it would take {} launches; the limit is {}. Pass "
        "dense copies.",
        launches, kMostLaunches);
  const int split_k = split_of(call);
  const GemmChoice choice = config.as(GemmChoice{.split_k = std::max(split_k, 1)});
  if (split_k > 0 && choice.split_k != split_k)
    fail("split_k is {}, but {} in config=. Leave one of them out.", split_k, choice.split_k);
  if (!choice.joined && !checked_below(call).empty())
    return plan(add_stacking(planner, call), config, planner);
  if (choice.joined && problem.more.empty() && problem.below.empty())
    fail("joined is for several b, or for a b of two axes with b_below.");
  if (choice.normalizes &&
      !(problem.norm && choice.streamed && (choice.joined || problem.more.empty())))
    fail("normalizes is for a norm, in one launch of the streamed kernel.");
  if (choice.normalizes && problem.a_columns) fail("normalizes does not go with a_columns.");
  if (problem.norm && !choice.normalizes)
    return plan(add_norm_steps(planner, call), config, planner);
  add_launches(planner, choice, split_k, problem, axes);
}

std::vector<Candidate> candidates(const Call& call, const Machine& machine) {
  const GemmProblem problem = read_gemm_call(call).problem;
  if (!checked_below(call).empty())
    return stacked_candidates(call, problem.normalized(), machine, split_of(call));
  std::vector<Candidate> all;
  if (!problem.norm) {
    all = several_candidates(problem, machine, split_of(call));
    // What is settled for one b says nothing of several launches.
    for (Candidate& each : all)
      each.settled = each.settled && (problem.more.empty() || each.config.as<GemmChoice>().joined);
    return all;
  }
  if (split_of(call) <= 1 && !problem.invariant)
    all = streamed_candidates(problem.normalized(), machine);
  const bool settled = !all.empty() && all[0].settled;
  auto [product, of_norm] = norm_steps_work(call, machine);
  for (Work& work : of_norm) work.in_common = all.empty();
  for (Candidate& each : candidates(product, machine)) {
    each.work.insert(each.work.end(), of_norm.begin(), of_norm.end());
    each.settled &= !settled;
    all.push_back(std::move(each));
  }
  return all;
}

double flops(const Call& call) {
  const GemmProblem problem = read_gemm_call(call).problem;
  return (problem.gated ? 4.0 : 2.0) * static_cast<double>(call["out"].elements()) *
         static_cast<double>(problem.k);
}

Operation make_operation(bool grouped, std::vector<std::string> samples) {
  using enum OptionKind;
  Operation op{
      .name = grouped ? "grouped_gemm" : "gemm",
      .ports = {{"a"}, {"b"}, {"out", Port::Role::Output}},
      .options = {{"out_dtype", Type},
                  {"alpha", Real},
                  {"beta", Real},
                  {"activation", Text},
                  {"epilogue", Text},
                  {"divisor", Real},
                  {"a_format", Type},
                  {"b_format", Type},
                  {"block_a", Integers},
                  {"block_b", Integers},
                  {"tf32", Flag},
                  {"fast_sums", Flag},
                  {"prepacked", Flag},
                  {"b_nested", Text},
                  kBatchInvariant},
      .check = check_gemm_call,
      .candidates = candidates,
      .plan = plan,
      .flops = flops,
      .families = {&gemm_family(), &gemm_finish_family(), &gemm_repack_family(),
                   &gemm_gather_family(), &gemm_sliced_family(), &gemm_streamed_family(),
                   &gemm_decoding_family()},
      .samples = std::move(samples),
  };
  if (grouped)
    op.families.insert(op.families.end(), {&gemm_tile_list_family(), &gemm_ragged_family()});
  if (grouped)
    op.ports.insert(op.ports.begin() + 2, {"group_sizes"});
  else
    op.options.push_back({"split_k", Integer});
  for (const std::string_view name : kInputNames)
    op.ports.push_back({.name = std::string(name), .optional = true, .in_place = true});
  for (const std::string_view name : kBlockNames)
    op.ports.push_back({.name = std::string(name), .optional = true});
  op.ports.push_back({.name = "a_columns", .optional = true});
  if (grouped) return op;
  for (const char* name : {"b1", "b2", "bias1", "bias2", "norm_weight", "norm_bias"})
    op.ports.push_back({.name = name, .optional = true});
  for (const std::string_view name : kBelowNames)
    op.ports.push_back({.name = std::string(name), .optional = true});
  op.options.insert(
      op.options.end(),
      {{"norm", Text}, {"norm_eps", Real}, {"norm_offset", Real}, {"constant_b", Flag}});
  return op;
}

}  // namespace

std::pair<Activation, bool> gemm_activation_of(const Call& call) {
  const std::string text = normalized(call.get<std::string>("activation", "none"));
  if (text == "swiglu") return {Activation::Silu, true};
  if (text == "geglu") return {Activation::Gelu, true};
  if (text == "geglu_tanh") return {Activation::GeluTanh, true};
  try {
    return {tile::parse_activation(text), false};
  } catch (const ValueError& error) {
    fail("{} The gated ones are swiglu, geglu and geglu_tanh.", error.what());
  }
}

GemmProblem gemm_problem_of(const Call& call) { return read_gemm_call(call).problem.normalized(); }

Operation gemm_operation() {
  return make_operation(false,
                        {"a=f16[4096,4096] b=f16[4096,4096]/[1,4096]",
                         "a=bf16[3,67,33] b=bf16[3,33,129] bias=f32[129] alpha=2 activation=gelu",
                         "a=bf16[4,2048] b=bf16[2048,128]/[1,2048] bias=f32[128]",
                         "a=bf16[16,1024] b=u8[512,256] b_format=u4 scale_b=bf16[8,256] split_k=2",
                         "a=bf16[1,4096] b=u8[2048,512]/[1,2048] b_format=i4 scale_b=f16[128,512]",
                         "a=bf16[300,512] b=u8[288,64] b_nested=planar_q4_k a_columns=i32[512]",
                         "a=bf16[64,1024] b=u8[512,8192]/[1,512] b_format=i4 scale_b=f16[8,8192]",
                         "a=bf16[1,2048] b=bf16[2048,1024]/[1,2048] b1=bf16[2048,1024]/[1,2048] "
                         "norm=rms norm_weight=bf16[2048] activation=swiglu constant_b=yes"});
}

Operation grouped_gemm_operation() {
  return make_operation(
      true, {"a=e4m3[96,256] b=e4m3[4,256,256]/[65536,1,256] group_sizes=i32[4] scale_a=f32[96,2] "
             "scale_b=f32[4,2,2] activation=swiglu",
             "a=bf16[16384,2048] b=bf16[32,2048,1536]/[3145728,1,2048] group_sizes=i32[32]"});
}

}  // namespace rocke
