// The indexer's kernel on Hopper: its loader, the warp that fills the rest of the result, and its launch.
#include "backend/cuda/sm90/indexer/indexer.h"

#include "backend/cuda/common/ptx/tma.cuh"
#include "backend/cuda/common/runtime/tensor_map.h"
#include "backend/cuda/sm90/indexer/consumer.cuh"
#include "backend/cuda/sm90/pipeline/warp_roles.cuh"

namespace ridgeline::gpu {
namespace {

template <class Traits>
class IndexerLoader {
 public:
  RL_DEVICE explicit IndexerLoader(const IndexerParams& params) : params_(params), problem_(params.problem) {}

  // Each lane looks up the page of one of the next blocks.
  RL_DEVICE void load(const IndexerWork& work) {
    if (work.block_begin == work.block_end) return;
    load_queries(work);
#pragma unroll 1
    for (int first = work.block_begin; first < work.block_end; first += kWarpSize) {
      const KeyPlace own =
          problem_.place_of(work.sequence, min(first + ptx::lane_index(), work.block_end - 1) * kMmaRows);
#pragma unroll 1
      for (int i = 0; i < min(kWarpSize, work.block_end - first); ++i)
        load_keys({__shfl_sync(~0U, own.batch, i), __shfl_sync(~0U, own.row, i)});
    }
  }

 private:
  RL_DEVICE void load_queries(const IndexerWork& work) {
    queries_.producer_acquire();
    if (ptx::elect_one()) {
      Barrier& full = queries_.full(queries_.stage());
      full.arrive_expecting(Traits::kQueries * Traits::kHeads * Traits::kHeadDim);
      ptx::tma_load(queries_.data(), params_.query_map,
                    {0, 0, work.first_query, problem_.q.batch_strides.outer != 0 ? work.sequence : 0},
                    full.word());
    }
    __syncwarp();
    queries_.advance();
  }

  RL_DEVICE void load_keys(KeyPlace place) {
    const Matrix& scales = problem_.k_scales;
    keys_.producer_acquire();
    Barrier& full = keys_.full(keys_.stage());
    if (ptx::elect_one()) {
      full.arrive_expecting(kMmaRows * Traits::kHeadDim);
      ptx::tma_load(keys_.data(), params_.key_map,
                    {0, place.row, 0, problem_.k.batch_strides.outer != 0 ? place.batch : 0}, full.word());
    }
    __syncwarp();
    float* entries = Traits::scales(keys_.stage()) + ptx::lane_index();
    if (scales.present()) {
      const auto* of_page =
          reinterpret_cast<const float*>(scales.data) + place.batch * scales.batch_strides.outer;
#pragma unroll
      for (int row = 0; row < kMmaRows; row += kWarpSize)
        ptx::copy_word(entries + row, of_page + min(place.row + row + ptx::lane_index(), problem_.keys - 1) *
                                                    scales.row_stride);
      ptx::arrive_after_copied_words(full.word());
    } else {
      entries[0] = entries[kWarpSize] = 1;
      full.arrive();
    }
    keys_.advance();
  }

  const IndexerParams& params_;
  const IndexerProblem& problem_;
  Pipeline queries_ = Traits::query_pipeline();
  Pipeline keys_ = Traits::key_pipeline();
};

// The warp writes -inf to `count` columns from `first` on. Stores of single values would bound a causal call.
RL_DEVICE void fill_columns(const Matrix& out, std::byte* first, int count) {
  const int size = size_of(out.dtype);
  const int length = static_cast<int>(sizeof(uint4)) / size;
  const uint32_t bits = round_to(-INFINITY, out.dtype);
  const uint32_t word = size == 2 ? bits * 0x10001U : bits;
  const auto misaligned = static_cast<int>((0 - reinterpret_cast<uintptr_t>(first)) % sizeof(uint4)) / size;
  const int head = out.column_stride == 1 ? min(misaligned, count) : count;
  const int vectors = (count - head) / length;
#pragma unroll 1
  for (int index = ptx::lane_index(); index < count - vectors * length; index += kWarpSize)
    store_bits(first + (index < head ? index : index + vectors * length) * out.column_stride * size,
               out.dtype, bits);
  auto* aligned = reinterpret_cast<uint4*>(first + int64_t{head} * size);
#pragma unroll 4
  for (int index = ptx::lane_index(); index < vectors; index += kWarpSize)
    aligned[index] = {word, word, word, word};
}

// Writes -inf to this split's share of the columns, where they lie outside a query's range.
template <class Traits>
RL_DEVICE void fill_rest(const IndexerParams& params, const IndexerWork& work) {
  const IndexerProblem& problem = params.problem;
  const Matrix& out = problem.out;
  const int share = round_up(params.splits.divide(problem.columns).quotient + 1, kWarpSize);
  const int first = min(work.split * share, problem.columns);
  const int last = min(first + share, problem.columns);
#pragma unroll 1
  for (int query = work.first_query; query < min(work.first_query + Traits::kQueries, problem.queries);
       ++query) {
    const auto [begin, end, shift] = problem.range_of(work.sequence, query);
    const auto fill = [&](int from, int to) {
      if (from < to) fill_columns(out, out.address({work.sequence, 0}, query, from), to - from);
    };
    fill(first, min(last, begin - shift));
    fill(max(first, end - shift), last);
  }
}

template <class Traits>
__global__ void __launch_bounds__(Traits::kThreads, Traits::kBlocksPerSm)
    hopper_indexer(const __grid_constant__ IndexerParams params) {
  const WarpRoles<Traits::kConsumerWarps, 0, 0> roles;
  roles.set_up([&] {
    if (roles.producer < 0) {
      Traits::query_pipeline().initialise(roles.warp, Traits::kConsumerWarps, 1, Traits::kConsumerWarps);
      Traits::key_pipeline().initialise(roles.warp, Traits::kConsumerWarps, 1 + kWarpSize,
                                        Traits::kConsumerWarps * kWarpSize);
    } else {
      ptx::prefetch_tensor_map(roles.producer == 0 ? params.query_map : params.key_map);
    }
  });
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const auto consume = [&]() __attribute__((always_inline)) {
    IndexerConsumer<Traits> consumer(params, roles.warp);
    for_each_indexer_step<Traits>(
        params, [&](const IndexerWork& work) __attribute__((always_inline)) { consumer.run(work); });
  };
  const auto produce = [&]() __attribute__((always_inline)) {
    if (roles.producer == 0) {
      IndexerLoader<Traits> loader(params);
      for_each_indexer_step<Traits>(params, [&](const IndexerWork& work) { loader.load(work); });
      ptx::wait_for_copied_words();
    } else if (params.problem.fills) {
      for_each_indexer_step<Traits>(params,
                                    [&](const IndexerWork& work) { fill_rest<Traits>(params, work); });
    }
  };
  roles.run(false, consume, produce);
}

template <int kConsumers, int kHeads>
const void* kernel_for(int head_dim) {
  if (head_dim == 32)
    return reinterpret_cast<const void*>(&hopper_indexer<IndexerTraits<kConsumers, kHeads, 32>>);
  if (head_dim == 64)
    return reinterpret_cast<const void*>(&hopper_indexer<IndexerTraits<kConsumers, kHeads, 64>>);
  return reinterpret_cast<const void*>(&hopper_indexer<IndexerTraits<kConsumers, kHeads, 128>>);
}

const void* kernel_for(const IndexerTile& tile) {
  if (tile.consumers == 1)
    return tile.heads == 32 ? kernel_for<1, 32>(tile.head_dim) : kernel_for<1, 64>(tile.head_dim);
  return tile.heads == 32 ? kernel_for<3, 32>(tile.head_dim) : kernel_for<3, 64>(tile.head_dim);
}

}  // namespace

void launch_hopper_indexer(const Queue& queue, const IndexerProblem& problem, const GpuIndexerPlan& plan) {
  const IndexerTile& tile = plan.tile;
  const Paging& paging = problem.paging;
  const int tiles = ceil_div(problem.queries, tile.queries());
  IndexerParams params{
      .problem = problem,
      .tiles = FastDivisor(tiles),
      .splits = FastDivisor(plan.splits),
      .steps = problem.sequences * tiles * plan.splits,
      .column_step = static_cast<int>(problem.out.column_stride * size_of(problem.out.dtype))};
  encode_interleaved_atom_map(params.query_map, problem.q, {problem.queries, problem.head_dim},
                              {problem.sequences, problem.heads}, {tile.queries(), tile.head_dim},
                              tile.heads);
  encode_atom_map(params.key_map, problem.k,
                  {paging.present() ? 1 << paging.page_shift : problem.keys, problem.head_dim},
                  {paging.page_count, 1}, {kMmaRows, tile.head_dim});
  // Two blocks on an SM hide each other's start, so the hardware can deal out their uneven steps.
  const int blocks = tile.blocks_per_sm() > 1 ? params.steps : smaller(params.steps, plan.sm_limit);
  launch(queue, kernel_for(tile),
         {looping_grid(blocks, queue.gpu, plan.sm_limit), tile.threads(), tile.shared_bytes()}, &params);
}

}  // namespace ridgeline::gpu
