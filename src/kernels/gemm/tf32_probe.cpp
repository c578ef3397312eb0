// The op tf32_probe: a[M, K] b[K, N] with one wave to a tile and no pipeline, so that all that can
// differ between its variants is the atom and how a float32 becomes the atom's operand.
//
//   side x 8 of a   times   8 x side of b   ---->   side x side of the sums, in registers
//
// Each step loads both tiles straight into the atom's layouts, prepares them, and multiplies.
#include "kernels/common/views.h"
#include "kernels/operation.h"
#include "kernels/signature.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"
#include "tile/mma.h"
#include "tile/tile_order.h"

namespace rocke {

using namespace tile;

enum class Tf32Preparation : uint8_t {
  Raw,        // the same bits, of which the atom ignores the last 13
  Carrier,    // likewise, by way of an integer register
  Rounded,    // to nearest even, by the GPU
  Prepacked,  // the memory holds TF32, which the host has rounded or masked
  Fp32,       // the control, on the float32 atom
};

struct Tf32ProbeSpec {
  int side = 16;
  Tf32Preparation preparation = Tf32Preparation::Raw;
};

std::vector<Setting> settings_of(Tf32ProbeSpec& spec) {
  return {{"side", spec.side},
          {"preparation", spec.preparation, {"raw", "carrier", "rne", "prepacked", "fp32"}}};
}

namespace {

constexpr int kProbeDepth = 8;

// The target's atom of this side, else its only one. Without TF32 it is one for float32.
const Atom& probe_atom(const Tf32ProbeSpec& spec, const Target& target) {
  if (spec.side != 16 && spec.side != 32) fail("side is {}, but must be 16 or 32.", spec.side);
  const DType wanted = spec.preparation == Tf32Preparation::Fp32 ? DType::F32 : DType::TF32;
  for (const DType input : {wanted, DType::F32}) {
    const Atom* found = nullptr;
    for (const Atom* atom : atoms_of(target))
      if (atom->input == input && !atom->asynchronous && (!found || atom->m == spec.side))
        found = atom;
    if (found) return *found;
  }
  return find_atom(target, DType::F32, 4, 8, 1);
}

Value prepared(Value x, Tf32Preparation how) {
  switch (how) {
    case Tf32Preparation::Raw: return bitcast(x, DType::TF32);
    case Tf32Preparation::Carrier:
      return bitcast(x.builder->op(Opcode::Opaque, {bitcast(x, DType::I32)}), DType::TF32);
    case Tf32Preparation::Rounded: return convert(x, DType::TF32);
    default: return x;
  }
}

Signature probe_signature(const Tf32ProbeSpec& spec) {
  const DType held = spec.preparation == Tf32Preparation::Prepacked ? DType::TF32 : DType::F32;
  return Signature()
      .tensor("A", held, 2, kAnyStrides, {0, 1})
      .tensor("B", held, 2, kAnyStrides, {0, 1})
      .tensor("C", DType::F32, 2, kAnyStrides, {0, 1});
}

ir::KernelDef build_tf32_probe(const Settings& settings, const Target& target) {
  auto spec = settings.as<Tf32ProbeSpec>();
  const Atom& atom = probe_atom(spec, target);
  const Shape tile = {spec.side, spec.side};
  Builder b(format("tf32_probe_{}_{}", spec.side, settings_of(spec)[1].show()), &target);
  b.definition().block_size = atom.threads;
  const Parameters p = probe_signature(spec).declare(b);
  const TensorView& left = p.tensor("A");
  const TensorView& c = p.tensor("C");

  const Team team(b, atom.threads);
  const Mma mma(team, {atom, tile, kProbeDepth, {1, 1}});
  const Point place = divide(b.op(Opcode::BlockIdX), ir::ceil_div(c.extents[1], spec.side));
  const Point at = {place[0] * spec.side, place[1] * spec.side};
  Tile sums = mma.zeros();
  b.loop(b.integer(0), left.extents[1], b.integer(kProbeDepth), sums.carried(), [&](Value first) {
    const auto operand = [&](const TensorView& view, Value row, const Layout& layout) {
      const Tile x = load(team, view.window({row, first}, layout.shape()), layout);
      return map(x,
                 [&](Value each) { return convert(prepared(each, spec.preparation), atom.input); });
    };
    const Tile rows = operand(left, at[0], mma.a_in_registers());
    sums = mma(rows, operand(p.tensor("B"), at[1], mma.b().value_or(Layout())), sums);
  });
  store(team, c.window(at, tile), sums);
  return std::move(b).finish();
}

Tf32ProbeSpec probe_spec_of(const Call& call) {
  Tf32ProbeSpec spec;
  const std::vector<Setting> settings = settings_of(spec);
  settings[0].read(format("{}", call.get<int64_t>("side", spec.side)));
  settings[1].read(normalized(call.get<std::string>("preparation", "raw")));
  return spec;
}

void check_tf32_probe(Call& call) {
  const TensorArg& a = call["a"];
  const TensorArg& b = call["b"];
  if (a.dtype != DType::F32 || b.dtype != DType::F32)
    fail<TypeError>("a and b must hold float32, not {} and {}.", numpy_name(a.dtype),
                    numpy_name(b.dtype));
  if (a.rank() != 2 || b.rank() != 2 || a.size(1) != b.size(0))
    fail("a and b must be [M, K] and [K, N], not {} and {}.", shape_text(a.shape),
         shape_text(b.shape));
  for (const int64_t size : {a.size(0), b.size(1), a.size(1)})
    check_range("each of M, N and K", size, 0, 1 << 16);
  probe_spec_of(call);
  call.output("out", DType::F32, {a.size(0), b.size(1)});
}

const Family& tf32_probe_family() {
  static const Family family{"tf32_probe", build_tf32_probe};
  return family;
}

void plan_tf32_probe(const Call& call, const Settings& config, Planner& planner) {
  const Tf32ProbeSpec spec = config.as(probe_spec_of(call));
  const Atom& atom = probe_atom(spec, planner.machine.target);
  planner.notes.push_back(format("the atom is {}", atom.op));
  if (atom.input == DType::F32 && spec.preparation != Tf32Preparation::Fp32)
    planner.notes.push_back(format("{} has no TF32, so it masks the operands and computes in fp32",
                                   planner.machine.target.name));
  const TensorArg& c = call["out"];
  const int64_t tiles =
      ceil_div<int64_t>(c.shape[0], spec.side) * ceil_div<int64_t>(c.shape[1], spec.side);
  LaunchPlan launch{{static_cast<uint32_t>(tiles)}, {static_cast<uint32_t>(atom.threads)}};
  launch.arguments =
      probe_signature(spec).pack({{"A", call["a"]}, {"B", permuted(call["b"], {1, 0})}, {"C", c}});
  planner.add({&tf32_probe_family(), Settings::of(spec, 2), std::move(launch)});
}

}  // namespace

Operation tf32_probe_operation() {
  return {
      .name = "tf32_probe",
      .ports = {{"a"}, {"b"}, {"out", Port::Role::Output}},
      .options = {{"side", OptionKind::Integer}, {"preparation", OptionKind::Text}},
      .check = check_tf32_probe,
      .candidates =
          [](const Call& call, const Machine&) {
            return std::vector<Candidate>{{Settings::of(probe_spec_of(call), 2), {streaming(0)}}};
          },
      .plan = plan_tf32_probe,
      .flops =
          [](const Call& call) {
            return 2 * static_cast<double>(call["out"].elements() * call["a"].size(1));
          },
      .families = {&tf32_probe_family()},
      .samples = {"a=f32[16,8] b=f32[8,16] preparation=rne"},
  };
}

}  // namespace rocke
