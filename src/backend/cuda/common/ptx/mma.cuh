// mma.sync: one warp's matrix multiplication on the tensor cores, on sm_80 and later.
#pragma once

#include "core/dtype.h"

namespace ridgeline::ptx {

// d[16, 8] += a[16, 16] x b[8, 16]^T. A thread's d and a are laid out as in RegisterWgmma. Its b comes from
// row lane / 4, at the same positions along K as its a. kFloat32 multiplies 8 values of K, as TF32.
template <Dtype kDtype>
RL_DEVICE void warp_mma(float (&d)[4], const uint32_t (&a)[4], uint32_t first_b, uint32_t second_b) {
  if constexpr (kDtype == Dtype::kFloat32) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(first_b), "r"(second_b));
  } else if constexpr (kDtype == Dtype::kBfloat16) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(first_b), "r"(second_b));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(first_b), "r"(second_b));
  }
}

RL_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(same_bits<float>(bits)));
  return bits;
}

}  // namespace ridgeline::ptx
