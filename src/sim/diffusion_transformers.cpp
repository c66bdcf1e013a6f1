// Lists the operations of FLUX.1-dev's transformer and of Wan 1.3B's.
#include "sim/architectures.h"
#include "sim/sequence.h"

namespace ridgeline::sim {
namespace {

constexpr int64_t kHeadDim = 128;
constexpr int64_t kTextWidth = 4096;
constexpr int64_t kPatchValues = 64;
constexpr int64_t kTimeFrequencies = 256;

class DiffusionTransformer : public Sequence {
 protected:
  DiffusionTransformer(int64_t batch, int64_t width) : batch_(batch), width_(width) {}

  int64_t batch() const { return batch_; }

  void embed(int64_t rows, int64_t k) {
    linear(rows, width_, k);
    elementwise(Role::kActivation, rows * width_);
    linear(rows, width_, width_);
  }

  void attention(int64_t queries, int64_t keys, bool cross = false) {
    add({.kind = Kind::kAttention,
         .batch = batch_,
         .rows = queries,
         .columns = keys,
         .k = kHeadDim,
         .heads = width_ / kHeadDim,
         .kv_heads = width_ / kHeadDim,
         .cross = cross});
  }

  void expand(int64_t rows, int64_t hidden) {
    linear(rows, hidden, width_);
    elementwise(Role::kActivation, rows * hidden, 4, Access::kTranscendental);
  }

  // Between 16 and 32 bits.
  void cast(int64_t count) { elementwise(Role::kIdentity, count, 6, Access::kCast); }

 private:
  int64_t batch_;
  int64_t width_;
};

class Flux : public DiffusionTransformer {
 public:
  Flux(int64_t batch, int64_t patches, int64_t tokens)
      : DiffusionTransformer(batch, kWidth), image_(batch * patches), text_(batch * tokens) {
    linear(image_, kWidth, kPatchValues);
    for (const int64_t k : {kTimeFrequencies, kTimeFrequencies, kPooledWidth}) embed(batch, k);
    linear(text_, kWidth, kTextWidth);
    for (int block = 0; block < kDoubleBlocks; ++block) double_block();
    for (int block = 0; block < kSingleBlocks; ++block) single_block();
    modulation(2);
    modulated_norm(image_);
    linear(image_, kPatchValues, kWidth);
  }

 private:
  static constexpr int64_t kWidth = 3072;
  static constexpr int64_t kPooledWidth = 768;
  static constexpr int kDoubleBlocks = 19;
  static constexpr int kSingleBlocks = 38;

  void modulation(int64_t vectors) {
    elementwise(Role::kNone, batch() * kWidth);
    linear(batch(), vectors * kWidth, kWidth);
  }

  void modulated_norm(int64_t rows) {
    pass(Kind::kRowNorm, rows, kWidth);
    for (int i = 0; i < 2; ++i) elementwise(Role::kNone, rows * kWidth, 4, Access::kStrided);
  }

  void project(int64_t rows) {
    for (int i = 0; i < 3; ++i) linear(rows, kWidth, kWidth);
    for (int i = 0; i < 2; ++i) pass(Kind::kRowNorm, rows * kWidth / kHeadDim, kHeadDim);
  }

  void rotate_and_attend() {
    const int64_t count = (image_ + text_) * kWidth;
    for (int array = 0; array < 2; ++array) {
      elementwise(Role::kNone, count / 2, 4, Access::kStrided);
      pass(Kind::kCopy, 1, count, 4, Access::kIndexed);
      for (int term = 0; term < 2; ++term) {
        cast(count);
        elementwise(Role::kNone, count, 8, Access::kStrided);
      }
      elementwise(Role::kResidual, count, 12);
      cast(count);
    }
    attention((image_ + text_) / batch(), (image_ + text_) / batch());
  }

  void gated_residual(int64_t rows, int64_t k) {
    linear(rows, kWidth, k);
    elementwise(Role::kIdentity, rows * kWidth, 4, Access::kStrided);
    residual(rows * kWidth);
  }

  void double_block() {
    for (const int64_t rows : {image_, text_}) {
      modulation(6);
      modulated_norm(rows);
    }
    for (const int64_t rows : {image_, text_}) project(rows);
    for (int i = 0; i < 3; ++i) concatenate((image_ + text_) * kWidth);
    rotate_and_attend();
    for (const int64_t rows : {image_, text_}) {
      gated_residual(rows, kWidth);
      modulated_norm(rows);
      expand(rows, 4 * kWidth);
      gated_residual(rows, 4 * kWidth);
    }
  }

  void single_block() {
    const int64_t rows = image_ + text_;
    concatenate(rows * kWidth);
    modulation(3);
    modulated_norm(rows);
    expand(rows, 4 * kWidth);
    project(rows);
    rotate_and_attend();
    concatenate(rows * 5 * kWidth);
    gated_residual(rows, 5 * kWidth);
  }

  int64_t image_;
  int64_t text_;
};

class Wan : public DiffusionTransformer {
 public:
  Wan(int64_t batch, int64_t tokens) : DiffusionTransformer(batch, kWidth), rows_(batch * tokens) {
    linear(rows_, kWidth, kPatchValues);
    embed(batch, kTimeFrequencies);
    linear(batch, 6 * kWidth, kWidth);
    embed(batch * kTextTokens, kTextWidth);
    for (int block = 0; block < kBlocks; ++block) {
      self_attention();
      cross_attention();
      norm(true);
      expand(rows_, kHidden);
      gated_residual(kHidden);
    }
    norm(true);
    linear(rows_, kPatchValues, kWidth);
  }

 private:
  static constexpr int64_t kWidth = 1536;
  static constexpr int64_t kHidden = 8960;
  static constexpr int64_t kTextTokens = 512;
  static constexpr int kBlocks = 30;

  int64_t values() const { return rows_ * kWidth; }

  // Wan normalises, modulates and gates in fp32.
  void norm(bool modulated) {
    cast(values());
    pass(Kind::kRowNorm, rows_, kWidth, 8);
    for (int i = 0; modulated && i < 2; ++i) elementwise(Role::kNone, values(), 8, Access::kStrided);
    cast(values());
  }

  void gated_residual(int64_t k) {
    linear(rows_, kWidth, k);
    cast(values());
    elementwise(Role::kIdentity, values(), 6, Access::kCast);
    elementwise(Role::kResidual, values(), 12);
    cast(values());
  }

  void project(int64_t key_rows) {
    for (const int64_t rows : {rows_, key_rows, key_rows}) linear(rows, kWidth, kWidth);
    for (const int64_t rows : {rows_, key_rows}) pass(Kind::kRowNorm, rows, kWidth);
  }

  void self_attention() {
    norm(true);
    project(rows_);
    // Each half of q and of k takes two products, their sum and a copy into the result.
    for (int half = 0; half < 4; ++half) {
      for (int i = 0; i < 2; ++i) elementwise(Role::kNone, values() / 2, 6, Access::kCast);
      elementwise(Role::kResidual, values() / 2, 12);
      elementwise(Role::kNone, values() / 2, 6, Access::kCast);
    }
    attention(rows_ / batch(), rows_ / batch());
    gated_residual(kWidth);
  }

  void cross_attention() {
    norm(false);
    project(batch() * kTextTokens);
    attention(rows_ / batch(), kTextTokens, true);
    linear(rows_, kWidth, kWidth);
    residual(values());
  }

  int64_t rows_;
};

}  // namespace

std::vector<Work> flux(int64_t batch, int64_t side, int64_t tokens) {
  return Flux(batch, side * side / 4, tokens).take();
}

std::vector<Work> wan(int64_t batch, int64_t tokens) { return Wan(batch, tokens).take(); }

}  // namespace ridgeline::sim
