// The CPU kernels that quantise and dequantise matrices.
#include <algorithm>
#include <array>

#include "backend/cpu/pack.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/thread_pool.h"
#include "problem/quantize/problem.h"

namespace ridgeline::cpu {
namespace {

constexpr int kChunkLength = 1024;
constexpr int64_t kValuesPerTask = 1 << 16;

using Chunk = std::array<float, kChunkLength>;

// Calls visit(index) for each of `count` items, with enough of them in a task to pay for its thread.
template <class Visit>
void for_each_item(int64_t count, int64_t values_per_item, int threads, Visit&& visit) {
  const int64_t per_task = ceil_div(kValuesPerTask, values_per_item);
  parallel_for(ceil_div(count, per_task), threads, [&](int64_t task) {
    for (int64_t item = task * per_task; item < std::min(count, (task + 1) * per_task); ++item) visit(item);
  });
}

template <class Visit>
void for_each_chunk(BatchIndex batch, int64_t row, int64_t begin, int64_t end, Visit&& visit) {
  for (int64_t column = begin; column < end; column += kChunkLength)
    visit(Block{batch, row, column, 1, static_cast<int>(std::min<int64_t>(kChunkLength, end - column))});
}

void encode(const Operand& target, const Block& chunk, const Chunk& values, const BlockScale& block) {
  std::array<uint8_t, kChunkLength> codes;
  visit_narrow(target.values.dtype, [&](auto format) {
    if (!block.valid()) return codes.fill(format.round(0.0F));
    for (int i = 0; i < chunk.columns; ++i) codes[i] = format.round(values[i] * block.multiplier);
  });
  std::byte* address = target.value_slot(chunk.batch, chunk.first_row, chunk.first_column).address;
  const bool paired = is_pair(target.values.dtype);
  for (int i = 0; i < chunk.columns; i += paired ? 2 : 1, address += target.values.column_stride)
    write_at(address, static_cast<uint8_t>(paired ? codes[i] | codes[i + 1] << 4 : codes[i]));
}

void quantize_block(const QuantizeProblem& problem, BatchIndex batch, int64_t block_row,
                    int64_t block_column) {
  const Operand& target = problem.quantized;
  const int64_t first_row = block_row * target.block_rows;
  const int64_t first_column = block_column * target.block_columns;
  const int64_t end_column = std::min(problem.columns, first_column + target.block_columns);
  Chunk values;
  const auto sweep = [&](auto&& use) {
    for (int64_t row = first_row; row < std::min(problem.rows, first_row + target.block_rows); ++row) {
      for_each_chunk(batch, row, first_column, end_column, [&](const Block& chunk) {
        pack_rows(problem.plain, chunk, values.data(), 0);
        use(chunk);
      });
    }
  };

  uint32_t amax = 0;
  if (!problem.given_scale.present()) {
    sweep([&](const Block& chunk) {
      for (int i = 0; i < chunk.columns; ++i) amax = std::max(amax, magnitude_bits(values[i]));
    });
  }
  const BlockScale block = problem.scale_for(amax, target.global(batch, first_row));
  store_scale(target, batch, block_row, block_column, end_column == problem.columns, block);
  if (target.values.present()) sweep([&](const Block& chunk) { encode(target, chunk, values, block); });
}

void quantize(const QuantizeProblem& problem, const Context& context) {
  const int64_t per_row = problem.column_blocks();
  const int64_t per_matrix = problem.row_blocks() * per_row;
  for_each_item(problem.block_count(), problem.rows * problem.columns / per_matrix + 1, context.threads,
                [&](int64_t block) {
                  quantize_block(problem, problem.batch_sizes.at(block / per_matrix),
                                 block % per_matrix / per_row, block % per_row);
                });
}

void dequantize(const DequantizeProblem& problem, const Context& context) {
  for_each_item(problem.batch_count() * problem.rows, problem.columns, context.threads, [&](int64_t row) {
    const BatchIndex batch = problem.batch_sizes.at(row / problem.rows);
    for_each_chunk(batch, row % problem.rows, 0, problem.columns, [&](const Block& chunk) {
      Chunk values;
      pack_rows(problem.quantized, chunk, values.data(), 0);
      store_row(problem.plain, chunk, values.data());
    });
  });
}

const Registration<QuantizeProblem> kQuantize({quantize});
const Registration<DequantizeProblem> kDequantize({dequantize});

}  // namespace
}  // namespace ridgeline::cpu
