// What linear, matmul and addmm share: their checks, and their lowering to GemmProblem.
#pragma once

#include "core/epilogue.h"
#include "ops/schema.h"

namespace ridgeline {

// "auto" is out's type if there is one, and otherwise the operands'. The others follow the order of Dtype.
inline constexpr std::array<std::string_view, 4> kOutDtypeChoices = {"auto", kDtypeNames[0], kDtypeNames[1],
                                                                     kDtypeNames[2]};

Dtype result_dtype(const Arguments& arguments, int out_dtype_choice, Dtype operands);

void check_same_dtype(std::string_view name, const Tensor& tensor, std::string_view other_name,
                      const Tensor& other);

void check_broadcasts_to(std::string_view name, const Tensor& tensor, const Dims& result_shape);

// Checked arguments. Leading axes broadcast.
struct Product {
  Product(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor* residual)
      : a(a), b(b), out(out) {
    if (residual != nullptr) this->residual = *residual;
  }

  Tensor a;                   // [..., M, K], or [K], and then out has no M.
  Tensor b;                   // [..., N, K], or [K], and then out has no N.
  Tensor out;                 // [..., M, N]
  Tensor residual;            // Broadcasts to out. Absent if its address is null.
  std::byte* b_up = nullptr;  // For a gate: the address of a second matrix laid out like b.
  Epilogue epilogue;          // Complete, but for its residual.
};

void lower_product(Product& product, Program& program);

}  // namespace ridgeline
