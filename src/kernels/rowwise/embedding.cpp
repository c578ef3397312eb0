// Rows of a table by their ids: out[..., :] = table[ids[...], :].
//
// It is one pass on the row skeleton, with a row of out for each id. A thread reads its row's id,
// and then its runs of that row of the table, at an offset of 64 bits. An id outside the table
// turns those loads off, which leaves zeros. Elements move as integers, so every bit is kept and
// all types of one size share a kernel.
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"

namespace rocke {
namespace {

void embedding(RowKernel& rows) {
  const ir::Value id = wide(rows.read_one("ids", rows.builder().integer(0)).slots(0, 1));
  const ir::Value valid = (id >= 0) & (id < rows.number("table_rows"));
  rows.sweep([&] { rows.write("out", rows.look_up("table", id, valid)); });
}

void check_embedding(Call& call) {
  const TensorArg& table = require_rank(call, "table", 2, "[rows, dim]");
  require_index("ids", call["ids"].dtype);
  // Only the backward pass has a use for it.
  if (call.has("padding_idx"))
    check_range("padding_idx", call.get<int64_t>("padding_idx"), -table.size(0), table.size(0) - 1);
  Extents shape = call["ids"].shape;
  shape.push_back(table.size(1));
  call.output("out", table.dtype, shape);
}

RowJob embedding_job(const Call& call) {
  RowJob job{call.operation().families[0], RowJob::Kind::Elements, call["out"].shape};
  job.add("out", as_bits(call["out"]));
  job.add_table("table", as_bits(call["table"]));
  job.add_beside("ids", with_axis(call["ids"], -1));
  job.add_integer("table_rows", call["table"].size(0), DType::I64);
  return job;
}

}  // namespace

Operation embedding_operation() {
  static const Family family = row_family("embedding", embedding);
  return row_operation(
      {.name = "embedding",
       .ports = {{"table"}, {"ids"}, {"out", Port::Role::Output}},
       .options = {{"padding_idx", OptionKind::Integer}},
       .check = check_embedding,
       .families = {&family},
       .samples = {"table=bf16[128256,4096] ids=i64[8,4096]", "table=f32[50257,768] ids=i32[64]"}},
      embedding_job);
}

}  // namespace rocke
