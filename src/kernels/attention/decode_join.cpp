#include "kernels/attention/decode_join.h"

#include "support/numbers.h"
#include "tile/shared_sum.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr int kMergedAtOnce = 8;

// At a time. Without a ring LDS serves only for this, and a lane holds a single row.
int joined_rows(const Spec& spec) {
  return spec.config.pipeline.engine == CopyEngine::Async ? 16 : 8;
}

}  // namespace

SharedLayout DecodeJoin::results(const Spec& spec) {
  return SharedLayout::plain({spec.config.tile[0], spec.padded(spec.dims[1])}, 1, DType::F32,
                             kJoinedColumns);
}

int DecodeJoin::wave_bytes(const Spec& spec) { return joined_rows(spec) * results(spec).pitch(); }

int DecodeJoin::inbox_bytes(const Spec& spec) {
  return spec.config.pipeline.cluster > 1 ? spec.config.tile[0] * results(spec).pitch() : 0;
}

DecodeJoin::DecodeJoin(const Team& wave, const Spec& spec, const Arguments& arguments, Value lds,
                       int pitch)
    : wave_(wave), spec_(spec), a_(arguments), pitch_(pitch), lds_(lds) {
  if ((spec.config.one_launch || spec.config.balance == Balance::Tokens) && spec.has(Role::Merges))
    ticket_ = SharedSum::allocate(b_);
  if (cluster_ > 1) inbox_ = b_.allocate_lds(inbox_bytes(spec));
}

void DecodeJoin::start() const {
  if (cluster_ > 1) b_.op(ir::opcode("arrive_cluster"));
}

void DecodeJoin::run(const Assignment& work, const Spread& spread, Value extra,
                     const std::function<Result()>& attend) const {
  const Job& job = work.job;
  const Value zero = b_.integer(0), rows = min(job.rows - job.first_row, spec_.config.tile[0]);
  // No workgroup may write to one that has not started.
  if (cluster_ > 1) b_.when(spread.in_cluster, [&] { b_.op(ir::opcode("wait_cluster")); });
  const Result result = attend();
  std::optional<SharedSum> tickets;
  const auto read_counter = [&] {
    // Role::Merges then holds nothing else.
    const Value row = spread.counter * a_.job_heads.value + part_index(work, zero)[1];
    tickets.emplace(all_, ticket_, a_[Role::Merges].pointer({row}), job.slots);
  };
  // A cluster seldom needs it, and would wait for that load in its barrier.
  if (ticket_ && cluster_ == 1) read_counter();

  const int at_once = joined_rows(spec_), line = results_.pitch();
  const auto join_waves = [&](Value first) {
    leave_in_lds(result, first);
    b_.op(Opcode::SyncLds);
    each_piece(min(rows - first, at_once), [&](Value row, Value column) {
      std::vector<Value> lines;
      for (int slice = 0; slice < spec_.config.slices; ++slice)
        lines.push_back(advance(advance(lds_, row * line), slice * pitch_));
      if (extra) lines.push_back(advance(extra, (first + row) * line));
      const Piece piece = joined(lines, column);
      if (cluster_ == 1) return finish(work, piece, first + row, column);
      b_.branch(
          spread.in_cluster, {}, [&] { send(piece, spread.rank, row, column); },
          [&] { write(work, piece, row, column); });
    });
    if (spec_.config.balance != Balance::Tokens || at_once < spec_.config.tile[0])
      b_.op(Opcode::SyncLds);
  };
  at_once == spec_.config.tile[0] ? join_waves(zero)
                                  : b_.loop(zero, rows, b_.integer(at_once), {}, join_waves);

  const Value rank = cluster_ > 1 ? spread.rank : zero;
  const Value own_rows = ir::ceil_div(rows - rank, cluster_);
  if (cluster_ > 1)
    b_.when(spread.in_cluster, [&] {
      b_.op(Opcode::SyncCluster);
      each_piece(own_rows, [&](Value row, Value column) {
        std::vector<Value> lines;
        for (int from = 0; from < cluster_; ++from)
          lines.push_back(advance(advance(inbox_, row * (cluster_ * line)), from * line));
        const Piece piece = joined(lines, column);
        finish(work, piece, row * cluster_ + rank, column);
      });
    });
  if (!ticket_) return;
  const auto merge = [&](Value own, Value column) {
    const Value row = own * cluster_ + rank;
    Piece piece(b_);
    piece.add_stored(a_, {zero, job.slots, 1, kMergedAtOnce, false}, column, [&](Value part) {
      Index at = part_index(work, row);
      at[0] = job.first_slot + part;
      return at;
    });
    write(work, piece, row, column);
  };
  b_.when(job.partial & (own_rows > 0), [&] {
    if (!tickets) read_counter();
    b_.when(tickets->is_last(), [&] { each_piece(own_rows, merge); });
  });
}

void DecodeJoin::leave_in_lds(const Result& result, Value first_row) const {
  const Point own = wave_.origin(result.scores);
  const Value start = advance(lds_, wave_.wave() * pitch_ - first_row * results_.pitch());
  const OnlineSoftmax::Totals& totals = result.totals;
  const auto put = [&] {
    store(wave_, SharedTile{start, 0, results_}, result.out);
    b_.when(equal(own[1], 0), [&] {
      for (int slot = 0; slot < totals.top.layout().slot_count(); ++slot) {
        const Value row = own[0] + totals.top.layout().at(0, slot)[0];
        b_.op(Opcode::Store,
              {advance(start, row * results_.pitch()),
               ir::pack(std::array{totals.top.chunks()[slot], totals.rest.chunks()[slot]})},
              {results_.row_bytes, 8});
      }
    });
  };
  const int at_once = joined_rows(spec_);
  at_once == spec_.config.tile[0] ? put() : b_.when(equal(own[0] & -at_once, first_row), put);
}

void DecodeJoin::each_piece(Value rows, const std::function<void(Value, Value)>& body) const {
  const int across = ceil_div(spec_.dims[1], kJoinedColumns);
  b_.loop(all_.thread(), rows * across, b_.integer(all_.threads()), {},
          [&](Value index) { body(index / across, index % across * kJoinedColumns); });
}

Piece DecodeJoin::joined(const std::vector<Value>& lines, Value column) const {
  std::vector<Lse> lses;
  std::vector<Value> outputs;
  for (const Value line : lines) {
    const Value terms =
        b_.op(Opcode::Load, {line}, {results_.row_bytes, 8}, ir::Type::vector(DType::F32, 2));
    lses.push_back({ir::slice(terms, 0), ir::slice(terms, 1)});
    outputs.push_back(b_.op(Opcode::Load, {advance(line, column * 4)}, {0, 16},
                            ir::Type::vector(DType::F32, kJoinedColumns)));
  }
  Piece piece(b_);
  piece.add(lses, outputs);
  return piece;
}

void DecodeJoin::send(const Piece& piece, Value rank, Value row, Value column) const {
  const Value line = advance(inbox_, (row - row % cluster_ + rank) * results_.pitch());
  const auto put = [&](ir::Term offset, Value four) {
    b_.op(ir::opcode("store_at"), {advance(line, offset), four, row % cluster_});
  };
  put(column * 4, piece.output());
  const Lse lse = piece.lse();
  b_.when(equal(column, 0), [&] {
    put(results_.row_bytes, ir::pack(std::array{lse.top, lse.rest, lse.top, lse.rest}));
  });
}

void DecodeJoin::finish(const Assignment& work, const Piece& piece, Value row, Value column) const {
  const auto whole = [&] { write(work, piece, row, column); };
  const auto part = [&] {
    const Lse lse = piece.lse();
    Index at = part_index(work, row);
    b_.when(equal(column, 0), [&] {
      b_.op(Opcode::Store, {a_[Role::PartLse].pointer(at), ir::pack(std::array{lse.top, lse.rest})},
            {0, 8});
    });
    at.push_back(column);
    b_.op(Opcode::Store, {a_[Role::Parts].pointer(at), piece.output()}, {0, 16});
  };
  work.job.partial ? b_.branch(work.job.partial, {}, part, whole) : whole();
}

void DecodeJoin::write(const Assignment& work, Piece piece, Value row, Value column) const {
  const Sequence& sequence = work.job.sequence;
  const auto [token, head] = work.row(row);
  piece.write(a_, spec_.dims[1], sequence.batch, head, sequence.queries.start + token, column);
}

}  // namespace rocke::attention
