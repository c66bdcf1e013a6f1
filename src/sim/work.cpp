// Counts the results, FLOPs and bytes of an operation.
#include "sim/work.h"

#include <algorithm>

namespace ridgeline::sim {
namespace {

template <class... Sizes>
double product(Sizes... sizes) {
  return (static_cast<double>(sizes) * ...);
}

}  // namespace

double Work::filter_volume() const { return product(filter_size_d, filter_size_h, filter_size_w); }

double Work::results() const {
  if (kind == Kind::kConv) return product(batch, out_height, out_width, columns);
  return kind == Kind::kAttention ? product(batch, heads, rows, k) : product(batch, rows, columns);
}

double Work::scores() const {
  const double diagonal = causal ? product(std::min(rows, columns)) : 1;
  return product(batch, heads) * (product(rows, columns) - diagonal * (diagonal - 1) / 2);
}

double Work::flops() const {
  switch (kind) {
    case Kind::kLinear: return 2 * results() * product(k);
    case Kind::kConv: return 2 * results() * product(k / groups) * filter_volume();
    case Kind::kAttention: return 4 * scores() * product(k);
    case Kind::kSoftmax: return kFlopsPerScore * results();
    default: return class_of(*this) == Class::kNormalization ? kFlopsPerNormalised * results() : 0;
  }
}

double Work::bytes() const {
  // FP8 GEMMs write 16-bit results.
  const double written = results() * product(std::max<int64_t>(value_bytes, 2));
  switch (kind) {
    case Kind::kLinear: return written + product(value_bytes, batch, rows + columns, k);
    case Kind::kConv: {
      const double pixels =
          std::min(product(height, width), product(out_height, out_width, filter_size_h, filter_size_w));
      return written + product(value_bytes, k) *
                           (product(batch) * pixels + product(columns) * filter_volume() / product(groups));
    }
    case Kind::kAttention: return 2 * (written + product(value_bytes, batch, kv_heads, columns, k));
    default: return product(moved_bytes);
  }
}

Class class_of(const Work& work) {
  switch (work.kind) {
    case Kind::kLinear: return Class::kOtherGemm;
    case Kind::kConv: return work.filter_volume() == 1 ? Class::kConv1x1 : Class::kConv3x3;
    case Kind::kAttention: return work.cross ? Class::kCrossAttention : Class::kSelfAttention;
    case Kind::kSoftmax: return Class::kSoftmax;
    case Kind::kRowNorm:
    case Kind::kGroupNorm:
    case Kind::kBatchNorm: return Class::kNormalization;
    case Kind::kCopy: return Class::kTranspose;
    case Kind::kTransfer: return Class::kTransfer;
    case Kind::kUnknown: return Class::kUnknown;
    default: return Class::kElementwise;
  }
}

}  // namespace ridgeline::sim
