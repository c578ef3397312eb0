#include "kernels/moe/training_rows.h"

#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/gemm/spec.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

using namespace tile;

// The function of a kernel on the row skeleton, whose text is like
// "backward/silu/7:1.702:1/bf16/no".
struct ChoiceFunction {
  enum class Kind : uint8_t { Spread, Activate, Backward };
  Kind kind = Kind::Spread;
  Activation activation = Activation::None;
  GateClamp clamp;
  DType pairs = DType::I32;  // what the halves of a word hold, if a gate and its value share one
  bool weighted = false;     // `out` is written times the choice's weight

  std::vector<Setting> fields() {
    return {{"function", kind, {"spread", "activate", "backward"}},
            {"activation", activation},
            clamp_setting(clamp),
            {"pairs", pairs},
            {"weighted", weighted}};
  }
};

// A thread's row: its choice, and the tables' rows for that.
class ChoiceRows {
 public:
  ChoiceRows(RowKernel& rows, const ChoiceFunction& function) : rows_(rows), function_(function) {
    const Value row = one("places");
    valid_ = row >= 0;
    for (const char* table : {"out", "gate", "value", "dhidden", "dgate", "dvalue"})
      if (rows.has(table)) rows.redirect(table, max(row, 0), valid_);
    if (rows.has("weights")) weight_ = rows.each_row(convert(one("weights"), DType::F32));
  }

  void spread() {
    const auto copy = [&] { function_.weighted ? write_out(rows_.read("x")) : write_raw(); };
    if (!rows_.has("sums")) return rows_.sweep(copy);
    const Value expert = select(valid_, one("ids"), 0);
    write_sum([&] {
      copy();
      return rows_.read("x") * convert(rows_.look_up("bias", expert, valid_), DType::F32);
    });
  }

  void activate() {
    rows_.sweep([&] {
      const auto [gate, value] = read_preactivation();
      write_out(map(gate, value, [&](Value x, Value y) {
        return is_gated() ? activate_gated(function_.activation, function_.clamp, x, y)
                          : tile::activate(function_.activation, x);
      }));
    });
  }

  void backward() {
    const auto piece = [&] {
      const auto [gate, value] = read_preactivation();
      const Tile dhidden = rows_.read("dhidden"), weighted = dhidden * weight_;
      std::array<std::vector<Value>, 3> chunks;
      for (size_t i = 0; i < gate.chunks().size(); ++i) {
        const Value x = gate.chunks()[i], dout = weighted.chunks()[i];
        const ActivationGradients found =
            is_gated() ? activate_gated_backward(function_.activation, function_.clamp, x,
                                                 value.chunks()[i], dout)
                       : activate_backward(function_.activation, x, dout);
        chunks[0].push_back(found.result);
        chunks[1].push_back(found.dx);
        chunks[2].push_back(is_gated() ? found.dvalue : found.dx);
      }
      const Tile hidden(gate.layout(), chunks[0]);
      if (rows_.has("out")) write_out(hidden);
      if (rows_.has("dgate"))
        write_gradients({gate.layout(), chunks[1]}, {gate.layout(), chunks[2]});
      return dhidden * hidden;
    };
    rows_.has("sums") ? write_sum(piece) : rows_.sweep(piece);
  }

 private:
  bool in_pairs() const { return function_.pairs != DType::I32; }
  bool is_gated() const { return in_pairs() || rows_.has("value"); }
  Value one(std::string_view name) const {
    return rows_.read_one(name, rows_.builder().integer(0)).slots(0, 1);
  }

  // With no gate, both are the one product.
  std::array<Tile, 2> read_preactivation() {
    if (!in_pairs()) return {rows_.read("gate"), rows_.read(is_gated() ? "value" : "gate")};
    const auto half = [&](int shift) {
      return map(rows_.read_raw("gate"), [&](Value words) {
        const ir::Type type = words.type().with_element(function_.pairs);
        return convert(bitcast(convert(words >> shift, DType::I16), type), DType::F32);
      });
    };
    return {half(0), half(16)};
  }

  void write_gradients(const Tile& dgate, const Tile& dvalue) const {
    if (!in_pairs()) {
      rows_.write("dgate", dgate);
      if (is_gated()) rows_.write("dvalue", dvalue);
      return;
    }
    rows_.write("dgate", map(dgate, dvalue, [&](Value x, Value y) {
                  std::vector<Value> words;
                  for (int i = 0; i < x.type().count; ++i) {
                    const Value both = ir::pack(std::array{slice(x, i), slice(y, i)});
                    words.push_back(bitcast(convert(both, function_.pairs), DType::I32));
                  }
                  return words.size() == 1 ? words[0] : ir::pack(words);
                }));
  }

  void write_raw() { rows_.write("out", rows_.read_raw("x")); }
  void write_out(const Tile& x) const { rows_.write("out", function_.weighted ? x * weight_ : x); }

  void write_sum(const RowKernel::Piece& terms) {
    Tile sum = rows_.sum(terms);
    if (rows_.has("dots")) sum = sum + rows_.each_row(one("dots"));
    rows_.write_one("sums", map(sum, [&](Value x) { return select(valid_, x, 0.0); }));
  }

  RowKernel& rows_;
  const ChoiceFunction& function_;
  Value valid_;
  Tile weight_;
};

ir::KernelDef build_choice_rows(const Settings& settings, const Target& target) {
  const auto spec = settings.as<RowSpec>();
  check_row_spec(spec, target);
  ChoiceFunction function;
  const std::vector<Setting> fields = function.fields();
  const std::vector<std::string_view> words = split(spec.function, "/");
  if (words.size() != fields.size() || spec.down)
    fail("function must have {} fields, and down must be no.", fields.size());
  for (size_t i = 0; i < words.size(); ++i) fields[i].read(words[i]);
  require_type("pairs", function.pairs, {DType::I32, DType::F16, DType::BF16});
  const RowConfig& config = spec.config;
  Builder b(format("moe_{}_{}x{}x{}", words[0], config.lanes, config.chunks, spec.width), &target);
  b.definition().block_size = config.lanes * config.rows;
  RowKernel rows(b, spec);
  ChoiceRows choice(rows, function);
  switch (function.kind) {
    case ChoiceFunction::Kind::Spread: choice.spread(); break;
    case ChoiceFunction::Kind::Activate: choice.activate(); break;
    case ChoiceFunction::Kind::Backward: choice.backward(); break;
  }
  return std::move(b).finish();
}

// With `sums`, each row gives one number, in an order that follows from its length alone.
RowJob job_of_choices(ChoiceFunction function, const ExpertLayer& layer, const TensorArg& rows,
                      int64_t columns, const std::optional<TensorArg>& sums = {}) {
  std::vector<std::string> words;
  for (const Setting& field : function.fields()) words.push_back(field.show());
  RowJob job{.family = &moe_training_rows_family(),
             .kind = sums ? RowJob::Kind::Whole : RowJob::Kind::Elements,
             .shape = {layer.tokens(), layer.k(), columns},
             .function = join(words, "/"),
             .auxiliary = true,
             .invariant = sums.has_value()};
  job.add_beside("places", with_axis(rows, -1));
  if (function.weighted || function.kind == ChoiceFunction::Kind::Backward)
    job.add_beside("weights", with_axis(layer.weights, -1));
  if (sums) job.add_beside("sums", with_axis(*sums, -1));
  return job;
}

ChoiceFunction activation_function(ChoiceFunction::Kind kind, const ExpertLayer& layer) {
  return {kind, layer.activation, layer.clamp, layer.interleaved ? layer.x.dtype : DType::I32};
}

// `start` comes before the names of the tables.
void add_gate_and_value(RowJob& job, const ExpertLayer& layer, const std::string& start,
                        const TensorArg& both) {
  const int64_t inner = job.shape.back();
  if (layer.interleaved)
    return job.add_table(start + "gate",
                         TensorArg::dense(DType::I32, {both.size(0), inner}, both.address));
  job.add_table(start + "gate", narrowed(both, 1, 0, inner));
  if (layer.gated) job.add_table(start + "value", narrowed(both, 1, inner, inner));
}

}  // namespace

const Family& moe_training_rows_family() {
  static const Family family{"moe_training_rows", build_choice_rows};
  return family;
}

void add_expert_activation(Planner& planner, const ExpertLayer& layer, const TensorArg& rows,
                           const TensorArg& preactivation, const TensorArg& hidden) {
  RowJob job = job_of_choices(activation_function(ChoiceFunction::Kind::Activate, layer), layer,
                              rows, hidden.size(1));
  add_gate_and_value(job, layer, "", preactivation);
  job.add_table("out", hidden);
  add_rows(planner, job);
}

void add_spread(Planner& planner, const ExpertLayer& layer, const TensorArg& rows,
                const TensorArg& from, const TensorArg& to, bool weighted,
                const std::optional<TensorArg>& dots) {
  RowJob job = job_of_choices({.weighted = weighted}, layer, rows, to.size(1), dots);
  job.add("x", with_axis(from, 1));
  job.add_table("out", to);
  if (dots) {
    job.add_beside("ids", with_axis(layer.ids, -1));
    job.add_table("bias", layer.routed.products[1].bias.value());
  }
  add_rows(planner, job);
}

void add_expert_activation_backward(Planner& planner, const ExpertLayer& layer,
                                    const TensorArg& rows, const ExpertActivationGradients& of) {
  ChoiceFunction function = activation_function(ChoiceFunction::Kind::Backward, layer);
  function.weighted = of.weighs_hidden;
  RowJob job = job_of_choices(function, layer, rows, of.dhidden.size(1), of.dweights);
  job.add_table("dhidden", of.dhidden);
  add_gate_and_value(job, layer, "", of.preactivation);
  if (of.dpreactivation) add_gate_and_value(job, layer, "d", *of.dpreactivation);
  if (of.hidden) job.add_table("out", *of.hidden);
  if (of.dots) job.add_beside("dots", with_axis(*of.dots, -1));
  add_rows(planner, job);
}

}  // namespace rocke
