// What the main loop needs of a target, and whether it has it.
#include <algorithm>
#include <bit>
#include <numeric>

#include "kernels/gemm/folded.h"
#include "kernels/gemm/main_loop.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/copy_engines.h"

namespace rocke {

using namespace tile;

namespace {

// LLVM would spill what does not fit, slowly and after a long compile.
void check_threads(const MmaLayouts& mma, int block_size, const Target& target) {
  if (block_size > kMaxBlockSize)
    fail("it has {} threads; a workgroup has at most {}. Use fewer waves.", block_size,
         kMaxBlockSize);
  const int waves = ceil_div(mma.threads(), target.wave_size * target.simds);
  const int registers = std::min(target.max_registers, target.registers / waves);
  if (mma.c().slot_count() >= registers)
    fail("each thread would hold {} sums in {} registers. Use a smaller tile or more waves.",
         mma.c().slot_count(), registers);
}

bool is_micro(const Atom& atom, const MainLoopForm& form) {
  const auto micro = [](const std::optional<BlockForm>& scale) {
    return scale && scale->is_micro();
  };
  return atom.scaled && micro(form.blocks[kScaleA]) && micro(form.blocks[kScaleB]);
}

void check_operand(const Atom& atom, const GemmMatrix& matrix, bool micro) {
  if (are_akin(matrix.dtype, atom.input) ||
      (micro && matrix.packed && matrix.dtype == DType::FP4E2M1))
    return;
  if (!is_half(atom.input) || !is_narrow(matrix.dtype) || atom.asynchronous)
    fail("the atom {} cannot take {}.", atom.op, name(matrix.dtype));
}

// How many consecutive k a lane takes. Narrow elements need long runs to be read in few pieces.
int k_run(const Atom& atom, const MainLoopForm& form, int span) {
  const int size = std::min(bytes(form.a.dtype), bytes(form.b.dtype));
  if (atom.asynchronous || size == 2) return 0;
  const auto in_pairs = [&](int side) {
    return (side == 0 ? form.a : form.b).packed &&
           form.blocks[side].value_or(BlockForm()).matrix.memory.inner == 1;
  };
  if (atom.scaled) return in_pairs(0) && in_pairs(1) ? 2 * kMicroBlock : 0;
  const int lanes = atom.k / count(atom.b.slots);
  return std::gcd(kChunkBytes / size, span / lanes);
}

using Staged = std::array<std::optional<StagedScales>, 2>;

// Scales of other types, and those beside zero points, are fetched into registers instead.
Staged stage_scales(const GemmConfig& config, const MainLoopForm& form, const MmaLayouts& mma,
                    Shape piece, int span, const Target& target) {
  const PipelineOptions& options = config.pipeline;
  Staged staged;
  if (form.blocks[kZeroB] || options.pad != 0 ||
      (options.engine == CopyEngine::Tma && options.schedule != Schedule::Specialized))
    return staged;
  for (const int side : {0, 1}) {
    const std::optional<BlockForm>& scale = form.blocks[side];
    if (!scale) continue;
    if (scale->matrix.dtype != DType::F32 || scale->matrix.memory.far) return {};
    const Layout held = mma.c().piece(piece).collapsed(1 - side);
    // The rows of a group, and the second half of a gated b, start anywhere.
    const int alike = scale->uniform            ? piece[side]
                      : side == 0 || form.gated ? 1
                                                : std::gcd(scale->block[0], piece[side]);
    staged[side].emplace(side == 0 ? held : held.transposed(), alike, config.tile[2] / span,
                         target);
  }
  return staged;
}

// Rows past those of the tile make each of its copies a whole round of all threads, or a power of
// two of whole waves. Nothing is read for them.
void pad_rows(Stream& stream, int threads, const Target& target) {
  const int row_bytes = stream.shape[1] * bytes(stream.dtype);
  if (stream.form.far || !target.has(Feature::BufferLoads) || stream.in_registers) return;
  const int round = threads * (has_short_rows(stream) ? 4 : kChunkBytes);
  if (stream.form.inner == 0 || round % row_bytes != 0) return;
  const int rows = round_up(stream.shape[0], round / row_bytes);
  const int fewer = power_of_two_from(stream.shape[0]);
  stream.shape[0] = has_short_rows(stream)
                        ? std::min(rows, std::max(fewer, 4 * target.wave_size / row_bytes))
                        : rows;
}

struct Streams {
  std::vector<Stream> streams;
  std::vector<MainLoopPlan::Source> sources;
};

Streams plan_streams(const GemmConfig& config, const MainLoopForm& form, const MmaLayouts& mma,
                     int parts, int span, bool micro, const Staged& staged, const Target& target) {
  const int k = config.tile[2];
  Streams all;
  const auto add = [&](int side, int index, bool scales) {
    if (scales && side == 1 && config.fold) {
      for (const BlockIndex kind : {kScaleB, kZeroB}) {
        const std::optional<BlockForm>& table = form.blocks[kind];
        if (!table) continue;
        all.streams.push_back(folded_stream(*table, mma.b().value_or(Layout()), target));
        all.sources.push_back(
            {side, index * (config.tile[1] / form.pieces_of_b()), true, false, kind == kZeroB});
      }
      return;
    }
    if (scales && !micro && !staged[side]) return;
    const GemmMatrix& matrix = side == 0 ? form.a : form.b;
    const int rows = config.tile[side] / (side == 0 ? parts : form.pieces_of_b());
    Stream stream{.shape = {rows, k / matrix.per_unit()},
                  .dtype = storage_type(matrix.dtype),
                  .form = matrix.memory,
                  .reader = side == 0 ? mma.a() : mma.b(),
                  .narrow_panels = matrix.memory.inner == 0,
                  .in_registers = side == 1 && config.b_in_registers};
    bool dealt = false;
    if (const std::optional<StagedScales>& own = staged[side]; scales && own) {
      stream = own->stream();
    } else if (scales) {
      const MemoryForm memory = form.blocks[side].value_or(BlockForm()).matrix.memory;
      stream = {{rows, k / kMicroBlock}, DType::I8, memory, mma.scales_of(side)};
      stream.words = true;
      dealt = side == 1 && memory.inner == 0 && !memory.far;
      if (dealt) {
        stream.reader = mma.dealt_scales_of(side);
        stream.form.width = std::min(memory.width, 4);
      }
      if (memory.inner == 0)
        stream.shape[0] = std::max(power_of_two_from(rows), 4 * target.wave_size / stream.shape[1]);
    } else if (micro) {
      stream.reader = mma.bytes_of(side, matrix.dtype);
    } else if (stream.reader) {
      const Layout whole(stream.reader->threads(),
                         stream.reader->slots() + Digits{{k / span, 1, span}});
      stream.reader = matrix.packed ? packed_layout(whole) : whole;
    }
    if (form.bounded) pad_rows(stream, mma.threads(), target);
    stream.phase = side == 0 && config.pipeline.schedule == Schedule::PingPong ? index : 0;
    stream.common = side == 1;
    all.streams.push_back(stream);
    all.sources.push_back({side, index * rows, scales, dealt});
  };
  for (const bool scales : {false, true}) {
    add(0, 0, scales);
    for (int half = 0; half < form.pieces_of_b(); ++half) add(1, half, scales);
    for (int part = 1; part < parts; ++part) add(0, part, scales);
  }
  return all;
}

// One atom can span both halves of b if their buffers, end to end, are laid out as one.
void check_halves_join(const GemmConfig& config, const MainLoopForm& form) {
  if (config.tile[1] % 16 != 0 ||
      (form.b.memory.inner == 1 && config.tile[2] * bytes(form.b.dtype) != 128))
    fail(
        "an atom that spans the gate and the values needs a tile 128 bytes deep, and a multiple of "
        "16 wide.");
}

// An input travels in the panels in which the result leaves, or whole if those are of its rows.
void stage_inputs(MainLoopPlan& plan) {
  const MainLoopForm& form = plan.form;
  if (form.inputs_like_c == 0 || plan.config.store != StorePath::Tma) return;
  if (plan.waves_load) {
    plan.input_layout = plan.wave_writer.value().staging;
    return;
  }
  const int inner = form.c.memory.inner, size = bytes(form.c.dtype);
  const int columns = plan.config.tile[1] / form.halves();
  const Shape part = {plan.config.tile[0], inner == 1         ? std::gcd(columns * size, 128) / size
                                           : plan.wave_writer ? plan.wave_writer->piece[1]
                                                              : columns};
  if (part[1 - inner] > 256) return;
  plan.input_layout =
      SharedLayout::for_tma(part, inner, form.c.dtype, std::gcd(part[inner] * size, 128));
  plan.staged_inputs =
      std::min(std::popcount(static_cast<unsigned>(form.inputs_like_c)),
               most_trailers(plan.pipeline, plan.input_layout) * part[1] / columns);
}

// With `roomy` it spends LDS on staged scales, and on the padding of a bounded form.
MainLoopPlan plan_loop(const GemmConfig& config, MainLoopForm form, const Target& target,
                       bool roomy) {
  form.bounded &= roomy;
  check_ranges(config);
  check_matrix("a", form.a);
  check_matrix("b", form.b);
  check_matrix("c", form.c);
  if (config.pipeline.cluster > 1 && config.order.dies > 1) fail("clusters need dies=1.");
  const auto [m, n, k] = config.tile;
  const Atom& atom =
      find_atom(target, form.compute, config.atom[0], config.atom[1], config.atom[2]);
  const MmaLayouts whole(atom, {m, n}, k, config.waves);
  const bool micro = is_micro(atom, form);
  for (const GemmMatrix* matrix : {&form.a, &form.b}) check_operand(atom, *matrix, micro);
  if (form.blocks[kZeroB] && !(is_integer(form.b.dtype) && is_half(form.compute)))
    fail("only integers that are multiplied as 16-bit floats have zero points.");

  if (form.planar_scales && !micro) fail("scales in planes need an atom that applies them.");
  if (form.lifted && (micro || !form.blocks[kScaleA] || !form.blocks[kScaleB]))
    fail("lifted is for a loop that applies both scales itself.");

  if (config.fold &&
      (form.blocks[kScaleA] || form.a.dtype != form.compute ||
       !can_fold(form.b, form.compute, form.blocks[kScaleB], form.blocks[kZeroB], target)))
    fail(
        "fold is for a 16-bit a, on AMD, and a b in groups of 32 or more: 4-bit integers, int8 "
        "with b_format=int8, or microscaled floats.");
  const int lanes_along_k = config.fold ? atom.k / count(atom.b.slots) : 0;
  if (config.fold && k % (lanes_along_k * kFoldedRun) != 0)
    fail("fold needs a tile whose depth is a multiple of {}.", lanes_along_k * kFoldedRun);

  int span = k;
  for (const std::optional<BlockForm>& blocks : form.blocks)
    if (blocks && !micro && !config.fold) span = std::gcd(span, blocks->block[1]);
  if (span % atom.k != 0)
    fail("the scales change every {} elements, but the atom sums {}. Use a shallower atom.", span,
         atom.k);
  const bool promotes =
      (!micro && !config.fold && (form.blocks[kScaleA] || form.blocks[kScaleB])) ||
      (is_fp8(atom.input) && target.has(Feature::ShortFp8Sums) && !form.fast_sums);

  int parts = config.pipeline.schedule == Schedule::PingPong ? 2 : 1;
  if (m % (parts * config.waves[0] * atom.m) != 0)
    fail("ping-pong works on halves of the tile, so its {} rows must be a multiple of {}.", m,
         parts * config.waves[0] * atom.m);
  // The parts take turns in one set of registers for their products.
  if (promotes && atom.asynchronous) parts = m / (config.waves[0] * atom.m);
  const int products = atom.asynchronous && atom.n == n ? 1 : form.pieces_of_b();
  if (products < form.pieces_of_b()) check_halves_join(config, form);
  MmaLayouts mma(atom, {m / parts, n / products}, span, config.waves,
                 config.fold ? kFoldedRun : k_run(atom, form, span));
  // A transposing read of b needs its rows in order.
  if (config.store == StorePath::Direct && form.b.memory.inner == 1 && bytes(form.c.dtype) <= 2)
    mma = mma.with_paired_columns();
  check_threads(whole, mma.threads(), target);
  const Staged staged =
      roomy && !config.fold
          ? stage_scales(config, form, mma, {m / parts, n / form.pieces_of_b()}, span, target)
          : Staged();
  auto [streams, sources] = plan_streams(config, form, mma, parts, span, micro, staged, target);
  for (const Stream& stream : streams)
    if (!stream.reader && stream.form.inner != 1 && bytes(stream.dtype) != 2)
      fail("{} needs a and b contiguous along k.", atom.op);
  PipelinePlan pipeline(target,
                        {.threads = mma.threads(), .unrolls = true, .waits_for_products = promotes},
                        config.pipeline, streams);
  if (config.teams > 1) add_second_team(pipeline);
  check_threads(whole, pipeline.block_size, target);
  if (pipeline.lds_bytes > target.lds_bytes)
    fail(
        "a {}x{}x{} tile with {} stage{} needs {} bytes of LDS; {} has {}. Use {}a smaller tile_k.",
        m, n, k, config.pipeline.stages, config.pipeline.stages == 1 ? "" : "s", pipeline.lds_bytes,
        target.name, target.lds_bytes, config.pipeline.stages == 1 ? "" : "fewer stages or ");

  const int taken = pipeline.lends_lds() ? 0 : round_up(pipeline.lds_bytes, 1024);
  // It leaves room for the other workgroups of a compute unit, and a word for a SharedSum.
  const int sharing =
      std::max(config.min_waves * target.simds * target.wave_size / pipeline.block_size, 1);
  const int spare = std::max((target.lds_bytes + 1024) / sharing - 1024 - taken - 16, 1);
  const Layout result =
      form.interleaved ? layout_of_pairs(mma.c()) : mma.c().piece({m / parts, n / form.halves()});
  std::optional<WaveWriterPlan> wave_writer;
  int read = 0;  // inputs that the waves load
  if (form.waves_store && config.store == StorePath::Tma && atom.asynchronous && !promotes &&
      config.waves[1] == 1 && (form.c.memory.inner == 1 || result.shape()[1] % 16 == 0)) {
    if (config.waves_load && form.c.memory.inner == 1)
      read = std::popcount(static_cast<unsigned>(form.inputs_like_c));
    // Each of those takes a buffer like the result's, which has all that are left.
    WaveWriterPlan& own =
        wave_writer.emplace(target, result, form.c.dtype, form.c.memory.inner, config.teams,
                            read > 0 ? (spare - 128) / (read + 1) : spare);
    if (const int each = own.lds_bytes / own.buffers; read > 0) {
      own.buffers = std::clamp((spare - WaveReader::lds_bytes(own, read)) / each, 1, 4);
      own.lds_bytes = own.buffers * each;
    }
  }
  WriterPlan writer(target, wave_writer ? StorePath::Direct : config.store, result, form.c.dtype,
                    form.c.memory.inner, pipeline.lends_lds() ? pipeline.lds_bytes : spare);
  if (config.teams > 1 && writer.path != StorePath::Direct)
    fail("two teams need store=tma or store=direct.");
  const int leaving = !wave_writer ? writer.lds_bytes
                                   : wave_writer->lds_bytes +
                                         (read > 0 ? WaveReader::lds_bytes(*wave_writer, read) : 0);
  if (config.store == StorePath::Tma && pipeline.lends_lds())
    fail("a store by TMA needs the specialized schedule.");
  if (taken + leaving > target.lds_bytes)
    fail(
        "with the result's {} bytes it needs {} bytes of LDS; {} has {}. Use fewer stages or store "
        "directly.",
        leaving, taken + leaving, target.name, target.lds_bytes);
  MainLoopPlan plan{config,
                    form,
                    parts,
                    products,
                    span,
                    micro,
                    promotes,
                    mma,
                    std::move(streams),
                    std::move(sources),
                    staged,
                    std::move(pipeline),
                    std::move(writer),
                    std::move(wave_writer),
                    read,
                    read > 0};
  stage_inputs(plan);
  return plan;
}

}  // namespace

Layout layout_of_pairs(const Layout& layout) {
  const auto halved = [](const Digits& digits, int copies) {
    Digits result;
    for (Digit digit : digits) {
      if (digit.axis == 1 && digit.step == 1) result.push_back({copies, 0, 0});
      if (digit.axis == 1 && digit.step > 0) (digit.step == 1 ? digit.size : digit.step) /= 2;
      result.push_back(digit);
    }
    return result;
  };
  return {halved(layout.threads(), 2), halved(layout.slots(), 1)};
}

MainLoopPlan plan_main_loop(const GemmConfig& config, const MainLoopForm& form,
                            const Target& target) {
  try {
    return plan_loop(config, form, target, true);
  } catch (const ValueError&) {
    return plan_loop(config, form, target, false);  // its tiles alone may fill LDS
  }
}

LaunchPlan MainLoopPlan::launch(int64_t workgroups) const {
  if (workgroups > INT32_MAX)
    fail("the result has more than {} tiles of {}x{}. Split the batch.", INT32_MAX, config.tile[0],
         config.tile[1]);
  return {{static_cast<uint32_t>(workgroups)},
          {static_cast<uint32_t>(pipeline.block_size)},
          {static_cast<uint32_t>(config.pipeline.cluster)}};
}

MapForm MainLoopPlan::map_form(int which) const {
  const int inner = std::array{form.a, form.b, form.c, form.c}[which].memory.inner;
  return {.axes = {inner, 1 - inner, kInnerBatch, kOuterBatch},
          .box = which < 2     ? tma_box(pipeline.channels[which], config.pipeline.cluster)
                 : which == 3  ? tma_box({.layout = input_layout}, 1)
                 : wave_writer ? wave_writer->box()
                               : writer.box(),
          .broadcasts = true};
}

}  // namespace rocke
