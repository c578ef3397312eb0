#include "kernels/attention/backward_tiles.h"

#include <numeric>

namespace rocke::attention {
namespace {

using namespace tile;

// A thread takes four rows of up to four columns, so that it reads and writes runs.
Layout turning_layout(int columns, int threads) {
  const int across = threads / 8;
  const int width = columns % across == 0 ? std::gcd(columns / across, 4) : 4;
  const int along = std::gcd(columns / width, across);
  return {{{2, 1, width}, {8, 0, 4}, {along / 2, 1, 2 * width}, {across / along, 0, 0}},
          {{width, 1, 1}, {4, 0, 1}, {columns / width / along, 1, width * along}}};
}

}  // namespace

PassingPlan::PassingPlan(const Spec& spec, const Target& target, const Sweep& sweep, int index) {
  const Shape shape = {kWovenRows, spec.padded(spec.dims[index])};
  const int threads = spec.threads(target);
  const auto access = [&](const Layout& layout, int inner, Direction direction) {
    return plan_access(target, layout, inner, spec.dtype(), direction);
  };
  // Padded rows need fewer addresses than swizzled ones, and a swizzle cannot part rows that are
  // narrower than the banks. Wider heads leave no room for it.
  const int pad = std::ranges::max(spec.dims) <= 128 ? 8 : 0;
  const MmaLayouts product = score_product(spec, target, spec.dims[index]);
  fetched = Layout::spread(shape, 1, 8, threads);
  std::vector accesses = {access(fetched, 1, Direction::Store)};
  if (index < sweep.score_products()) {
    scores = product;
    accesses.push_back(access(product.b().value_or(Layout()), 1, Direction::Load));
  }
  if (sweep.sums[index]) {
    const Layout reader = gradient.emplace(weighted_product(spec, target, product.c(), shape[1]))
                              .b()
                              .value_or(Layout())
                              .transposed();
    // Where the target has no transposing read, registers transpose.
    const int inner = target.has(Feature::LdsTranspose) ? 1 : 0;
    turned = inner == 1 ? fetched : turning_layout(shape[1], threads);
    accesses.push_back(access(turned, 1, Direction::Load));
    second = swizzled_for(
        target, SharedLayout::plain(shape, inner, spec.dtype(), inner == 0 ? pad : 0),
        {access(reader, inner, Direction::Load), access(turned, inner, Direction::Store)});
  }
  first = swizzled_for(target, SharedLayout::plain(shape, 1, spec.dtype(), gradient ? 0 : pad),
                       accesses);
}

PassingTiles::PassingTiles(const Team& team, const Spec& spec, const Arguments& a,
                           const Sweep& sweep, const BackwardJob& work)
    : b_(team.builder()),
      team_(team),
      spec_(spec),
      a_(a),
      sweep_(sweep),
      keys_(sweep.side == Side::Keys),
      work_(work) {
  const Job& job = work.job;
  const Passing at = work.at(b_.integer(0));
  ahead_ = scalarized(at.position);
  member_ = scalarized(at.head - job.head);
  if (work.lists()) {
    listed_ = b_.integer(0);
    entry_ = scalarized(work.entry(listed_));
  }
  const std::array plans = {PassingPlan(spec, team.target(), sweep, 0),
                            PassingPlan(spec, team.target(), sweep, 1)};
  const int size = plans[0].lds_bytes() + plans[1].lds_bytes();
  const Value lds = b_.allocate_lds(size + kWovenStatsBytes, 1024);
  stats_ = ir::advance(lds, size);
  for (const int i : {0, 1}) {
    const TensorView& view = a[sweep.passing(i)];
    const int start = i * plans[0].lds_bytes();
    const Value stride = view.step(2) * (work.descends() ? -kWovenRows : kWovenRows);
    tensors_.push_back(
        {plans[i],
         {lds, start, plans[i].first},
         {lds, start + plans[i].first.size_bytes(), plans[i].second},
         keys_ ? stride - convert(a.group.value - 1, DType::I64) * view.step(1) : stride,
         offset_ahead(i)});
  }
  Weave weave(team, 0);
  aim(weave.strand(), 0);
  fetch(weave.strand(), 0, 0);
  weave.build({});
}

Value PassingTiles::offset_ahead(int i) const {
  const Job& job = work_.job;
  const Span& span = keys_ ? job.sequence.queries : job.sequence.keys;
  return a_[sweep_.passing(i)].offset(
      {job.sequence.batch, keys_ ? job.head + member_ : job.kv_head, span.start + ahead_});
}

SharedTile PassingTiles::operand(int i, bool gradient) const {
  return gradient ? transposed(tensors_[i].second) : tensors_[i].first;
}

Value PassingTiles::statistics(int i, const Layout& scores, int column) const {
  return b_.op(Opcode::Load, {ir::advance(stats_, team_.origin(scores)[1] * 4)},
               {int64_t{4} * (i * kWovenRows + column), kChunkBytes},
               ir::Type::vector(DType::F32, 4));
}

Carried PassingTiles::carried() {
  Carried all = {&current_.position, &ahead_, &member_};
  if (current_.head) all.emplace_back(&current_.head);
  if (listed_) all = all + Carried{&current_.partly_hidden, &listed_, &entry_, &next_entry_};
  if (keys_) all.emplace_back(&fetched_stats_);
  for (Tensor& tensor : tensors_)
    all = all + tensor.fetched.carried() + Carried{&tensor.offset, &tensor.turned};
  return all;
}

// A write holds its wave while its address and its data leave the registers, and a pair of SIMDs
// shares that way.
void PassingTiles::store(Weave::Strand& strand, int ready, int due, const SharedTile& to,
                         const Tile& tile) const {
  const SharedAccess access =
      plan_access(team_.target(), tile.layout(), to.layout.inner, tile.dtype(), Direction::Store);
  const int size = access.width * bytes(tile.dtype());
  const int moves = to.layout.inner == 0 ? access.width / 2 : 0;
  const int held = team_.target().has(Feature::LdsTranspose) ? 5 : size > 8 ? 7 : 4;
  const std::vector<Value> places = run_addresses(team_, to, access.data, access.width);
  for (int run = 0; run < std::ssize(places); ++run) {
    const auto write = [=, this] {
      std::vector<Value> elements;
      for (int e = 0; e < access.width; ++e)
        elements.push_back(
            tile.slots(tile.layout().slot_at(access.data.at(0, run * access.width + e)), 1));
      b_.op(Opcode::Store, {places[run], ir::pack(elements)}, {0, size});
    };
    strand.push_back({ready, due, moves + held, write});
  }
}

void PassingTiles::write_second(Weave::Strand& strand, int due) const {
  const size_t before = strand.size();
  for (const Tensor& tensor : tensors_)
    if (tensor.plan.gradient)
      store(strand, 0, due, tensor.second, {tensor.plan.turned, tensor.turned});
  // They are spread out, or they would fill the queue of the LDS.
  const int writes = static_cast<int>(strand.size() - before);
  for (int i = 0; i < writes; ++i) strand[before + i].ready = std::min(2 * i, due * i / writes);
}

void PassingTiles::read_first(Weave::Strand& strand, int ready, int due) {
  int reads = 0;  // They are spread out, or they would fill the queue of the LDS.
  for (Tensor& tensor : tensors_) {
    if (!tensor.plan.gradient) continue;
    const Layout& layout = tensor.plan.turned;
    const int width = layout.run_length(1, 8);
    const std::vector<Value> places = run_addresses(team_, tensor.first, layout, width);
    tensor.turned.resize(places.size());
    for (size_t run = 0; run < places.size(); ++run)
      strand.push_back({ready + reads++ * 3 / 2, due, 3, [=, this, &tensor] {
                          tensor.turned[run] =
                              b_.op(Opcode::Load, {places[run]}, {0, int64_t{2} * width},
                                    ir::Type::vector(spec_.dtype(), width));
                        }});
  }
}

void PassingTiles::refill(Weave::Strand& strand, int ready, int due) {
  move_on(strand, due);
  aim(strand, due);
  for (const int i : {0, 1}) store(strand, ready, due, tensors_[i].first, tensors_[i].fetched);
  if (keys_)
    strand.push_back({ready, due, 4, [this] {
                        const Value place =
                            ir::advance(stats_, team_.thread() % (2 * kWovenRows) * 4);
                        b_.op(Opcode::Store, {place, fetched_stats_}, {0, 4});
                      }});
  fetch(strand, ready, due + 2);
}

void PassingTiles::move_on(Weave::Strand& strand, int due) {
  const auto add = [&](int slots, std::function<void()> build) {
    strand.push_back({0, due, slots, std::move(build), 0});
  };
  const auto arrive = [this] {
    current_.position = uniform_here(ahead_);
    if (listed_ || spec_.dropout)
      current_.head = work_.job.head + (keys_ ? member_ : b_.integer(0));
  };
  if (listed_) {
    add(12, [=, this] {
      arrive();
      current_.partly_hidden = entry_ >= kPartlyHidden;
      listed_ = listed_ + 1;
      entry_ = scalarized(next_entry_);
      const Passing at = work_.at_entry(entry_);
      ahead_ = uniform_here(at.position);
      member_ = uniform_here(at.head - work_.job.head);
    });
    for (const int i : {0, 1})
      add(10, [this, i] { tensors_[i].offset = uniform_here(offset_ahead(i)); });
    return;
  }
  add(keys_ ? 7 : 2, [=, this] {
    arrive();
    wraps_ = keys_ ? member_ + 1 >= a_.group.value : b_.integer(1, DType::I1);
    member_ = select(wraps_, 0, member_ + 1);
    ahead_ = uniform_here(
        select(wraps_, ahead_ + (work_.descends() ? -kWovenRows : kWovenRows), ahead_));
  });
  for (const int i : {0, 1})
    add(keys_ ? 5 : 2, [this, i] {
      Tensor& tensor = tensors_[i];
      const Value step = select(wraps_, tensor.stride, a_[sweep_.passing(i)].step(1));
      tensor.offset = uniform_here(tensor.offset + step);
    });
}

// Past either end there are no rows to load, and the last query's statistics are read again.
void PassingTiles::aim(Weave::Strand& strand, int due) {
  const auto add = [&](int slots, std::function<void()> build) {
    strand.push_back({0, due, slots, std::move(build), 0});
  };
  add(3, [this] {
    const Value left = work_.descends() ? select(ahead_ < work_.first, 0, work_.end - ahead_)
                                        : max(work_.end, ahead_) - ahead_;
    // Unsigned, or LLVM would make the clamp a v_med3, and keep the descriptor in VGPRs.
    rows_ = b_.op(Opcode::Umin, {uniform_here(left), b_.integer(kWovenRows)});
  });
  if (!keys_) return;
  add(7, [this] {
    const Job& job = work_.job;
    const TensorView& view = a_[Role::Stats];
    const Value first =
        view.offset({job.sequence.batch, job.head * 2, {}, job.sequence.queries.start});
    head_stats_ = uniform_here(first + view.offset({{}, member_ * 2}));
  });
}

void PassingTiles::fetch(Weave::Strand& strand, int ready, int due) {
  const auto add = [&](int slots, int vector, std::function<void()> build) {
    strand.push_back({ready, due, slots, std::move(build), vector});
  };
  if (listed_) add(6, 2, [this] { next_entry_ = work_.entry(listed_ + 1); });
  for (const int i : {0, 1})
    add(6, 0, [this, i] {
      Tensor& tensor = tensors_[i];
      const TensorView& view = a_[sweep_.passing(i)];
      const TensorView rows{ir::advance(view.base, tensor.offset),
                            view.form,
                            {rows_, b_.integer(spec_.dims[i])},
                            {view.strides[2], view.strides[3]}};
      const Layout& layout = tensor.plan.fetched;
      tensor.fetched =
          load(team_, rows.window({b_.integer(0), b_.integer(0)}, layout.shape()), layout);
    });
  if (!keys_) return;
  // Every wave copies them all, a lane each. Two rows of Stats span less than 4 GiB.
  add(6, 6, [this] {
    const TensorView& view = a_[Role::Stats];
    const Span& queries = work_.job.sequence.queries;
    const Value lane = team_.thread() % (2 * kWovenRows);
    const Value token =
        b_.op(Opcode::Umin, {ahead_ + lane % kWovenRows, max(queries.length - 1, 0)});
    const Value own = (lane / kWovenRows * convert(view.strides[1], DType::I32) + token) * 4;
    fetched_stats_ = ir::element_at(ir::advance(ir::advance(view.base, head_stats_),
                                                b_.op(Opcode::Zext, {own}, {}, DType::I64)));
  });
}

}  // namespace rocke::attention
