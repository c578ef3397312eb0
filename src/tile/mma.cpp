#include "tile/mma.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "support/error.h"
#include "tile/interleave.h"
#include "tile/widen.h"

namespace rocke::tile {
namespace {

constexpr int kK = 1;      // the axis of a and b that is summed over
constexpr int kOne = 127;  // as a scale in E8M0

int count_along_k(const Digits& digits) {
  int product = 1;
  for (const Digit& digit : digits)
    if (digit.axis == kK && digit.step > 0) product *= digit.size;
  return product;
}

// A sum does not depend on which lane takes which k, as long as a and b agree. So k is dealt out
// again, `run` consecutive values to a lane, and one 16-byte read can feed two atoms.
Fragment with_k_runs(const Fragment& fragment, int atom_k, int k, int run) {
  const int lanes = atom_k / count_along_k(fragment.slots);
  Digits left = {{run, kK, 1}, {k / (run * lanes), kK, run * lanes}};
  Fragment dealt{fragment.threads, {}};
  for (const Digit& digit : fragment.slots) {
    Digits taken = {digit};
    if (digit.axis == kK) std::tie(taken, left) = split_digits(left, digit.size);
    dealt.slots = dealt.slots + taken;
  }
  dealt.slots = dealt.slots + left;
  for (Digit& digit : dealt.threads)
    if (digit.axis == kK && digit.step > 0) digit.step = run;
  return dealt;
}

// Its fragments are the instruction's, whose m is this atom's n.
bool is_turned(const Atom& atom) {
  return Layout(atom.c.threads, atom.c.slots).shape()[0] != atom.m;
}

// As the scaled atoms number their formats.
int64_t format_number(DType format) {
  if (format != DType::FP8E4M3 && format != DType::BF8E5M2 && format != DType::FP4E2M1)
    fail("a scaled atom takes e4m3, e5m2 or pairs of e2m1, not {}.", name(format));
  return format == DType::FP4E2M1 ? 4 : format == DType::BF8E5M2 ? 1 : 0;
}

// Three bf16 terms whose sum is exactly the f32, the largest first. Each is the upper half of what
// the others before it leave, so none can overflow.
using Terms = std::array<Value, 3>;
Terms terms_of(Value fragment) {
  const auto upper = [](Value x) { return slice(bitcast(x, ir::Type::vector(DType::I16, 2)), 1); };
  std::array<std::vector<Value>, 3> halves;
  for (int i = 0; i < fragment.type().count; ++i) {
    Value left = slice(fragment, i);
    for (size_t term = 0; term < halves.size(); ++term) {
      if (term > 0) left = left - bitcast(bitcast(left, DType::I32) & -65536, DType::F32);
      halves.at(term).push_back(upper(left));
    }
  }
  Terms terms;
  for (size_t term = 0; term < terms.size(); ++term)
    terms.at(term) =
        bitcast(ir::pack(halves.at(term)), ir::Type::vector(DType::BF16, fragment.type().count));
  return terms;
}

}  // namespace

Tile in_registers(const Team& team, const Operand& operand, const Layout& layout) {
  const auto* shared = std::get_if<SharedTile>(&operand);
  return shared ? load(team, *shared, layout) : std::get<Tile>(operand);
}

MmaLayouts::MmaLayouts(const Atom& atom, Shape block, int k, Shape grid, int k_run)
    : atom_(&atom),
      k_(k),
      k_slice_(atom.k),
      grid_(grid),
      exchanged_(atom.c.slots[0].axis == 0 || is_turned(atom)) {
  const Shape size = {atom.m, atom.n};
  if (block[0] % (grid[0] * atom.m) != 0 || block[1] % (grid[1] * atom.n) != 0 || k % atom.k != 0)
    fail(
        "a {}x{}x{} block does not divide among a {}x{} grid of {}x{}x{} atoms. Its sides must be "
        "multiples of {}, {} and {}.",
        block[0], block[1], k, grid[0], grid[1], atom.m, atom.n, atom.k, grid[0] * atom.m,
        grid[1] * atom.n, atom.k);
  repeats_ = {block[0] / (grid[0] * atom.m), block[1] / (grid[1] * atom.n)};

  Layout one(atom.c.threads, atom.c.slots);
  if (exchanged_) one = one.transposed();
  c_ = Layout(
      one.threads() + Digits{{grid[1], 1, atom.n}, {grid[0], 0, atom.m}},
      one.slots() + Digits{{repeats_[1], 1, grid[1] * atom.n}, {repeats_[0], 0, grid[0] * atom.m}});

  const int run =
      k_run > 0 ? k_run : std::max(count(atom.a.slots), kChunkBytes / bytes(atom.input));
  const int lanes = count_along_k(atom.a.threads);
  // NVIDIA's own order is the one that ldmatrix reads, so it is changed only on request.
  const bool free =
      count_along_k(atom.a.slots) == count(atom.a.slots) || (k_run > 0 && !atom.asynchronous);
  const bool deal = free && !atom.scaled && k % (run * lanes) == 0;
  if (deal) k_slice_ = std::max(run * lanes, atom.k);
  // Where both operands are 4-bit, a lane can take two blocks in a row, whose scales are one read.
  if (atom.scaled && k_run == 64 && k % (2 * atom.k) == 0) k_slice_ = 2 * atom.k;
  for (int side = 0; side < (atom.asynchronous ? 1 : 2); ++side) {
    Fragment own = (side == 0) != exchanged_ ? atom.a : atom.b;
    if (deal)
      own = with_k_runs(own, atom.k, k, run);
    else
      own.slots.push_back({k / atom.k, kK, atom.k});
    const Digits waves = {{grid[1], 0, side == 1 ? atom.n : 0},
                          {grid[0], 0, side == 0 ? atom.m : 0}};
    operands_[side] = Layout(own.threads + waves,
                             own.slots + Digits{{repeats_[side], 0, grid[side] * size[side]}});
  }
}

MmaLayouts MmaLayouts::with_paired_columns() const {
  if (!exchanged_ || atom_->n != 16 || atom_->threads != 64 || repeats_[1] % 2 != 0) return *this;
  MmaLayouts result = *this;
  result.paired_ = true;
  result.c_ = paired(c_, 1);
  result.operands_[1] = paired(operands_[1].value_or(Layout()), 0);
  return result;
}

MmaLayouts MmaLayouts::with_neighbouring_rows(int side) const {
  const int run = std::gcd(repeats_[side], atom_->threads / 8 / bytes(atom_->input));
  const int apart = grid_[side] * (side == 0 ? atom_->m : atom_->n);
  MmaLayouts result = *this;
  if (run == 1) return result;
  result.c_ = interleaved(c_, side, 1, apart, run * apart);
  result.operands_[side] =
      interleaved(operands_[side].value_or(Layout()), 0, 1, apart, run * apart);
  return result;
}

MmaLayouts MmaLayouts::with_copies_for(int threads) const {
  const Digits copies = {{threads / this->threads(), 0, 0}};
  MmaLayouts result = *this;
  result.c_ = {c_.threads() + copies, c_.slots()};
  for (std::optional<Layout>& operand : result.operands_)
    if (operand) operand = Layout(operand->threads() + copies, operand->slots());
  return result;
}

Layout MmaLayouts::paired(const Layout& layout, int axis) const {
  const int apart = grid_[1] * atom_->n;
  return interleaved(layout, axis, 4, apart, 2 * apart);
}

Value MmaLayouts::paired_row(Value row) const {
  if (!paired_) return row;
  const int apart = grid_[1] * atom_->n;
  return row / (2 * apart) * (2 * apart) + row % apart / 4 * 8 + row / apart % 2 * 4 + row % 4;
}

Layout MmaLayouts::dealt_scales_of(int side) const {
  MmaLayouts plain = *this;
  plain.paired_ = false;
  return plain.scales_of(side);
}

Layout MmaLayouts::in_runs(int side, int run, int length) const {
  const int rows = atom_->m;
  const int lanes = atom_->threads / rows;
  const Layout layout = {{{rows, 0, 1},
                          {lanes, kK, run},
                          {grid_[1], 0, side * rows},
                          {grid_[0], 0, (1 - side) * rows},
                          {threads() / (grid_[0] * grid_[1] * atom_->threads), 0, 0}},
                         {{run, kK, 1},
                          {length / (run * lanes), kK, run * lanes},
                          {repeats_[side], 0, grid_[side] * rows}}};
  return paired_ && side == 1 ? paired(layout, 0) : layout;
}

Layout MmaLayouts::bytes_of(int side, DType format) const {
  return in_runs(side, kChunkBytes * k_slice_ / atom_->k, k_ * bits(format) / 8);
}

Layout MmaLayouts::scales_of(int side) const { return in_runs(side, k_slice_ / atom_->k, k_ / 32); }

Mma::Mma(const Team& team, const MmaLayouts& layouts, bool interleave)
    : MmaLayouts(layouts),
      team_(team),
      op_(ir::opcode(atom_->op)),
      interleave_(interleave && team.target().has(Feature::Amdgpu)) {
  if (atom_->asynchronous) group_ = team.group(atom_->threads);
}

Tile Mma::zeros() const {
  const int width = count(atom_->c.slots);
  const Value zero = team_.builder().zero(ir::Type::vector(atom_->accumulator, width));
  return {c_, std::vector(c_.slot_count() / width, zero)};
}

Tile Mma::slice(int side, const Operand& operand, int first_k) const {
  const Layout whole = operands_[side].value_or(Layout());
  const Layout piece = whole.piece({whole.shape()[0], k_slice_});
  const auto* shared = std::get_if<SharedTile>(&operand);
  if (shared && bits(shared->layout.dtype) < bits(atom_->input)) {
    const int inner = shared->layout.inner;
    const Layout runs = piece.with_runs_first(inner, piece.run_length(inner, kChunkBytes));
    return widened_bytes(load(team_, *shared, runs, {0, first_k}), piece, atom_->input);
  }
  if (shared) return load(team_, *shared, piece, {0, first_k});
  const Tile& held = std::get<Tile>(operand);
  if (bits(held.dtype()) < bits(atom_->input)) {
    const int inner = held.layout().slots()[0].axis;
    const int run = piece.run_length(inner, kChunkBytes);
    return widened_bytes(held.rearranged(piece.with_runs_first(inner, run), run, {0, first_k}),
                         piece, atom_->input);
  }
  const int width = count(((side == 0) != exchanged_ ? atom_->a : atom_->b).slots);
  return held.rearranged(piece, width, {0, first_k});
}

void Mma::multiply(const Operand& a, const Operand& b, std::vector<Value>& sums) const {
  Builder& builder = team_.builder();
  const int depth = k_slice_ / atom_->k;
  int reads = 0;
  for (int first_k = 0; first_k < k_; first_k += k_slice_) {
    std::array<std::vector<Value>, 2> fragments;
    reads = 0;
    for (const int side : {0, 1}) {
      const Tile tile = slice(side, side == 0 ? a : b, first_k);
      const int width = tile.layout().slot_count() / (repeats_[side] * depth);
      fragments[side] = tile.rearranged(tile.layout(), width).chunks();
      reads += static_cast<int>(tile.chunks().size());
    }
    // Products into one sum are as far apart as can be, so none waits for the one before.
    for (int step = 0; step < depth; ++step) {
      for (int i = 0; i < repeats_[0]; ++i) {
        for (int j = 0; j < repeats_[1]; ++j) {
          const Value left = fragments[0][i * depth + step];
          const Value right = fragments[1][j * depth + step];
          Value& sum = sums[i * repeats_[1] + j];
          sum = builder.op(op_, {exchanged_ ? right : left, exchanged_ ? left : right, sum});
        }
      }
    }
  }
  if (!interleave_) return;
  constexpr int kMatrixOps = 0x8;
  constexpr int kLdsReads = 0x100;
  const int products = std::max(1, depth * repeats_[0] * repeats_[1] / reads);
  builder.op(Opcode::SchedGroupBarrier, {}, {kLdsReads, reads, 0});
  for (int i = reads; i < reads * (k_ / k_slice_); ++i) {
    builder.op(Opcode::SchedGroupBarrier, {}, {kMatrixOps, products, 0});
    builder.op(Opcode::SchedGroupBarrier, {}, {kLdsReads, 1, 0});
  }
}

// The three products of terms that are left out are as small as f32's rounding. Matrix units may
// truncate their sums, so the others start from zero and from the smallest, and an addition ends
// it.
//
// Terms take many registers, so b is read for a few atoms at a time. Their products take turns, and
// none waits for the one before.
void Mma::multiply_terms(const Operand& a, const Operand& b, std::vector<Value>& sums) const {
  ensure(k_slice_ == atom_->k && repeats_[0] == 1, "an atom that splits has one fragment of a");
  Builder& builder = team_.builder();
  const int together = team_.target().has(Feature::Wmma) ? 1 : std::gcd(repeats_[1], 4);
  const Layout piece =
      operands_[1].value_or(Layout()).piece({together * grid_[1] * atom_->n, k_slice_});
  const auto read = [&](int j, int first_k) {
    const Coord origin = {j * grid_[1] * atom_->n, first_k};
    const auto* shared = std::get_if<SharedTile>(&b);
    const int width = count(atom_->b.slots);
    return shared ? load(team_, *shared, piece, origin).rearranged(piece, width)
                  : std::get<Tile>(b).rearranged(piece, width, origin);
  };
  for (int first_k = 0; first_k < k_; first_k += k_slice_) {
    const Terms left = terms_of(slice(0, a, first_k).slots(0, count(atom_->a.slots)));
    Tile next = read(0, first_k);
    for (int first = 0; first < repeats_[1]; first += together) {
      std::vector<Terms> rights;
      for (const Value each : next.chunks()) rights.push_back(terms_of(each));
      if (first + together < repeats_[1]) next = read(first + together, first_k);
      std::vector products(together, builder.zero(sums[0].type()));
      for (int order = 2; order >= 0; --order) {
        for (int i = 0; i <= order; ++i) {
          for (int j = 0; j < together; ++j) {
            const Value x = left.at(i), y = rights[j].at(order - i);
            products[j] = builder.op(op_, {exchanged_ ? y : x, exchanged_ ? x : y, products[j]});
          }
        }
      }
      // LLVM would put off the additions, and hold all the products till then.
      for (int j = 0; j < together; ++j)
        sums[first + j] = ir::pinned(sums[first + j] + products[j]);
      team_.fence_schedule();
    }
  }
}

// wgmma's descriptor of an operand, in units of 16 bytes: its address, the distance between
// panels, the distance between groups of eight rows, and the width of the swizzle.
Value Mma::describe(int side, const SharedTile& tile, Coord origin) const {
  const SharedLayout& layout = tile.layout;
  Value index = side == 0 ? group_ / grid_[1] : group_ % grid_[1];
  if (side == 0 && threads() > grid_[0] * grid_[1] * atom_->threads) index = index % grid_[0];
  const int group_bytes =
      grid_[side] == 1 ? 0 : layout.offset({side == 0 ? atom_->m : atom_->n, 0});
  const Value address = team_.builder().op(Opcode::Address, {tile.base}, {}, DType::I32);
  const Value own = ((address & 0x3FFFF) + index * group_bytes) >> 4;
  const int panels = layout.inner == kK ? 1 : layout.panel_bytes() >> 4;
  const Value low = own + (((tile.offset + layout.offset(origin)) >> 4) + (panels << 16));
  const int64_t swizzle = layout.row_bytes == 128 ? 1 : layout.row_bytes == 64 ? 2 : 3;
  const Value high = team_.builder().integer((8 * layout.pitch() >> 4) | swizzle << 30);
  return ir::bitcast(ir::pack(std::array{low, high}), DType::I64);
}

void Mma::start(const Operand& a, const Operand& b, std::vector<Value>& sums, bool keep) const {
  Builder& builder = team_.builder();
  const auto* shared_a = std::get_if<SharedTile>(&a);
  const auto* shared_b = std::get_if<SharedTile>(&b);
  if (!shared_b) fail("{} reads b from LDS, not from registers.", atom_->op);
  std::vector<int64_t> attributes = {0};
  for (const SharedTile* tile : {shared_a, shared_b}) {
    if (tile && bits(atom_->input) == 16)
      attributes.push_back(tile->layout.inner != kK);
    else if (tile && tile->layout.inner != kK)
      fail("{} needs its operands contiguous along k.", atom_->op);
  }
  // Registers are written before the fence, or ptxas would run the products one at a time.
  std::vector<Value> fragments;
  for (int k = 0; !shared_a && k < k_; k += atom_->k) {
    const Tile part = slice(0, a, k);
    for (const Value fragment : part.chunks()) fragments.push_back(ir::pinned(fragment));
  }
  Opcode op = shared_a ? op_ : ir::opcode(atom_->op + "_registers");
  if (shared_a && shared_a->layout.dtype != shared_b->layout.dtype)
    op = ir::opcode(
        format("wgmma_{}_{}", name(shared_a->layout.dtype), name(shared_b->layout.dtype)));
  builder.op(Opcode::WgmmaFence);
  for (int k = 0; k < k_; k += atom_->k) {
    attributes[0] = keep || k > 0;
    for (int i = 0; i < repeats_[0]; ++i) {
      for (int j = 0; j < repeats_[1]; ++j) {
        const Value left = shared_a ? describe(0, *shared_a, {i * grid_[0] * atom_->m, k})
                                    : fragments[k / atom_->k * repeats_[0] + i];
        const Value right = describe(1, *shared_b, {j * grid_[1] * atom_->n, k});
        Value& sum = sums[i * repeats_[1] + j];
        sum = builder.op(op, {left, right, sum}, attributes);
      }
    }
  }
  builder.op(Opcode::WgmmaCommit);
}

void Mma::by_chunks(const Operand& a, const Operand& b, const Progress& next) const {
  Builder& builder = team_.builder();
  const int depth = k_ / atom_->k;
  std::array<std::vector<Value>, 2> fragments;
  std::array<int64_t, 2> formats{};
  for (const int side : {0, 1}) {
    const Operand& operand = side == 0 ? a : b;
    const Layout layout =
        atom_->scaled ? bytes_of(side, atom_->input) : operands_[side].value_or(Layout());
    const Tile tile = in_registers(team_, operand, layout);
    fragments[side] =
        tile.rearranged(layout, layout.slot_count() / (repeats_[side] * depth)).chunks();
    if (!atom_->scaled) continue;
    formats[side] = format_number(tile.dtype());
    for (Value& each : fragments[side]) each = bitcast(each, ir::Type::vector(DType::I32, 8));
  }
  const Value one = builder.integer(kOne);
  for (int chunk = 0; chunk < repeats_[0] * repeats_[1]; ++chunk) {
    Value sum = builder.zero(ir::Type::vector(atom_->accumulator, count(atom_->c.slots)));
    for (int step = 0; step < depth; ++step) {
      Value left = fragments[0][chunk / repeats_[1] * depth + step];
      Value right = fragments[1][chunk % repeats_[1] * depth + step];
      if (exchanged_) std::swap(left, right);
      sum = atom_->scaled
                ? builder.op(op_, {left, right, sum, one, one}, {formats[1], formats[0], 0, 0})
                : builder.op(op_, {left, right, sum});
      next(chunk, sum, depth - 1 - step);
    }
  }
}

Tile Mma::scaled(const ScaledOperand& a, const ScaledOperand& b, const Tile& c) const {
  Builder& builder = team_.builder();
  const int depth = k_ / atom_->k;
  std::array<int, 2> together{};  // scales in one register, as they were read
  std::array<std::vector<Value>, 2> words, scales;
  for (const int side : {0, 1}) {
    const ScaledOperand& own = side == 0 ? a : b;
    const int count = bits(own.format);
    const Tile fragments = own.bytes.rearranged(bytes_of(side, own.format), 4 * count);
    for (const Value fragment : fragments.chunks())
      words[side].push_back(bitcast(fragment, ir::Type::vector(DType::I32, count)));
    const int each = together[side] = own.scales ? std::gcd(own.scales->width(), 4) : 1;
    scales[side].resize(words[side].size(), builder.integer(kOne));
    for (int i = 0; own.scales && i < std::ssize(words[side]); ++i) {
      Value held = own.scales->slots(i - i % each, each);
      if (each > 1) held = bitcast(held, each == 2 ? DType::I16 : DType::I32);
      scales[side][i] = each == 4 ? held : builder.op(Opcode::Zext, {held}, {}, DType::I32);
    }
  }
  std::vector<Value> sums = c.rearranged(c_, count(atom_->c.slots)).chunks();
  for (int step = 0; step < depth; ++step) {
    for (int i = 0; i < std::ssize(sums); ++i) {
      const int row = i / repeats_[1] * depth + step;
      const int column = i % repeats_[1] * depth + step;
      // These atoms are AMD's, so a and b are exchanged.
      sums[i] = builder.op(
          op_, {words[1][column], words[0][row], sums[i], scales[1][column], scales[0][row]},
          {format_number(b.format), format_number(a.format), column % together[1],
           row % together[0]});
    }
  }
  return {c_, std::move(sums)};
}

Tile Mma::operator()(const Operand& a, const Operand& b, const Tile& c) const {
  if (atom_->scaled) {
    const auto unscaled = [&](int side, const Operand& operand) {
      const Tile tile = in_registers(team_, operand, bytes_of(side, atom_->input));
      return ScaledOperand{tile, tile.dtype()};
    };
    const ScaledOperand left = unscaled(0, a);
    return scaled(left, unscaled(1, b), c);
  }
  std::vector<Value> sums = c.rearranged(c_, count(atom_->c.slots)).chunks();
  if (atom_->asynchronous)
    start(a, b, sums, true);
  else if (splits(*atom_))
    multiply_terms(a, b, sums);
  else
    multiply(a, b, sums);
  return {c_, std::move(sums)};
}

Tile Mma::operator()(const Operand& a, const Operand& b) const {
  if (!atom_->asynchronous) return (*this)(a, b, zeros());
  const auto undefined = [&](Value sum) {
    return team_.builder().op(Opcode::Undefined, {}, {}, sum.type());
  };
  return in_place_of(map(zeros(), undefined), a, b);
}

Tile Mma::in_place_of(const Tile& spent, const Operand& a, const Operand& b) const {
  if (!atom_->asynchronous) return (*this)(a, b);
  std::vector<Value> sums = spent.chunks();
  start(a, b, sums, false);
  return {c_, std::move(sums)};
}

Tile Mma::result(const Tile& c, int running) const {
  if (!atom_->asynchronous) return c;
  team_.builder().op(Opcode::WgmmaWait, {}, {running});
  return map(c, [&](Value sum) { return team_.builder().op(Opcode::WgmmaResult, {sum}); });
}

}  // namespace rocke::tile
