// The cross-entropy of a linear layer's logits, and its gradients, with the logits of only one
// chunk of tokens in memory at a time:
//
//   x       | chunk 0 | chunk 1 | ... |         for each chunk, in order:
//                |
//                v                              1. logits = x weight' + bias
//   logits  | tokens x vocabulary |             2. the tokens' losses; the logits become G, their
//                |          |                      gradient (token_loss.cpp)
//                v          v                   3. dx = G weight
//   dx      | chunk 0 |   dweight               4. dweight += G' x, and dbias += the sum of G's
//   rows
//
// linear_cross_entropy stops after the losses. Its backward op gives the loss too, so a training
// step whose loss is one number walks once, before the gradient of that number is known.
#include <algorithm>
#include <cfloat>
#include <utility>

#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "kernels/loss/token_loss.h"
#include "kernels/loss/totals.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke {
namespace {

// Of a chunk's logits. Past kMostChunkTokens, the products gain nothing from a longer chunk.
constexpr int64_t kMostChunkBytes = int64_t{1} << 30, kUncutBytes = int64_t{1} << 22;
constexpr int64_t kMostChunkTokens = 8192, kChunkGrain = 128;
// The roundings of a sum of so many chunks in bfloat16 add up to 1.6 times one rounding.
constexpr int64_t kMostRoundedChunks = 4;
// With no dloss, a float16 G is multiplied by this, which the products divide out in float32. G is
// within 1 of zero, so no loss scale that a caller could apply to it would keep more of it.
constexpr double kFloat16Lift = 0x1p15;

constexpr int64_t kMostLossExtent = int64_t{1} << 28;

enum class LossReduction : uint8_t { Mean, Sum, None };

struct LossConfig : TokenLossConfig {
  int tokens = 0;  // of a chunk
};

std::vector<Setting> settings_of(LossConfig& config) {
  return {{"tokens", config.tokens},
          {"threads", config.threads},
          {"runs", config.runs},
          {"kept", config.kept}};
}

bool gives_gradients(const Call& call) { return call.operation().name.ends_with("backward"); }

LossReduction loss_reduction(const Call& call) {
  LossReduction reduction{};
  Setting("reduction", reduction, {"mean", "sum", "none"})
      .read(call.get<std::string>("reduction", "mean"));
  return reduction;
}

// The part of each chunk's job that the options give.
TokenLossJob loss_rule(const Call& call) {
  TokenLossJob rule{.ignore_index = call.get<int64_t>("ignore_index", -100),
                    .smoothing = call.get<double>("label_smoothing")};
  if (!(rule.smoothing >= 0 && rule.smoothing <= 1))
    fail("label_smoothing is {}, but must be from 0 to 1.", rule.smoothing);
  const auto positive = [&](std::string_view option) {
    const double number = call.get(option, 1.0);
    if (!(number >= FLT_MIN && number <= FLT_MAX))
      fail("{} is {}, but must be positive and finite, or else left out.", option, number);
    return number;
  };
  rule.logit_scale = positive("logit_scale");
  if (call.has("softcap")) rule.softcap = positive("softcap");
  return rule;
}

void check_loss(Call& call) {
  const TensorArg& x = call["x"];
  const TensorArg& weight = require_rank(call, "weight", 2, "[vocabulary, hidden]");
  require_float("x", x.dtype);
  if (weight.dtype != x.dtype)
    fail<TypeError>("x holds {}, but weight holds {}.", numpy_name(x.dtype),
                    numpy_name(weight.dtype));
  if (call.get<bool>("tf32") && x.dtype != DType::F32)
    fail<TypeError>("tf32 is a way to multiply float32, not {}.", numpy_name(x.dtype));
  if (x.rank() == 0 || x.size(-1) != weight.size(1))
    fail(
        "x has shape {} and weight has shape {}, but they must be [..., hidden] and [vocabulary, "
        "hidden].",
        shape_text(x.shape), shape_text(weight.shape));
  check_range("the vocabulary", weight.size(0), 1, kMostLossExtent);
  const Extents tokens(x.shape.begin(), x.shape.end() - 1);
  require_index("target", call["target"].dtype);
  require_shape(call, "target", tokens);
  check_range("the number of tokens", call["target"].elements(), 0, kMostLossExtent);
  if (call.has("bias")) require_float("bias", call["bias"].dtype);
  require_shape(call, "bias", {weight.size(0)});
  loss_rule(call);
  const Extents of_loss = loss_reduction(call) == LossReduction::None ? tokens : Extents();
  call.output("loss", DType::F32, of_loss);
  if (!gives_gradients(call)) return;

  if (call.has("dloss")) require_float("dloss", call["dloss"].dtype);
  require_shape(call, "dloss", of_loss);
  for (const std::string port : {"x", "weight", "bias"}) {
    const std::string result = "d" + port;
    if (call.has(port) && !call.get<bool>("frozen_" + port)) {
      const DType type = call.get("out_dtype", call[port].dtype);
      require_float(result,
                    call.output(result, type, call[port].shape, call.has("out_dtype")).dtype);
    } else if (call.has(result)) {
      fail("{} is given, but {} is frozen or absent.", result, port);
    }
  }
}

// With its first `axes` axes as one, if its strides allow that.
std::optional<TensorArg> by_tokens(const TensorArg& tensor, int axes) {
  std::optional<TensorArg> flat = merged_axes(tensor, 0, axes);
  if (flat && flat->size(0) == 1) flat->strides[0] = flat->rank() > 1 ? flat->size(1) : 1;
  return flat;
}

// Each row of a chunk's logits starts on a line of the cache.
int64_t logits_pitch(const Call& call) { return round_up<int64_t>(call["weight"].size(0), 64); }

class LossWalk {
 public:
  // With `work`, it plans only the first chunk, and states there what all chunks do.
  LossWalk(const Call& call, const LossConfig& config, Planner& planner,
           std::vector<Work>* work = nullptr)
      : call_(call), config_(config), planner_(planner), work_(work) {}

  void plan() {
    if (gives_gradients(call_)) prepare_gradients();
    // Chunks run one after another, so their products share any workspace that they need.
    const uint64_t shared = planner_.workspace_bytes;
    uint64_t most = shared;
    for (int64_t index = 0; index < (work_ ? 1 : chunks_); ++index) {
      planner_.workspace_bytes = shared;
      add_chunk(index);
      most = std::max(most, planner_.workspace_bytes);
    }
    planner_.workspace_bytes = most;
    if (work_) return;
    if (dbias_parts_) add_dbias();
    if (reduction_ != LossReduction::None)
      add_loss_total(planner_, target_, rule_.ignore_index, losses_,
                     reduction_ == LossReduction::Mean, call_["loss"]);
    results_.deliver();
  }

 private:
  TensorArg input(std::string_view port) {
    const int axes = call_["target"].rank();
    if (const auto flat = by_tokens(call_[port], axes)) return *flat;
    return by_tokens(densified(planner_, call_[port]), axes).value();
  }

  TensorArg result(std::string_view port) {
    const int axes = call_["target"].rank();
    if (const auto flat = by_tokens(call_[port], axes)) return *flat;
    return by_tokens(results_.place_of(call_[port]), axes).value();
  }

  void prepare_gradients() {
    const bool lifts = x_.dtype == DType::F16 && !call_.has("dloss");
    const bool mean = reduction_ == LossReduction::Mean;
    if (call_.has("dloss"))
      rule_.dloss =
          reduction_ == LossReduction::None ? input("dloss") : stretched(call_["dloss"], {tokens_});
    const double factor = lifts ? kFloat16Lift : rule_.logit_scale;
    if (call_.has("dx") || call_.has("dweight") || call_.has("dbias")) rule_.factor = factor;
    if (mean || lifts) {
      const TensorArg divisor = planner_.workspace(DType::F32, {});
      add_target_count(planner_, mean ? target_ : narrowed(target_, 0, 0, 0), rule_.ignore_index,
                       factor / rule_.logit_scale, divisor);
      (lifts ? late_divisor_ : rule_.divisor) = divisor;
    }
    if (call_.has("dx")) dx_ = result("dx");
    if (call_.has("dbias")) dbias_parts_ = planner_.workspace(DType::F32, {chunks_, vocabulary_});
    if (!call_.has("dweight")) return;
    const TensorArg& dweight = call_["dweight"];
    // In float16, a part of the sum may overflow where the whole does not.
    const int64_t most = dweight.dtype == DType::BF16 ? kMostRoundedChunks : 1;
    sums_ = dweight.dtype == DType::F32 || chunks_ <= most
                ? dweight
                : planner_.workspace(DType::F32, dweight.shape);
  }

  void add_product(const TensorArg& a, const TensorArg& b, const TensorArg& out, bool adds,
                   std::initializer_list<std::pair<const char*, std::optional<TensorArg>>> more) {
    Call product(operation("gemm"));
    product.set("a", a);
    product.set("b", b);
    product.set("out", out);
    if (call_.get<bool>("tf32")) product.set_option("tf32", true);
    if (adds) product.set_option("beta", 1.0);
    for (const auto& [port, tensor] : more)
      if (tensor) product.set(port, *tensor);
    if (!work_) {
      planner_.run(std::move(product));
      return;
    }
    if (is_batch_invariant(call_)) make_batch_invariant(product);
    check_call(product);
    if (writes_nothing(product)) return;
    for (Work each : best_candidate(product, planner_.machine).work) {
      each.launches *= static_cast<double>(chunks_);
      work_->push_back(each);
    }
  }

  // The quick products move 16 bytes at a time, so the last few entries of the vocabulary go apart.
  void each_part(const std::function<void(int64_t first, int64_t count)>& take) const {
    const int64_t tail = vocabulary_ > 256 ? vocabulary_ % 8 : 0;
    if (tail > 0) take(vocabulary_ - tail, tail);
    take(0, vocabulary_ - tail);
  }

  void add_chunk(int64_t index) {
    const int64_t start = index * chunk_, length = std::min(chunk_, tokens_ - start);
    const auto own = [&](const TensorArg& tensor) { return narrowed(tensor, 0, start, length); };
    const TensorArg& weight = call_["weight"];
    const TensorArg logits = narrowed(narrowed(logits_, 0, 0, length), 1, 0, vocabulary_);
    each_part([&](int64_t first, int64_t count) {
      std::optional<TensorArg> bias;
      if (call_.has("bias")) bias = narrowed(call_["bias"], 0, first, count);
      add_product(own(x_), permuted(narrowed(weight, 0, first, count), {1, 0}),
                  narrowed(logits, 1, first, count), false, {{"bias", bias}});
    });

    TokenLossJob job = rule_;
    job.logits = logits;
    job.target = own(target_);
    job.losses = own(losses_);
    if (job.dloss) job.dloss = own(*job.dloss);
    const auto chunks = static_cast<double>(chunks_);
    if (work_)
      work_->push_back(streaming((job.factor ? 2 : 1) * logits.size_in_bytes() * chunks, chunks));
    else
      add_token_losses(planner_, job, config_);

    if (dx_) add_dx(logits, own(*dx_));
    if (sums_) add_dweight(logits, own(x_), index);
    if (dbias_parts_ && !work_)
      add_sum_of_parts(planner_, logits, without_axis(narrowed(*dbias_parts_, 0, index, 1), 0));
  }

  void add_dx(const TensorArg& gradients, const TensorArg& dx) {
    std::optional<TensorArg> of_tail;
    each_part([&](int64_t first, int64_t count) {
      const TensorArg a = narrowed(gradients, 1, first, count);
      const TensorArg b = narrowed(call_["weight"], 0, first, count);
      if (first == 0)
        return add_product(a, b, dx, false, {{"residual", of_tail}, {"scale_out", late_divisor_}});
      of_tail = planner_.workspace(DType::F32, dx.shape);
      add_product(a, b, *of_tail, false, {});
    });
  }

  // The last chunk's product adds the sums so far, and rounds.
  void add_dweight(const TensorArg& gradients, const TensorArg& x, int64_t index) {
    const bool last = index + 1 == chunks_;
    each_part([&](int64_t first, int64_t count) {
      const auto rows = [&](const TensorArg& of) { return narrowed(of, 0, first, count); };
      const TensorArg out = rows(last ? call_["dweight"] : sums_.value());
      std::optional<TensorArg> so_far;
      if (index > 0 && out.dtype != sums_->dtype) so_far = rows(sums_.value());
      add_product(rows(permuted(gradients, {1, 0})), x, out, index > 0 && !so_far,
                  {{"residual", so_far}, {"scale_out", last ? late_divisor_ : std::nullopt}});
    });
  }

  void add_dbias() {
    const TensorArg& dbias = call_["dbias"];
    if (!late_divisor_) return add_sum_of_parts(planner_, dbias_parts_.value(), dbias);
    const TensorArg lifted = planner_.workspace(DType::F32, dbias.shape);
    add_sum_of_parts(planner_, dbias_parts_.value(), lifted);
    Call quotient(operation("elementwise"));
    quotient.set("x", lifted);
    quotient.set("y", *late_divisor_);
    quotient.set("out", dbias);
    quotient.set_option("function", std::string("div"));
    planner_.run(std::move(quotient));
  }

  const Call& call_;
  const LossConfig& config_;
  Planner& planner_;
  std::vector<Work>* work_;
  DenseResults results_{planner_};
  TokenLossJob rule_ = loss_rule(call_);
  const LossReduction reduction_ = loss_reduction(call_);
  const int64_t tokens_ = call_["target"].elements(), vocabulary_ = call_["weight"].size(0);
  const int64_t chunk_ = std::min<int64_t>(config_.tokens, tokens_);
  const int64_t chunks_ = ceil_div(tokens_, chunk_);
  const TensorArg x_ = input("x"), target_ = input("target");
  const TensorArg losses_ = reduction_ == LossReduction::None
                                ? result("loss")
                                : planner_.workspace(DType::F32, {tokens_});
  const TensorArg logits_ = planner_.workspace(x_.dtype, {chunk_, logits_pitch(call_)});
  std::optional<TensorArg> late_divisor_;  // of the gradients, where G is lifted
  std::optional<TensorArg> dx_;
  std::optional<TensorArg> sums_;         // of dweight over the chunks so far
  std::optional<TensorArg> dbias_parts_;  // one for each chunk
};

// The length of so many equal chunks, in whole tiles of a product if they are longer than one.
int64_t chunk_length(const Call& call, int64_t chunks) {
  const int64_t even = ceil_div(call["target"].elements(), chunks);
  return even > kChunkGrain ? round_up(even, kChunkGrain) : even;
}

// Whose logits each fit in `room` bytes, as far as one token's do.
int64_t fewest_chunks(const Call& call, int64_t room) {
  const int64_t tokens = call["target"].elements();
  const int64_t row_bytes = logits_pitch(call) * bytes(call["x"].dtype);
  int64_t longest = std::clamp(room / row_bytes, int64_t{1}, kMostChunkTokens);
  if (longest > kChunkGrain) longest -= longest % kChunkGrain;
  return std::max<int64_t>(ceil_div(tokens, longest), tokens * row_bytes > kUncutBytes ? 2 : 1);
}

// Only float32 sums of dweight make a long chunk much quicker than a short one. They take memory
// too, so they are not offered where they can be avoided.
std::vector<Candidate> loss_candidates(const Call& call, const Machine& machine) {
  if (call["target"].elements() == 0) return {{Settings::of(LossConfig{{}, 1}, 1), {streaming(0)}}};
  int64_t fewest = fewest_chunks(call, kMostChunkBytes / 2), most = INT64_MAX;
  if (gives_gradients(call) && call.has("dweight")) {
    const int64_t of_long = fewest_chunks(call, kMostChunkBytes);
    if (call["dweight"].dtype == DType::BF16 && of_long <= kMostRoundedChunks)
      most = kMostRoundedChunks;
    fewest = most == kMostRoundedChunks ? std::min(fewest, most) : of_long;
  }
  std::vector<Candidate> all;
  int64_t before = 0;
  for (const int64_t chunks : {fewest, fewest + 1, 2 * fewest}) {
    const int64_t length = chunk_length(call, std::min(chunks, most));
    if (std::exchange(before, length) == length) continue;
    const LossConfig config{{}, static_cast<int>(length)};
    Candidate& made = all.emplace_back(Settings::of(config, 1));
    Planner scratch(machine, 0);
    LossWalk(call, config, scratch, &made.work).plan();
  }
  return all;
}

void plan_loss(const Call& call, const Settings& settings, Planner& planner) {
  constexpr int64_t kMostChunks = 4096;
  const auto config = settings.as<LossConfig>();
  const int64_t tokens = call["target"].elements();
  check_range("tokens, the length of a chunk,", config.tokens,
              std::max<int64_t>(ceil_div(tokens, kMostChunks), 1), tile::kMaxExtent);
  if (is_batch_invariant(call) && (config.threads >= 0 || config.runs != LossConfig().runs))
    fail("under batch_invariant, the vocabulary decides threads and runs. Leave them out.");
  if (tokens > 0) return LossWalk(call, config, planner).plan();
  if (const LossReduction reduction = loss_reduction(call); reduction != LossReduction::None)
    add_loss_total(planner, planner.workspace(DType::I32, {0}), 0,
                   planner.workspace(DType::F32, {0}), reduction == LossReduction::Mean,
                   call["loss"]);
  for (const char* port : {"dweight", "dbias"})
    if (gives_gradients(call) && call.has(port)) add_clear(planner, call[port]);
}

double loss_flops(const Call& call) {
  const int products = 1 + (gives_gradients(call) ? call.has("dx") + call.has("dweight") : 0);
  return 2.0 * products * static_cast<double>(call["x"].elements()) *
         static_cast<double>(call["weight"].size(0));
}

}  // namespace

Operation linear_cross_entropy_operation() {
  using enum OptionKind;
  return {.name = "linear_cross_entropy",
          .ports = {{"x"},
                    {"weight"},
                    {"target"},
                    {.name = "bias", .optional = true},
                    {"loss", Port::Role::Output}},
          .options = {{"ignore_index", Integer},
                      {"reduction", Text},
                      {"label_smoothing", Real},
                      {"softcap", Real},
                      {"logit_scale", Real},
                      {"tf32", Flag},
                      kBatchInvariant},
          .check = check_loss,
          .candidates = loss_candidates,
          .plan = plan_loss,
          .flops = loss_flops,
          .families = {&token_loss_family(), &loss_total_family()},
          .samples = {"x=bf16[64,128] weight=bf16[2048,128] target=i64[64] softcap=30"}};
}

Operation linear_cross_entropy_backward_operation() {
  Operation op = linear_cross_entropy_operation();
  op.name += "_backward";
  op.ports.insert(op.ports.end() - 1, {.name = "dloss", .optional = true});
  for (const std::string port : {"x", "weight", "bias"}) {
    op.ports.push_back({"d" + port, Port::Role::Output, true});
    op.options.push_back({"frozen_" + port, OptionKind::Flag});
  }
  op.options.push_back({"out_dtype", OptionKind::Type});
  op.samples = {"x=bf16[64,128] weight=bf16[2048,128] target=i64[64] label_smoothing=0.1"};
  return op;
}

}  // namespace rocke
