// The producer warp that loads both operands' scales, from any strides and types, into a pipeline of their
// own. It then loads the bias.
#pragma once

#include "backend/cuda/sm90/gemm/tile_bias.cuh"

namespace ridgeline::gpu {

// The scale that is copied for an operand that has none.
static __device__ const float kUnitScale = 1.0F;

// An entry of this pipeline is a chunk: the scales of kChunkStages stages, in a ScaleLayout.
RL_DEVICE Pipeline scale_pipeline(const ScaledGemmParams& params, std::byte* shared) {
  return {shared + params.layout.scales, params.scale_layout.chunk_bytes,
          reinterpret_cast<Barrier*>(shared + params.layout.scale_barriers), params.scale_chunks};
}

template <class Traits>
RL_DEVICE bool has_end_scales(const ScaledGemmParams& params, int operand) {
  return !Traits::kShortOfRegisters && params.end_scales.present[operand];
}

// A lane serves one stage of each chunk, and every eighth scale of it. Whichever axis of the scales is
// contiguous, the warp then reads whole sectors or halves of them.
template <class Traits>
class ScaleLoader {
 public:
  RL_DEVICE ScaleLoader(const ScaledGemmParams& params, std::byte* shared)
      : params_(params), pipeline_(scale_pipeline(params, shared)), bias_(params, shared) {}

  RL_DEVICE static bool needed(const GemmParams& /*params*/) { return true; }

  // Called by one thread.
  RL_DEVICE void initialise_barriers() {
    pipeline_.initialise(0, 1, kWarpSize, Traits::kWarpsPerTile * kWarpSize);
    bias_.initialise_barriers();
  }

  // Called by the whole warp. Each way of loading has its own loop, because what both keep from tile to tile
  // would not fit the registers.
  template <class Work>
  RL_DEVICE void serve(Work& items) {
    if constexpr (!Traits::kPromotes) {
      serve(items, [&](const WorkItem& work) { load_end_scales(work); });
    } else if (Traits::kCopiesScaleUnits && params_.copies_scale_units) {
      serve(items, [&](const WorkItem& work) { copy_in_units(work); });
    } else {
      serve(items, [&](const WorkItem& work) {
        load_any(work);
        if (has_end_scales<Traits>(params_, kB)) load_end_scales(work);
      });
    }
    ptx::wait_for_copied_words();
  }

 private:
  enum : uint8_t { kA, kB, kUp };
  static constexpr int kGroups = Traits::kColumns / Traits::kScaleGroup;
  static_assert(kGroups <= kScalesAtOnce || !Traits::kPromotes);
  static_assert(Traits::kRows + Traits::kColumns <= kChunkStages * (Traits::kRows + kScalesAtOnce));

  template <class Work, class Load>
  RL_DEVICE void serve(Work& items, Load&& load) {
    items.template for_each<true>([&](const WorkItem& work, bool /*last*/) {
      load(work);
      if (BiasLoader<Traits>::needed(params_)) bias_.load(work);
    });
  }

  // Where the scale of one of the end chunk's entries lies, or null if it has none.
  RL_DEVICE const std::byte* end_scale_of(const WorkItem& work, int entry) const {
    const EndScales& scales = params_.end_scales;
    if (entry < Traits::kRows) {
      const bool inside = scales.present[kA] && entry < work.valid_rows;
      return inside ? scales.sources[kA].row(work.batch(), work.source_of(entry) + work.scale_shift)
                    : nullptr;
    }
    const bool up = Traits::kAllowsGate && params_.epilogue.activation.gated() &&
                    entry >= Traits::kRows + Traits::kColumns / 2;
    const int column = entry - Traits::kRows - (up ? Traits::kColumns / 2 : 0);
    if (column >= work.valid_columns) return nullptr;
    return scales.sources[kB].row(work.batch(), (up ? scales.first_up_row : scales.first_row) +
                                                    (work.column + column) * scales.row_step);
  }

  RL_DEVICE void load_end_scales(const WorkItem& work) {
    const EndScales& scales = params_.end_scales;
    ptx::wait_for_previous_kernel();
    pipeline_.producer_acquire();
    auto* entries = reinterpret_cast<float*>(pipeline_.data());
#pragma unroll 1
    for (int entry = ptx::lane_index(); entry < Traits::kRows + Traits::kColumns; entry += kWarpSize) {
      const std::byte* scale = end_scale_of(work, entry);
      if (scale == nullptr) continue;
      if (scales.copied) {
        ptx::copy_word(entries + entry, scale);
      } else {
        const Dtype dtype = scales.dtypes[entry >= Traits::kRows];
        entries[entry] = upcast(load_bits(scale, dtype), dtype);
      }
    }
    Barrier& full = pipeline_.full(pipeline_.stage());
    scales.copied ? ptx::arrive_after_copied_words(full.word()) : full.arrive();
    pipeline_.advance();
    __syncwarp();
  }

  // With both operands' scales at the end, the stages are only added up.
  RL_DEVICE void fill_with_ones(const WorkItem& work) {
#pragma unroll 1
    for (int first = work.k_begin; first < work.k_end; first += kChunkStages, pipeline_.advance()) {
      pipeline_.producer_acquire();
      auto* units = reinterpret_cast<float4*>(pipeline_.data());
#pragma unroll 1
      for (int unit = ptx::lane_index(); unit < Traits::kRows + params_.scale_layout.b_pitch;
           unit += kWarpSize)
        units[unit] = {1.0F, 1.0F, 1.0F, 1.0F};
      pipeline_.full(pipeline_.stage()).arrive();
      __syncwarp();
    }
  }

  RL_DEVICE void load_any(const WorkItem& work) {
    if (has_end_scales<Traits>(params_, kA)) return fill_with_ones(work);
    if (params_.copies_scales) [[likely]]
      return copy(work);
    fill_chunks<false>(work, [&](int stage, float* entries) {
#pragma unroll 1
      for (int strip = kA; strip <= kUp; ++strip) convert(work, strip, stage, entries);
    });
  }

  // This lane's share of the scales of one operand's rows in a tile: those of `row`, row + step, ... below
  // `end`.
  struct Strip {
    const ScaleLoadParams& load_params;
    BatchIndex batch;
    int row;
    int end;
    int first_row_of_whole;  // Where row 0 lies among the blocks.
    int entry;               // The index of its first entry in a chunk.
    int entry_step;

    RL_DEVICE int step() const { return kScalesAtOnce * load_params.entry_rows; }
    RL_DEVICE int in_whole(int of_row) const { return first_row_of_whole + of_row * load_params.row_step; }
    RL_DEVICE int block_row(int of_row) const {
      return load_params.source.block_rows.divide(in_whole(of_row)).quotient;
    }
    RL_DEVICE int block_column(int stage) const {
      return load_params.source.blocks_per_scale.divide(stage).quotient;
    }
    RL_DEVICE const std::byte* at_stage(const std::byte* first, int stage) const {
      return ptx::opaque_copy(first + int64_t{block_column(stage)} * load_params.source.word_step);
    }
  };

  RL_DEVICE static int own_stage() { return ptx::lane_index() % kChunkStages; }
  RL_DEVICE static int own_row() { return ptx::lane_index() / kChunkStages; }

  RL_DEVICE Strip strip_of(const WorkItem& work, int strip) const {
    const ScaleLoadParams& load_params = params_.scale_loads[strip != kA];
    const int own = own_row();
    const ScaleLayout& layout = params_.scale_layout;
    const int b_entry = kChunkStages * Traits::kRows + own_stage() * layout.b_pitch + own;
    const int first = strip == kA ? work.row : work.column;
    const bool exists = strip != kUp || (Traits::kAllowsGate && params_.epilogue.activation.gated());
    const int rows = strip == kA ? work.valid_rows : work.valid_columns;
    return {load_params,
            work.batch(),
            first + own * (strip == kA ? 1 : load_params.entry_rows),
            first + (exists ? rows : 0),
            (strip == kUp ? load_params.first_up_row : load_params.first_row) +
                (strip == kA ? work.scale_shift : 0),
            strip == kA ? ptx::lane_index() : b_entry + (strip == kUp ? layout.b_entries / 2 : 0),
            strip == kA ? kWarpSize : kScalesAtOnce};
  }

  // Calls fill(stage, the chunk) for this lane's stage of each chunk.
  template <bool kCopies, class Fill>
  RL_DEVICE void fill_chunks(const WorkItem& work, Fill&& fill) {
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int first = work.k_begin; first < work.k_end; first += kChunkStages, pipeline_.advance()) {
      pipeline_.producer_acquire();
      if (first + own_stage() < work.k_end)
        fill(first + own_stage(), reinterpret_cast<float*>(pipeline_.data()));
      Barrier& full = pipeline_.full(pipeline_.stage());
      if constexpr (kCopies) {
        ptx::arrive_after_copied_words(full.word());
      } else {
        full.arrive();
      }
      __syncwarp();
    }
  }

  // A lone warp runs an instruction every few cycles, so whatever is the same for a whole tile is worked out
  // before its chunks.
  struct Source {
    const std::byte* first;
    int rows_left;
  };

  RL_DEVICE static Source source_of(const Strip& strip, bool gathered = false) {
    const ScaleSource& scales = strip.load_params.source;
    const std::byte* first = scales.row(strip.batch, gathered ? 0 : strip.in_whole(strip.row));
    // A branch, because fetching that address misses the constant cache in every launch.
    if (scales.data == nullptr) [[unlikely]]
      first = ptx::opaque_copy(reinterpret_cast<const std::byte*>(&kUnitScale));
    return {first, strip.end - strip.row};
  }

  // Copies up to kMost scales a lane. With kMost above 1, each row has an entry.
  template <int kMost>
  RL_DEVICE static void copy_strip(const Strip& strip, const Source& source, int stage, float* entries) {
    if (kMost == 0) return;
    const std::byte* scale = strip.at_stage(source.first, stage);
    float* entry = entries + strip.entry;
    // Under a predicate, each copy would load the step anew.
    if (source.rows_left > (kMost - 1) * kScalesAtOnce) {
#pragma unroll
      for (int i = 0; i < kMost; ++i, scale += strip.load_params.copy_step)
        ptx::copy_word(entry + i * strip.entry_step, scale);
    } else if constexpr (kMost > 1) {
#pragma unroll 1
      for (int row = 0; row < source.rows_left; row += kScalesAtOnce, scale += strip.load_params.copy_step)
        ptx::copy_word(entry + row * (strip.entry_step / kScalesAtOnce), scale);
    }
  }

  // Copies the scales of A's gathered rows, which each have a scale or all share one.
  RL_DEVICE static void gather_strip(const WorkItem& work, const Strip& strip, const Source& source,
                                     int stage, float* entries) {
    const std::byte* column = strip.at_stage(source.first, stage);
    const auto copy_rows = [&]<int kCopies>(int first) {
      int rows[kCopies];
#pragma unroll
      for (int i = 0; i < kCopies; ++i) rows[i] = work.sources[own_row() + first + i * kScalesAtOnce];
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        ptx::copy_word(entries + strip.entry + (first + i * kScalesAtOnce) * kChunkStages,
                       column + int64_t{rows[i]} * strip.load_params.source.block_row_step);
      }
    };
    // The source indices are padded to a multiple of sixteen.
    int row = 0;
#pragma unroll 1
    for (; row + kWarpRows < work.valid_rows; row += 2 * kWarpRows) copy_rows.template operator()<4>(row);
    if (row < work.valid_rows) copy_rows.template operator()<2>(row);
  }

  // Copies the commonest layout in few instructions. A row's scales for the whole chunk come by one copy, and
  // each lane has at most one of B's.
  RL_DEVICE void copy_in_units(const WorkItem& work) {
    const ScaleSource& a = params_.scale_loads[0].source;
    const ScaleLoadParams& b = params_.scale_loads[1];
    const ScaleLayout& layout = params_.scale_layout;
    const int lane = ptx::lane_index();
    const bool gated = Traits::kAllowsGate && params_.epilogue.activation.gated();
    const int in_half = gated ? kGroups / 2 : kGroups;
    const bool up = gated && own_row() >= in_half;
    const int column = (own_row() - (up ? in_half : 0)) * Traits::kScaleGroup;
    const int b_row = (up ? b.first_up_row : b.first_row) + (work.column + column) * b.row_step;
    const std::byte* a_scale = a.row(work.batch(), 0) +
                               int64_t{work.row + work.scale_shift + lane} * a.block_row_step +
                               work.k_begin * sizeof(float);
    const std::byte* b_scale =
        b.source.row(work.batch(), b_row) + int64_t{work.k_begin + own_stage()} * b.source.word_step;
    const int b_entry = kChunkStages * Traits::kRows + own_stage() * layout.b_pitch + own_row();
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (int left = work.k_end - work.k_begin; left > 0; left -= kChunkStages, pipeline_.advance()) {
      pipeline_.producer_acquire();
      auto* entries = reinterpret_cast<float*>(pipeline_.data());
      const std::byte* in_row = a_scale;
#pragma unroll
      for (int row = 0; row < Traits::kRows;
           row += kWarpSize, in_row += int64_t{kWarpSize} * a.block_row_step) {
        if (row + lane < work.valid_rows)
          ptx::copy_16_bytes(ptx::shared_address(entries + (row + lane) * kChunkStages), in_row);
      }
      if (column < work.valid_columns) ptx::copy_word(entries + b_entry, b_scale);
      ptx::arrive_after_copied_words(pipeline_.full(pipeline_.stage()).word());
      a_scale += sizeof(float4);
      b_scale += int64_t{kChunkStages} * b.source.word_step;
      __syncwarp();
    }
  }

  RL_DEVICE void copy(const WorkItem& work) {
    const Strip strips[] = {strip_of(work, kA), strip_of(work, kB), strip_of(work, kUp)};
    const Source sources[] = {source_of(strips[kA], work.gathered), source_of(strips[kB]),
                              source_of(strips[kUp])};
    fill_chunks<true>(work, [&](int stage, float* entries) {
      if (work.gathered) {
        gather_strip(work, strips[kA], sources[kA], stage, entries);
      } else {
        copy_strip<Traits::kRows / kScalesAtOnce>(strips[kA], sources[kA], stage, entries);
      }
      if (strips[kB].load_params.entry_rows > 1) [[likely]] {
        copy_strip<1>(strips[kB], sources[kB], stage, entries);
        copy_strip<Traits::kAllowsGate ? 1 : 0>(strips[kUp], sources[kUp], stage, entries);
      } else {
        copy_strip<Traits::kColumns / kScalesAtOnce>(strips[kB], sources[kB], stage, entries);
        copy_strip<Traits::kAllowsGate ? Traits::kColumns / 2 / kScalesAtOnce : 0>(strips[kUp], sources[kUp],
                                                                                   stage, entries);
      }
    });
  }

  // Loads scales through registers and converts them to fp32. It must wait for its loads, so it keeps a few
  // in flight.
  RL_DEVICE void convert(const WorkItem& work, int which, int stage, float* entries) const {
    // This many fit the producers' registers. With more, ptxas spills in the consumers too.
    constexpr int kInFlight =
        !Traits::kMovesRegisters ? 4 : (Traits::kConsumers == 2 ? 3 : (Traits::kGrouped ? 1 : 2));
    const Strip strip = strip_of(work, which);
    const auto source = [&](int row) {
      return work.gathered && which == kA ? work.sources[row - work.row] : row;
    };
    const Operand& operand = strip.load_params.operand;
    const int step = strip.step();
    const int column = strip.block_column(stage);
    float* entry = entries + strip.entry;
#pragma unroll 1
    for (int row = strip.row; row < strip.end;
         row += kInFlight * step, entry += kInFlight * strip.entry_step) {
      uint32_t bits[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (operand.quantized() && row + i * step < strip.end)
          bits[i] = operand.scale_bits(strip.batch, strip.block_row(source(row + i * step)), column);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (row + i * step >= strip.end) break;
        entry[i * strip.entry_step] =
            (operand.quantized() ? operand.upcast_scale(bits[i]) : 1.0F) *
            operand.global_of_whole(strip.batch, strip.in_whole(source(row + i * step)));
      }
    }
  }

  const ScaledGemmParams& params_;
  Pipeline pipeline_;
  BiasLoader<Traits> bias_;
};

}  // namespace ridgeline::gpu
