// Element types, and their conversion to and from fp32, with the same bits on the host and the GPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "core/host_device.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace ridgeline {

// The first three types are called plain: any array may have them, and this file's conversions know only
// those. The others hold the parts of a quantised array, indices, masks, random numbers or the results of
// `sum`.
enum class Dtype : uint8_t {
  kFloat16,
  kBfloat16,
  kFloat32,
  kInt32,
  kFloat8E4m3,
  kFloat8E5m2,
  kFloat8E8m0,
  kFloat4Pair,
  kUint8,
  kInt8,
  kInt64,
  kBool,
  kUint16,
  kUint32,
  kUint64,
  kFloat64,
  // No framework has this type. It marks the bytes of a quantised array that each hold two 4-bit integers.
  kInt4Pair
};

inline constexpr std::array<std::string_view, 16> kDtypeNames = {
    "float16",        "bfloat16",         "float32", "int32",  "float8_e4m3fn", "float8_e5m2",
    "float8_e8m0fnu", "float4_e2m1fn_x2", "uint8",   "int8",   "int64",         "bool",
    "uint16",         "uint32",           "uint64",  "float64"};

constexpr std::string_view name_of(Dtype dtype) {
  return dtype == Dtype::kInt4Pair ? "int4" : kDtypeNames[static_cast<size_t>(dtype)];
}

RL_HOST_DEVICE constexpr bool is_plain(Dtype dtype) { return dtype <= Dtype::kFloat32; }
RL_HOST_DEVICE constexpr bool is_float8(Dtype dtype) {
  return dtype == Dtype::kFloat8E4m3 || dtype == Dtype::kFloat8E5m2;
}

// Of a quantised array's stored values.
RL_HOST_DEVICE constexpr bool is_pair(Dtype dtype) {
  return dtype == Dtype::kFloat4Pair || dtype == Dtype::kInt4Pair;
}
RL_HOST_DEVICE constexpr bool is_integer(Dtype dtype) {
  return dtype == Dtype::kInt8 || dtype == Dtype::kInt4Pair;
}

RL_HOST_DEVICE constexpr int size_of(Dtype dtype) {
#ifndef __CUDA_ARCH__  // Kernels that read these types are told their sizes.
  if (dtype == Dtype::kInt4Pair) return 1;
  if (dtype == Dtype::kInt64 || dtype >= Dtype::kUint64) return 8;
  if (dtype >= Dtype::kUint16) return dtype == Dtype::kUint16 ? 2 : 4;
#endif
  if (dtype > Dtype::kInt32) return 1;
  return dtype >= Dtype::kFloat32 ? 4 : 2;
}

// The bits of one value, which in a 4-bit type is half of an element.
RL_HOST_DEVICE constexpr int bits_of(Dtype dtype) { return is_pair(dtype) ? 4 : 8 * size_of(dtype); }

template <Dtype kDtype>
struct DtypeConstant {
  static constexpr Dtype kValue = kDtype;
};

// Calls `visit` with a plain type as a constant, so that the choice is made once, outside the caller's loop.
template <class Visitor>
RL_HOST_DEVICE void visit_dtype(Dtype dtype, Visitor&& visit) {
  if (dtype == Dtype::kFloat32) return visit(DtypeConstant<Dtype::kFloat32>());
  if (dtype == Dtype::kFloat16) return visit(DtypeConstant<Dtype::kFloat16>());
  visit(DtypeConstant<Dtype::kBfloat16>());
}

// std::bit_cast is not callable from device code.
template <class To, class From>
RL_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

RL_HOST_DEVICE float upcast_bfloat16(uint32_t bits) { return same_bits<float>(bits << 16); }

RL_HOST_DEVICE uint16_t round_to_bfloat16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const auto bits = same_bits<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fff;
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
#endif
}

RL_HOST_DEVICE float upcast_float16(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
#else
  // This has no branches, so that packing loops vectorise, and no fp32 subnormals, which a host may flush.
  const uint32_t magnitude = bits & 0x7fffU;
  const uint32_t rebias = magnitude >= 0x7c00U ? 0x70000000U : 0x38000000U;
  const auto subnormal = same_bits<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  const uint32_t is_subnormal = magnitude < 0x400U ? ~0U : 0U;
  const uint32_t converted = (subnormal & is_subnormal) | (((magnitude << 13) + rebias) & ~is_subnormal);
  return same_bits<float>(converted | ((bits & 0x8000U) << 16));
#endif
}

RL_HOST_DEVICE uint16_t round_to_float16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const auto bits = same_bits<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000U;
  const uint32_t magnitude = bits & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return 0x7fff;
  if (magnitude >= 0x47800000U) return static_cast<uint16_t>(sign | 0x7c00U);
  if (magnitude < 0x38800000U) {
    // One unit in the last place of 0.5 is fp16's smallest subnormal, so the addition does the rounding.
    return static_cast<uint16_t>(sign |
                                 (same_bits<uint32_t>(same_bits<float>(magnitude) + 0.5F) - 0x3f000000U));
  }
  return static_cast<uint16_t>(sign | ((magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13) & 1U)) >> 13));
#endif
}

RL_HOST_DEVICE float upcast(uint32_t bits, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return same_bits<float>(bits);
  return dtype == Dtype::kBfloat16 ? upcast_bfloat16(bits) : upcast_float16(bits);
}

// Rounds to nearest, ties to even.
RL_HOST_DEVICE uint32_t round_to(float value, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return same_bits<uint32_t>(value);
  return dtype == Dtype::kBfloat16 ? round_to_bfloat16(value) : round_to_float16(value);
}

// Host memory may be at any byte address; device memory is checked to be aligned to its elements.
template <class T>
RL_HOST_DEVICE T read_at(const std::byte* address) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(address);
#else
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
#endif
}

template <class T>
RL_HOST_DEVICE void write_at(std::byte* address, T value) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<T*>(address) = value;
#else
  memcpy(address, &value, sizeof(T));
#endif
}

RL_HOST_DEVICE uint32_t load_bits(const std::byte* address, Dtype dtype) {
  return dtype == Dtype::kFloat32 ? read_at<uint32_t>(address) : read_at<uint16_t>(address);
}

RL_HOST_DEVICE void store_bits(std::byte* address, Dtype dtype, uint32_t bits) {
  if (dtype == Dtype::kFloat32) {
    write_at(address, bits);
  } else {
    write_at(address, static_cast<uint16_t>(bits));
  }
}

}  // namespace ridgeline
