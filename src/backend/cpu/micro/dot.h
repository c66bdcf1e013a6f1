// Microkernel::dot and reorder_input. Weights are upcast in registers, as they stream from memory.
//
// No shuffle puts the upcast values in order: the input is reordered to match instead. A format cuts a step
// (one vector of a row's bytes) into units of kPhases values, and phase j holds value j of every unit.
#pragma once

#include "backend/cpu/micro/vector.h"
#include "backend/cpu/microkernel.h"

namespace ridgeline::cpu::RIDGELINE_ISA {

// The prefetch distance along each row.
inline constexpr int kPrefetchBytes = 1024;

// A format with 32-bit units gives one fp32 vector in each phase. One with 16-bit units gives two, selected
// by `half`.
struct Float32Format {
  static constexpr int kPhases = 1;
  static constexpr int kHalves = 1;
  static Vector values(const std::byte* step, int /*phase*/, int /*half*/) { return load(step); }
};

struct Bfloat16Format {
  static constexpr int kPhases = 2;
  static constexpr int kHalves = 1;
  static Vector values(const std::byte* step, int phase, int /*half*/) {
    const auto pairs = load<Integers>(step);
    return __builtin_bit_cast(Vector, phase == 0 ? pairs << 16 : pairs & ~0xffff);
  }
};

// The other formats pass through fp16, which the hardware upcasts at full speed, subnormals too. That leaves
// their values too small by a factor of kRebias.
template <int kBits, class Format>
struct ThroughHalves {
  static constexpr int kPhases = 16 / kBits;
  static constexpr int kHalves = 2;
  static Vector values(const std::byte* step, int phase, int half) {
    const UnsignedShorts halves = Format::halves(load<UnsignedShorts>(step) << (16 - kBits * (phase + 1)));
    return half == 0 ? upcast_halves<0>(halves) : upcast_halves<1>(halves);
  }
  // An arithmetic shift: copies of the sign fill the vacated bits.
  static UnsignedShorts shift_down(UnsignedShorts codes, int bits) {
    return __builtin_bit_cast(UnsignedShorts, __builtin_bit_cast(Shorts, codes) >> bits);
  }

 private:
  ThroughHalves() = default;
  friend Format;
};

// In each of these formats, `halves` turns codes in the top bits of their units into fp16.
struct Float16Format : ThroughHalves<16, Float16Format> {
  static UnsignedShorts halves(UnsignedShorts codes) { return codes; }
};

struct E5m2Format : ThroughHalves<8, E5m2Format> {
  static constexpr float kRebias = 1;
  static UnsignedShorts halves(UnsignedShorts codes) { return codes & 0xff00; }
};

struct E4m3Format : ThroughHalves<8, E4m3Format> {
  static constexpr float kRebias = 0x1p8F;
  // Adding 1 to a magnitude flips the bit above it only if it is all ones, which is NaN. So this clears the
  // exponent's top bit for a number, and sets it for NaN.
  static UnsignedShorts halves(UnsignedShorts codes) {
    const UnsignedShorts shifted = shift_down(codes & 0xff00, 1);
    return shifted ^ ((shifted + 0x80) & 0x4000);
  }
};

struct E2m1Format : ThroughHalves<4, E2m1Format> {
  static constexpr float kRebias = 0x1p14F;
  static UnsignedShorts halves(UnsignedShorts codes) { return shift_down(codes, 3) & 0x8e00; }
};

// An unsigned code in the low bits of an fp16 is a subnormal. kOffset is the code of 0.
struct Int4Format : ThroughHalves<4, Int4Format> {
  static constexpr float kRebias = 0x1p24F;
  static constexpr float kOffset = 8;
  static UnsignedShorts halves(UnsignedShorts codes) { return codes >> 12; }
};

struct Int8Format : ThroughHalves<8, Int8Format> {
  static constexpr float kRebias = 0x1p24F;
  static constexpr float kOffset = 128;
  static UnsignedShorts halves(UnsignedShorts codes) { return (codes >> 8) ^ 0x80; }
};

template <class Visit>
void visit_format(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kFloat32) return visit(Float32Format());
  if (dtype == Dtype::kBfloat16) return visit(Bfloat16Format());
  if (dtype == Dtype::kFloat16) return visit(Float16Format());
  if (dtype == Dtype::kFloat8E4m3) return visit(E4m3Format());
  if (dtype == Dtype::kFloat8E5m2) return visit(E5m2Format());
  if (dtype == Dtype::kInt4Pair) return visit(Int4Format());
  if (dtype == Dtype::kInt8) return visit(Int8Format());
  visit(E2m1Format());
}

// Half of a step is kLanes units. The kPhases consecutive values of a unit lie within one scale block.
template <class Format>
void dot_as(const MicroDots& dots) {
  constexpr int kHalfStep = Format::kPhases * kLanes;
  Integers block_of_lane;
  for (int lane = 0; lane < kLanes; ++lane) block_of_lane[lane] = lane * Format::kPhases >> dots.block_shift;
  Vector acc[kDotRows] = {};
  for (int64_t first = 0, byte = 0; first < dots.k;
       first += Format::kHalves * kHalfStep, byte += kVectorBytes) {
#pragma GCC unroll 4
    for (int row = 0; row < kDotRows; ++row) {
      const std::byte* step = dots.rows[row] + byte;
      __builtin_prefetch(step + kPrefetchBytes);
#pragma GCC unroll 2
      for (int half = 0; half < Format::kHalves; ++half) {
        const int64_t start = first + int64_t{half} * kHalfStep;
        const auto of_block = [&](const float* of_row) {
          if constexpr (kHalfStep <= kMinScaleBlock) {
            return of_row[start >> dots.block_shift];
          } else {
            return pick_lanes(load(of_row + (start >> dots.block_shift)), block_of_lane);
          }
        };
        const auto values = [&](int phase) {
          if constexpr (requires { Format::kOffset; }) {
            return Format::values(step, phase, half) -
                   (of_block(dots.zeros[row]) + Format::kOffset) * (1 / Format::kRebias);
          } else {
            return Format::values(step, phase, half);
          }
        };
        Vector part = values(0) * load(dots.input + start);
#pragma GCC unroll 4
        for (int phase = 1; phase < Format::kPhases; ++phase)
          part += values(phase) * load(dots.input + start + int64_t{phase} * kLanes);
        if constexpr (requires { Format::kRebias; }) {
          acc[row] += part * Format::kRebias * of_block(dots.scales[row]);
        } else {
          acc[row] += part;
        }
      }
    }
  }
  for (int row = 0; row < kDotRows; ++row) dots.acc[row] += sum_of_lanes(acc[row]);
}

inline void dot(const MicroDots& dots) {
  visit_format(dots.dtype, [&](auto format) { dot_as<decltype(format)>(dots); });
}

inline void reorder_input(Dtype dtype, float* input, int k) {
  visit_format(dtype, [&](auto format) {
    constexpr int kPhases = decltype(format)::kPhases;
    for (int first = 0; first < k; first += kPhases * kLanes) {
      float original[kPhases * kLanes];
      __builtin_memcpy(original, input + first, sizeof(original));
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int phase = 0; phase < kPhases; ++phase)
          input[first + phase * kLanes + lane] = original[lane * kPhases + phase];
      }
    }
  });
}

}  // namespace ridgeline::cpu::RIDGELINE_ISA
