// rocKE's gemm_universal on the shared main loop. Users launch it by hand, so its parameters are
// fixed: (A, B, C, M, N, K), and for a batch (stride_a, stride_b, stride_c). Rows have no gaps.
//
//         grid x: tiles of N
//       +------+------+------+
//   y:  |      | one  |      |     z: the matrix of the batch, or with split_k a slice of K
//   of  +------+------+------+
//   M   |      |      |      |     With a tile order or `persistent`, x and y only number the
//       +------+------+------+     workgroups, and the order gives each its tiles.
//
// No planner has seen the matrices, so the kernel tests their alignment itself. For each tile it
//   1. runs the main loop, which has no steps if A or B is not aligned;
//   2. runs a loop of single elements, which has no steps if both are;
//   3. stores the sums, singly if C is not aligned, or with split_k adds them to C by atomics.
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/universal.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

Signature universal_signature(const GemmForm& form) {
  Signature signature;
  signature.tensor("A", form.a.dtype, 0, form.a.memory)
      .tensor("B", form.b.dtype, 0, form.b.memory)
      .tensor("C", form.c.dtype, 0, form.c.memory)
      .integers({"M", "N", "K"});
  if (form.batched) signature.integers({"stride_a", "stride_b", "stride_c"});
  return signature;
}

// A form that holds for any matrix.
TensorView unaligned(TensorView view) {
  view.form = {view.form.inner, 1, true};
  return view;
}

struct PackedMatrix {
  PackedMatrix(const TensorView& pointer, const Point& extents, Value batch_stride)
      : view{pointer.base, pointer.form, {extents[0], extents[1]}, std::vector<Value>(2)} {
    Builder& b = *view.base.builder;
    const int inner = view.form.inner;
    const int size = bytes(view.dtype());
    view.strides[inner] = b.integer(1, DType::I64);
    view.strides[1 - inner] = convert(extents[inner], DType::I64);
    Value steps = extents[inner];
    if (batch_stride) {
      view.extents.emplace_back();
      view.strides.push_back(convert(batch_stride, DType::I64));
      steps = steps | batch_stride;
    }
    const Value address = b.op(Opcode::Address, {view.base}, {}, DType::I32);
    aligned = equal((address | steps * size) & (view.form.width * size - 1), 0);
    aligned = aligned & (extents[inner] < kNearStrideBytes / size);
  }

  TensorView at(Value batch) const { return batch ? view.at(2, batch) : view; }

  TensorView view;
  Value aligned;  // whether the view's form holds
};

class UniversalKernel {
 public:
  UniversalKernel(Builder& b, const GemmPlan& plan, const Parameters& p)
      : builder_(b),
        plan_(plan),
        config_(plan.spec.config),
        m_(p["M"]),
        n_(p["N"]),
        k_(p["K"]),
        a_(p.tensor("A"), {m_, k_}, p["stride_a"]),
        b_(p.tensor("B"), {n_, k_}, p["stride_b"]),
        inputs_aligned_(a_.aligned & b_.aligned),
        c_(p.tensor("C"), {m_, n_}, p["stride_c"]),
        loop_(b, plan.loop) {}

  void build() {
    loop_.run([&] {
      const Value x = builder_.op(Opcode::BlockIdX);
      const Value y = builder_.op(Opcode::BlockIdY);
      if (!config_.persistent && config_.order == TileOrder())
        return compute({y * config_.tile[0], x * config_.tile[1]});
      const Value width = builder_.op(Opcode::GridDimX);
      const Value first = y * width + x;
      const Point counts = loop_.counts(m_, n_);
      const Value total = counts[0] * counts[1];
      const auto in_order = [&](Value index) {
        compute(loop_.origin_of(undo_round_robin(index, total, config_.order), counts));
      };
      if (config_.persistent)
        builder_.loop(first, total, width * builder_.op(Opcode::GridDimY), loop_.carried(),
                      in_order);
      else
        builder_.when(first < total, [&] { in_order(first); });
    });
  }

 private:
  void compute(const Point& origin) {
    const GemmForm& form = plan_.spec.form;
    const Value batch = form.batched ? builder_.op(Opcode::BlockIdZ) : Value();
    Value steps = ir::ceil_div(k_, config_.tile[2]);
    Value first_step;
    if (form.work == GemmWork::SplitK) {
      const Value slices = builder_.op(Opcode::GridDimZ);
      const Value share = (steps + slices - 1) / slices;
      first_step = min(builder_.op(Opcode::BlockIdZ) * share, steps);
      steps = min(share, steps - first_step);
    }
    // Unless it is `wanted`, it has no steps and reads nothing.
    const auto job = [&](TensorView a, TensorView b, Value wanted) {
      const Value own_steps = select(wanted, steps, 0);
      a.extents[1] = b.extents[1] = select(wanted, k_, 0);
      return MainLoopJob{own_steps, rows_of(a, origin[0], first_step),
                         plan_.spec.arguments == GemmArguments::Preshuffled
                             ? preshuffled(b, origin[1], first_step)
                             : rows_of(b, origin[1], first_step)};
    };
    const TensorView a = a_.at(batch);
    const TensorView b = b_.at(batch);
    loop_.compute(
        job(a, b, inputs_aligned_),
        [&](int row, const Tile& sums) {
          const Point at = origin + Coord{row, 0};
          first_step ? add_to_c(at, sums) : write(c_.at(batch), at, sums);
        },
        [&] { return job(unaligned(a), unaligned(b), inputs_aligned_ ^ 1); });
  }

  // Tile (i, step) of b is at index step * tiles along n + i.
  TileSource preshuffled(const TensorView& b, Value column, Value first_step) const {
    return [=, this](int, Value step, Shape shape) {
      const Value at = first_step ? first_step + step : step;
      const Value index =
          convert(at, DType::I64) * convert(ir::ceil_div(n_, shape[0]), DType::I64) +
          convert(column / shape[0], DType::I64);
      TensorView view = b;
      view.base = advance(b.base, index * (shape[0] * shape[1] * bytes(b.dtype())));
      view.extents = {select(at * shape[1] < b.extents[1], builder_.integer(shape[0]), 0),
                      builder_.integer(shape[1])};
      view.strides[0] = builder_.integer(shape[1], DType::I64);
      return view.window({builder_.integer(0), builder_.integer(0)}, shape);
    };
  }

  void add_to_c(const Point& origin, const Tile& sums) const {
    const Window window = unaligned(c_.view).window(origin, sums.shape());
    const Point thread = loop_.team().origin(sums.layout());
    const Opcode add = sums.dtype() == DType::I32 ? Opcode::AtomicAdd : Opcode::AtomicFadd;
    for (int slot = 0; slot < sums.layout().slot_count(); ++slot) {
      const Place to = window.locate(thread, place(sums.layout().slots(), slot));
      builder_.when(to.inside, [&] {
        builder_.op(add, {advance(to.memory, to.offset), sums.slots(slot, 1)});
      });
    }
  }

  void write(const TensorView& c, const Point& origin, const Tile& sums) const {
    const Tile result =
        as_result(c.dtype() == DType::I32 ? sums : convert(sums, DType::F32), c.dtype());
    const auto unchanged = [](const Tile& piece, const Point&) { return piece; };
    builder_.release_lds(0);
    const Writer singly(loop_.team(), {*plan_.target, StorePath::Elements, result.layout(),
                                       c.dtype(), c.form.inner, plan_.loop.pipeline.lds_bytes});
    builder_.branch(
        c_.aligned, {}, [&] { loop_.writer().write(c, origin, result, unchanged); },
        [&] { singly.write(unaligned(c), origin, result, unchanged); });
  }

  Builder& builder_;
  const GemmPlan& plan_;
  const GemmConfig& config_;
  Value m_, n_, k_;
  PackedMatrix a_, b_;
  Value inputs_aligned_;
  PackedMatrix c_;
  MainLoop loop_;
};

}  // namespace

void check_universal_spec(const GemmSpec& spec) {
  const GemmForm& form = spec.form;
  GemmForm plain{{form.a, form.b, form.c, form.compute}};
  plain.batched = form.batched;
  plain.work = form.work == GemmWork::SplitK ? form.work : GemmWork::Tiles;
  if (form != plain || form.a.packed || form.b.packed)
    fail("rocKE's arguments are for a plain product.");
  if (spec.config.pipeline.engine == CopyEngine::Tma || spec.config.store == StorePath::Tma)
    fail("rocKE's arguments have no tensor maps, which TMA needs.");
  if (spec.config.pipeline.schedule == Schedule::Specialized)
    fail("rocKE's arguments need a slow loop for any alignment, which cannot be specialized.");
  if (form.work == GemmWork::SplitK && (form.batched || form.c.dtype != form.sum_type()))
    fail("split_k takes the grid's third axis, so it cannot be batched, and adds into a C of {}.",
         name(form.sum_type()));
  if (spec.arguments == GemmArguments::Preshuffled && form.b.memory.inner != 1)
    fail("preshuffle_b needs a column-major B.");
}

ir::KernelDef build_universal_gemm(const GemmPlan& plan) {
  Builder b(kernel_name(plan.spec), plan.target);
  UniversalKernel(b, plan, universal_signature(plan.spec.form).declare(b)).build();
  return std::move(b).finish();
}

}  // namespace rocke
