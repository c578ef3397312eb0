// The gradient of an embedding's table: row r is the sum of dout over the tokens whose id is r. The
// tokens are sorted by id, so each row's are one stretch, which is summed in order in float32:
//
//   sorted tokens   | block 0 | block 1 | block 2 | block 3 | block 4 |
//   their ids       |  2  |  5 |              7               |  8 |x x|      x: to be skipped
//   row 7                      '-tokens-' parts[2]  parts[3]  '-' tokens
//
// 1. sort    A key is an id and then the token's index. Each launch merges 16 sorted runs of keys
//            into one: a thread finds its key's place by a binary search in each of them.
// 2. starts  A thread for each row of the table finds where its stretch starts.
// 3. parts   A block whose tokens all have one id is summed into a part. So an id that fills half
//            of the batch is shared among many workgroups.
// 4. rows    Each row sums its stretch, with the parts in place of their blocks. Most rows of a
//            large table have none. Those are written first, as zeros or from dresidual.
#include <algorithm>
#include <bit>

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/optional_tensor.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace ir;

constexpr int kMergedRuns = 16;
constexpr int kSearchThreads = 128;
constexpr int kRowsInFlight = 8;
constexpr int64_t kMostTableTokens = int64_t{1} << 27;

struct TableGradientConfig {
  int threads = 64;  // that share a row
  int rows = 1;      // of the table, that they take
  int block = 32;    // tokens in a part
};

struct TableGradientSpec {
  enum class Stage : uint8_t { Sort, Starts, Parts, Rows };
  Stage stage = Stage::Rows;
  DType from = DType::F32;  // of dout; for a sort, of the ids
  DType to = DType::F32;
  bool makes_keys = false;  // the first launch of a sort reads the ids
  int width = 1;
  int threads = kSearchThreads;
  int rows = 1;
  OptionalTensor residual;
  bool scaled = false;  // the residual has a factor
};

std::vector<Setting> settings_of(TableGradientConfig& config) {
  return {{"threads", config.threads}, {"rows", config.rows}, {"block", config.block}};
}

std::vector<Setting> settings_of(TableGradientSpec& spec) {
  return {{"stage", spec.stage, {"sort", "starts", "parts", "rows"}},
          {"from", spec.from},
          {"to", spec.to},
          {"makes_keys", spec.makes_keys},
          {"width", spec.width},
          {"threads", spec.threads},
          {"rows", spec.rows},
          tensor_setting("dresidual", spec.residual),
          {"scaled", spec.scaled}};
}

Signature signature_of(const TableGradientSpec& spec) {
  using enum TableGradientSpec::Stage;
  Signature all = Signature().integers({"tokens", "table_rows"});
  if (spec.scaled) all.tensor("factor", DType::F32);
  if (spec.residual.present) all.tensor("dresidual", spec.residual.dtype, 2);
  if (spec.stage == Sort)
    return all.integers({"run", "padding_idx"})
        .tensor("keys", spec.makes_keys ? spec.from : DType::I64)
        .tensor("merged", DType::I64);
  all.tensor("keys", DType::I64).tensor("starts", DType::I32);
  if (spec.stage == Starts) return all.integers({"run"});
  return all.integers({"columns", "apart", "block"})
      .divisor("spans")
      .tensor("dout", spec.from, 2)
      .tensor("parts", DType::F32, 2)
      .tensor("dtable", spec.to, 2);
}

class TableGradientKernel {
 public:
  TableGradientKernel(Builder& b, const TableGradientSpec& spec) : b_(b), spec_(spec) {}

  void build() {
    using enum TableGradientSpec::Stage;
    const Value own = linear_workgroup(b_) * spec_.threads + b_.op(Opcode::ThreadIdX);
    if (spec_.stage == Sort) return b_.when(own < tokens_, [&] { place_key(own); });
    if (spec_.stage == Starts) return b_.when(own <= table_rows_, [&] { find_start(own); });
    const auto [group, span] = p_.divisor("spans").divide(linear_workgroup(b_));
    column_ = (span * spec_.threads + b_.op(Opcode::ThreadIdX)) * spec_.width;
    b_.when(column_ < p_["columns"],
            [&, index = group] { spec_.stage == Parts ? sum_block(index) : sum_rows(index); });
  }

 private:
  // Ids that are skipped come after all others.
  Value key_at(Value index) const {
    const Value read = wide(element_at(offset_by(p_["keys"], index)));
    if (!spec_.makes_keys) return read;
    const Value rows = wide(table_rows_);
    const Value id = b_.op(Opcode::Umin, {read, rows});
    return (select(equal(id, wide(p_["padding_idx"])), rows, id) << 32) | wide(index);
  }
  Value id_at(Value index) const { return convert(key_at(index) >> 32, DType::I32); }

  // How many keys are less than `key`, in all of so many sorted runs from `first`.
  Value count_below(Value key, Value first, int runs) const {
    const Value run = p_["run"];
    std::vector<Value> counts(runs, zero_);
    const auto probe = [&](int i, Value step) {
      const Value index = first + run * i + counts[i] + step - 1;
      const Value less = (index < tokens_) & (key_at(min(index, tokens_ - 1)) < key);
      counts[i] = counts[i] + select(less, step, 0);
    };
    Value step = run >> 1;
    b_.loop_while(
        {&counts, &step}, [&] { return step > 0; },
        [&] {
          for (int i = 0; i < runs; ++i) probe(i, step);
          step = step >> 1;
        });
    Value total = zero_;
    for (int i = 0; i < runs; ++i) {
      probe(i, b_.integer(1));
      total = total + counts[i];
    }
    return total;
  }

  void place_key(Value index) const {
    const Value key = key_at(index), first = index & (0 - p_["run"] * kMergedRuns);
    write_if(always_, offset_by(p_["merged"], first + count_below(key, first, kMergedRuns)), key);
  }

  void find_start(Value row) const {
    write_if(always_, offset_by(p_["starts"], row), count_below(wide(row) << 32, zero_, 1));
  }

  // Adds the rows from `first` to `end` of the parts, or of dout in sorted order.
  void add(Value& sum, std::string_view from, Value first, Value end) const {
    b_.loop(first, end, b_.integer(kRowsInFlight), {&sum}, [&](Value start) {
      std::array<Value, kRowsInFlight> terms;
      for (int i = 0; i < kRowsInFlight; ++i) {
        terms[i] = min(start + i, end - 1);
        if (from == "dout") terms[i] = convert(key_at(terms[i]), DType::I32);
      }
      for (int i = 0; i < kRowsInFlight; ++i)
        terms[i] = read_if(start + i < end, place(from, terms[i]), spec_.width);
      for (const Value term : terms) sum = sum + convert(term, DType::F32);
    });
  }

  Value place(std::string_view name, Value row) const {
    return offset_by(p_.tensor(name).pointer({row}), column_);
  }
  Value no_sum() const { return b_.zero(Type::vector(DType::F32, spec_.width)); }

  void sum_block(Value index) const {
    const Value first = index * p_["block"], end = first + p_["block"];
    b_.when(end <= tokens_, [&] {
      b_.when(equal(id_at(first), id_at(end - 1)) & (id_at(first) < table_rows_), [&] {
        Value sum = no_sum();
        add(sum, "dout", first, end);
        write_if(always_, place("parts", index), sum);
      });
    });
  }

  Value start_of(Value row) const {
    return element_at(offset_by(p_["starts"], min(row, table_rows_)));
  }
  Value read_residual(Value row) const {
    if (!spec_.residual.present) return {};
    return read_if(row < table_rows_, place("dresidual", row), spec_.width);
  }
  void write_row(Value wanted, Value row, Value sum, Value residual) const {
    if (residual) sum = fma(convert(residual, DType::F32), splat(factor_, spec_.width), sum);
    write_if(wanted, place("dtable", row), convert(sum, spec_.to));
  }

  // A workgroup's rows lie far apart, since a vocabulary's commonest words are neighbours.
  void sum_rows(Value group) const {
    const Value apart = p_["apart"], block = p_["block"];
    const Value lowest = select(group < apart, group, table_rows_);
    std::vector<std::array<Value, 4>> loaded;
    for (int i = 0; i < spec_.rows; ++i) {
      const Value row = min(lowest + apart * i, table_rows_);
      loaded.push_back({row, start_of(row), start_of(row + 1), read_residual(row)});
    }
    Value any_used = b_.zero(DType::I1);
    for (const auto& [row, first, end, residual] : loaded) {
      write_row((row < table_rows_) & equal(first, end), row, no_sum(), residual);
      any_used = any_used | (first < end);
    }
    b_.loop(select(any_used, lowest, table_rows_), table_rows_, apart, {}, [&](Value row) {
      const Value first = start_of(row), end = start_of(row + 1);
      b_.when(first < end, [&] {
        const Value first_part = (first + block - 1) / block, end_part = end / block;
        const Value whole = first_part < end_part, residual = read_residual(row);
        Value sum = no_sum();
        add(sum, "dout", first, select(whole, first_part * block, end));
        add(sum, "parts", first_part, end_part);
        add(sum, "dout", select(whole, end_part * block, end), end);
        write_row(always_, row, sum, residual);
      });
    });
  }

  Builder& b_;
  const TableGradientSpec& spec_;
  const Parameters p_ = signature_of(spec_).declare(b_);
  const Value zero_ = b_.integer(0), always_ = b_.integer(1, DType::I1);
  const Value tokens_ = p_["tokens"], table_rows_ = p_["table_rows"];
  const Value factor_ = spec_.scaled ? element_at(p_["factor"]) : b_.real(1);
  Value column_;
};

KernelDef build_table_gradient(const Settings& settings, const Target& target) {
  const auto spec = settings.as<TableGradientSpec>();
  if (!is_power_of_two(spec.threads) || spec.threads < 64 || spec.threads > kMaxBlockSize)
    fail("threads is {}, but must be a power of two from 64 to {}.", spec.threads, kMaxBlockSize);
  if (spec.makes_keys && spec.stage != TableGradientSpec::Stage::Sort)
    fail("makes_keys is for stage=sort.");
  (spec.makes_keys ? require_index : require_float)("from", spec.from);
  require_float("to", spec.to);
  require_float("dresidual", spec.residual.dtype);
  check_range("rows", spec.rows, 1, kRowsInFlight);
  check_form("a row", {1, spec.width}, DType::F16);
  TableGradientSpec shown = spec;
  Builder b(format("embedding_backward_{}_{}_{}x{}", settings_of(shown)[0].show(), name(spec.from),
                   spec.threads, spec.width),
            &target);
  b.definition().block_size = spec.threads;
  TableGradientKernel(b, spec).build();
  return std::move(b).finish();
}

void check_table_gradient(Call& call) {
  const TensorArg& dout = call["dout"];
  require_float("dout", dout.dtype);
  if (dout.rank() == 0) fail("dout has no axes, but must be [..., dim].");
  require_index("ids", call["ids"].dtype);
  require_shape(call, "ids", {dout.shape.begin(), dout.shape.end() - 1});
  check_range("the number of ids", call["ids"].elements(), 0, kMostTableTokens);
  check_range("the length of a row", dout.size(-1), 0, tile::kMaxExtent);
  if (!call.has("rows")) fail<TypeError>("it needs rows, the number of the table's.");
  const auto rows = call.get<int64_t>("rows");
  check_range("rows", rows, 0, int64_t{1} << 29);
  if (call.has("padding_idx"))
    check_range("padding_idx", call.get<int64_t>("padding_idx"), -rows, rows - 1);
  const TensorArg& dtable = call.output("dtable", call.get("out_dtype", dout.dtype),
                                        {rows, dout.size(-1)}, call.has("out_dtype"));
  require_float("the result", dtable.dtype);
  if (call.has("dresidual")) require_float("dresidual", call["dresidual"].dtype);
  require_shape(call, "dresidual", dtable.shape);
  if (!call.has("factor")) return;
  if (!call.has("dresidual")) fail("factor multiplies dresidual, and there is none.");
  require_type("factor", call["factor"].dtype, {DType::F32});
  require_shape(call, "factor", {});
}

std::vector<Candidate> table_gradient_candidates(const Call& call, const Machine& machine) {
  const TensorArg& dtable = call["dtable"];
  const int64_t runs = ceil_div<int64_t>(dtable.size(1), 8);
  TableGradientConfig config;
  if (runs % 128 == 0) config.threads = 128;
  // A workgroup that only writes one row of zeros ends sooner than the next can start.
  const int64_t threads = dtable.size(0) * round_up<int64_t>(runs, config.threads);
  while (config.rows < kRowsInFlight &&
         threads > int64_t{8192} * config.rows * machine.compute_units)
    config.rows *= 2;
  return {{Settings::of(config, 3),
           {streaming(call["dout"].size_in_bytes() + dtable.size_in_bytes(), 6)}}};
}

void plan_table_gradient(const Call& call, const Settings& settings, Planner& planner) {
  using enum TableGradientSpec::Stage;
  const auto config = settings.as<TableGradientConfig>();
  check_range("rows in config=", config.rows, 1, kRowsInFlight);
  check_range("threads", config.threads, 64, kMaxBlockSize);
  check_range("block", config.block, 2, 65536);
  const int64_t tokens = call["ids"].elements(), rows = call["dtable"].size(0);
  const int64_t columns = call["dtable"].size(1);
  const TensorArg starts = planner.workspace(DType::I32, {rows + 1});
  if (tokens == 0) planner.zero(starts);

  const auto padding = call.get<int64_t>("padding_idx", rows);
  const TensorArg ids = densified(planner, call["ids"]);
  NamedArguments arguments = {{"tokens", tokens},
                              {"table_rows", rows},
                              {"padding_idx", padding < 0 ? padding + rows : padding},
                              {"keys", ids},
                              {"starts", starts}};
  const auto launch = [&](const TableGradientSpec& spec, int64_t workgroups) {
    planner.add({.family = call.operation().families[0],
                 .spec = Settings::of(spec, 1),
                 .launch = {.grid = linear_grid(workgroups),
                            .block = {static_cast<uint32_t>(spec.threads)},
                            .arguments = signature_of(spec).pack(arguments)},
                 .auxiliary = spec.stage != Rows});
  };

  std::array keys = {planner.workspace(DType::I64, {tokens}),
                     planner.workspace(DType::I64, {tokens})};
  for (int64_t run = 1; run < tokens + (tokens == 1); run *= kMergedRuns) {
    arguments.set("run", run).set("merged", keys[0]);
    launch({.stage = Sort, .from = run == 1 ? ids.dtype : DType::F32, .makes_keys = run == 1},
           ceil_div<int64_t>(tokens, kSearchThreads));
    arguments.set("keys", keys[0]);
    std::swap(keys[0], keys[1]);
  }
  arguments.set("run", static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(tokens))));
  if (tokens > 0) launch({.stage = Starts}, ceil_div<int64_t>(rows + 1, kSearchThreads));

  const TensorArg given = densified(planner, call["dout"]);
  const TensorArg dout = TensorArg::dense(given.dtype, {tokens, columns}, given.address);
  DenseResults results(planner);
  const TensorArg dtable = results.place_of(call["dtable"]);
  const int width = run_width(dout, dout.dtype == DType::F32 ? 4 : 8);
  const int64_t spans = ceil_div<int64_t>(columns, int64_t{config.threads} * width);
  const int64_t blocks = tokens / config.block;
  arguments.set("columns", columns).set("spans", spans).set("dout", dout).set("dtable", dtable);
  const int64_t apart = ceil_div<int64_t>(rows, config.rows);
  arguments.set("apart", apart).set("block", int64_t{config.block});
  arguments.set("parts", planner.workspace(DType::F32, {blocks, columns}));
  TableGradientSpec spec{Parts, dout.dtype, dtable.dtype, false, width, config.threads};
  if (blocks > 0) launch(spec, blocks * spans);
  spec.stage = Rows;
  spec.rows = config.rows;
  if (const TensorArg* residual = call.find("dresidual")) {
    spec.residual = {true, residual->dtype};
    arguments.set("dresidual", densified(planner, *residual));
  }
  spec.scaled = call.has("factor");
  if (spec.scaled) arguments.set("factor", call["factor"]);
  launch(spec, apart * spans);
  results.deliver();
}

}  // namespace

Operation embedding_backward_operation() {
  using enum OptionKind;
  static const Family family{"embedding_backward", build_table_gradient};
  return {.name = "embedding_backward",
          .ports = {{"dout"},
                    {"ids"},
                    {"dtable", Port::Role::Output},
                    {.name = "dresidual", .optional = true},
                    {.name = "factor", .optional = true}},
          .options = {{"rows", Integer}, {"padding_idx", Integer}, {"out_dtype", Type}},
          .check = check_table_gradient,
          .candidates = table_gradient_candidates,
          .plan = plan_table_gradient,
          .families = {&family},
          .samples = {"dout=bf16[2,100,768] ids=i64[2,100] rows=512 padding_idx=0"}};
}

}  // namespace rocke
