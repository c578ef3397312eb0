#include "recipe/upgrade.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "support/parse.h"
#include "support/text.h"

namespace rocke::recipe {
namespace {

// The key and each part of the value of every word: "a=f16:r8" has a=, a=f16 and a=r8.
std::set<std::string> traits_of(std::string_view spec) {
  std::set<std::string> traits;
  for (const std::string_view word : split(spec, " ")) {
    const std::string_view key = word.substr(0, word.find('=') + 1);
    traits.emplace(key);
    for (const std::string_view part : split(word.substr(key.size()), ":"))
      traits.insert(format("{}{}", key, part));
  }
  return traits;
}

// Dense, with its axes in the order of `strides`.
void restride(TensorArg& tensor, const Extents& strides) {
  std::vector<int> axes(tensor.rank());
  std::iota(axes.rbegin(), axes.rend(), 0);
  std::ranges::stable_sort(axes, {}, [&](int axis) { return strides[axis]; });
  uint64_t stride = 1;  // it wraps only for a shape that is refused
  for (const int axis : axes)
    tensor.strides[axis] = static_cast<int64_t>(std::exchange(stride, stride * tensor.size(axis)));
}

// The calls that differ from one in a single way. New types, sizes and words are those of a spec.
class Neighbours {
 public:
  Neighbours(const Call& call, std::string_view spec) : call_(call) {
    for (const std::string& trait : traits_of(spec)) {
      const std::string& word = *words_.insert(trait.substr(trait.find('=') + 1)).first;
      if (const auto type = find_dtype(word)) types_.insert(*type);
      for (const std::string_view part : split(word, "x"))
        if (const auto size = parse_number<uint16_t>(part); size > 1) sizes_.insert(*size);
    }
    for (size_t port = 0; port < call.tensors.size(); ++port)
      call.tensors[port] ? vary_tensor(port) : add_tensor(port);
    for (size_t index = 0; index < call.options.size(); ++index) vary_option(index);
  }

  std::vector<Call> all;

 private:
  Call& next() { return all.emplace_back(call_); }

  void vary_tensor(size_t port) {
    const TensorArg& tensor = *call_.tensors[port];
    next().tensors[port].reset();
    for (const uint64_t offset : {1, 2, 4, 8}) next().tensors[port]->address = offset;
    if (Extents turned = tensor.strides; tensor.rank() > 1) {
      std::swap(turned.end()[-1], turned.end()[-2]);
      restride(*next().tensors[port], turned);
    }
    for (const DType type : types_) {
      next().tensors[port]->dtype = type;
      for (std::optional<TensorArg>& each : next().tensors)
        if (each && each->dtype == tensor.dtype) each->dtype = type;
    }
    for (const int64_t size : tensor.shape) {
      if (!resized_.insert(size).second) continue;
      std::set<int64_t> others = {size + 1, size + 2, size + 4, size * 2, size * 64};
      others.insert(sizes_.begin(), sizes_.end());
      for (const int64_t other : others) resize(size, other);
    }
  }

  void resize(int64_t size, int64_t other) {
    for (std::optional<TensorArg>& each : next().tensors) {
      if (!each || std::ranges::count(each->shape, size) == 0) continue;
      std::ranges::replace(each->shape, size, other);
      restride(*each, each->strides);
    }
  }

  void add_tensor(size_t port) {
    std::set<Extents> shapes = {{}};
    for (const std::optional<TensorArg>& each : call_.tensors) {
      if (!each) continue;
      shapes.insert(each->shape);
      for (const int64_t size : each->shape)
        shapes.insert({{size}, {size + 1}, {size, 1}, {1, size}});
    }
    for (const Extents& shape : shapes)
      for (const DType type : types_) next().tensors[port] = TensorArg::dense(type, shape);
  }

  void vary_option(size_t index) {
    const auto offer = [&](std::optional<Option> value) {
      next().options[index] = std::move(value);
    };
    offer(std::nullopt);
    switch (call_.operation().options[index].kind) {
      case OptionKind::Flag: return offer(true);
      case OptionKind::Integer: return offer(int64_t{2});
      case OptionKind::Real: return offer(2.0);
      case OptionKind::Integers: return offer(Extents{2, 2});
      case OptionKind::Text: std::ranges::for_each(words_, offer); return;
      case OptionKind::Type: std::ranges::for_each(types_, offer);
    }
  }

  const Call& call_;
  std::set<std::string> words_;
  std::set<DType> types_ = {DType::F16, DType::BF16, DType::F32, DType::I32};  // defaults go unsaid
  std::set<int64_t> sizes_, resized_;
};

size_t count_ragged_sizes(const Call& call) {
  size_t count = 0;
  for (const std::optional<TensorArg>& tensor : call.tensors)
    if (tensor)
      count += std::ranges::count_if(tensor->shape, [](int64_t n) { return n > 1 && n % 16 != 0; });
  return count;
}

// The steps of that family, the closest to `spec` first. Round sizes lead to plans with no copies.
std::vector<Match> ranked(const std::vector<Plan>& plans, std::string_view family,
                          std::string_view spec) {
  const std::set<std::string> wanted = traits_of(spec);
  std::vector<Match> all;
  for (const Plan& plan : plans) {
    for (size_t i = 0; i < plan.steps.size(); ++i) {
      if (plan.steps[i].family->name != family) continue;
      std::set<std::string> own = traits_of(plan.steps[i].spec.text());
      const size_t shared = std::erase_if(own, [&](auto& trait) { return wanted.contains(trait); });
      all.push_back({plan, i, {wanted.size() - shared, own.size()}});
    }
  }
  std::ranges::stable_sort(all, {}, [](const Match& m) {
    return std::tuple(m.distance, m.plan.steps.size(), count_ragged_sizes(m.plan.call));
  });
  return all;
}

}  // namespace

std::vector<Match> find_calls(
    const std::vector<Plan>& starts, std::string_view family, std::string_view spec,
    const std::function<std::optional<Plan>(const Call&, const std::string&)>& plan) {
  constexpr size_t kMostStarts = 8;
  std::vector<Match> best;
  std::set<std::string> tried;
  for (const Match& start : ranked(starts, family, spec)) {
    if (!tried.insert(to_string(start.plan.call)).second) continue;
    std::vector<Match> found = {start};
    for (bool moved = true; moved;) {
      std::vector<Plan> plans = {found[0].plan};
      const Neighbours neighbours(found[0].plan.call, spec);
      for (const Call& call : neighbours.all)
        if (auto each = plan(call, start.plan.config)) plans.push_back(std::move(*each));
      found = ranked(plans, family, spec);
      moved = to_string(found[0].plan.call) != to_string(plans[0].call);
    }
    if (best.empty() || found[0].distance < best[0].distance) best = std::move(found);
    if (best[0].distance.first == 0 || tried.size() == kMostStarts) break;
  }
  best.erase(
      std::ranges::find_if(best, [&](const Match& m) { return m.distance != best[0].distance; }),
      best.end());
  return best;
}

}  // namespace rocke::recipe
