// Lists the operations of Stable Diffusion's UNet and of Llama.
#include "sim/architectures.h"

#include <span>

#include "sim/sequence.h"

namespace ridgeline::sim {
namespace {

struct Level {
  int64_t channels;
  int64_t heads;
  int blocks;  // The number of blocks in each transformer, or 0 if the level has none.
};

struct UNetShape {
  std::span<const Level> levels;
  Level middle;
  int64_t text_width;
  bool linear_projections;
  int64_t added_embedding;
};

class UNet : public Sequence {
 public:
  UNet(const UNetShape& shape, int64_t batch, int64_t side, int64_t tokens)
      : shape_(shape), batch_(batch), tokens_(tokens), side_(side) {
    embed(shape.levels[0].channels);
    if (shape.added_embedding > 0) embed(shape.added_embedding);
    conv(shape.levels[0].channels, 3);
    go_down();
    resnet(channels_);
    transformer(shape.middle);
    resnet(channels_);
    go_up();
    group_norm(true);
    conv(kLatentChannels, 3);
  }

 private:
  static constexpr int64_t kLatentChannels = 4;
  static constexpr int64_t kEmbedding = 1280;
  static constexpr int64_t kGroups = 32;
  static constexpr int kResnets = 2;

  int64_t pixels() const { return batch_ * side_ * side_; }
  int64_t values() const { return pixels() * channels_; }

  void embed(int64_t width) {
    linear(batch_, kEmbedding, width);
    elementwise(Role::kActivation, batch_ * kEmbedding);
    linear(batch_, kEmbedding, kEmbedding);
  }

  void go_down() {
    skips_ = {channels_};
    for (const Level& level : shape_.levels) {
      for (int i = 0; i < kResnets; ++i) {
        resnet(level.channels);
        transformer(level);
        skips_.push_back(channels_);
      }
      if (&level == &shape_.levels.back()) break;
      conv(channels_, 3, 2);
      skips_.push_back(channels_);
    }
  }

  void go_up() {
    for (size_t index = shape_.levels.size(); index-- > 0;) {
      for (int i = 0; i <= kResnets; ++i) {
        channels_ += skips_.back();
        skips_.pop_back();
        concatenate(values());
        resnet(shape_.levels[index].channels);
        transformer(shape_.levels[index]);
      }
      if (index == 0) break;
      side_ *= 2;
      elementwise(Role::kNone, values(), 3, Access::kStrided);
      conv(channels_, 3);
    }
  }

  void conv(int64_t filters, int64_t filter_size, int64_t stride = 1) {
    add({.kind = Kind::kConv,
         .batch = batch_,
         .columns = filters,
         .k = channels_,
         .height = side_,
         .width = side_,
         .out_height = side_ / stride,
         .out_width = side_ / stride,
         .filter_size_h = filter_size,
         .filter_size_w = filter_size,
         .stride = stride});
    side_ /= stride;
    channels_ = filters;
    elementwise(Role::kBias, values(), 4, Access::kStrided);
  }

  void transpose() { pass(Kind::kCopy, 1, values(), 4, Access::kTransposed); }

  // PyTorch's group norm copies its input out of channels-last, and the next operation copies it back.
  void group_norm(bool activated) {
    transpose();
    pass(Kind::kGroupNorm, batch_ * kGroups, values() / batch_ / kGroups);
    if (activated) elementwise(Role::kActivation, values());
    transpose();
  }

  void resnet(int64_t filters) {
    const int64_t given = channels_;
    group_norm(true);
    conv(filters, 3);
    elementwise(Role::kNone, batch_ * kEmbedding);
    linear(batch_, filters, kEmbedding);
    elementwise(Role::kBias, values(), 4, Access::kStrided);
    group_norm(true);
    conv(filters, 3);
    if (given != filters) {
      channels_ = given;
      conv(filters, 1);
    }
    residual(values());
    elementwise(Role::kIdentity, values());
  }

  void attention(int64_t heads, bool cross) {
    const int64_t queries = side_ * side_;
    const int64_t keys = cross ? tokens_ : queries;
    pass(Kind::kRowNorm, pixels(), channels_);
    linear(pixels(), channels_, channels_);
    for (int i = 0; i < 2; ++i) linear(batch_ * keys, channels_, cross ? shape_.text_width : channels_);
    add({.kind = Kind::kAttention,
         .batch = batch_,
         .rows = queries,
         .columns = keys,
         .k = channels_ / heads,
         .heads = heads,
         .kv_heads = heads,
         .cross = cross});
    linear(pixels(), channels_, channels_);
    elementwise(Role::kIdentity, values());
    residual(values());
  }

  void feed_forward() {
    pass(Kind::kRowNorm, pixels(), channels_);
    linear(pixels(), 8 * channels_, channels_);
    elementwise(Role::kActivation, 4 * values(), 4, Access::kStrided);
    elementwise(Role::kGate, 4 * values(), 6, Access::kStrided);
    linear(pixels(), channels_, 4 * channels_);
    residual(values());
  }

  void transformer(const Level& level) {
    if (level.blocks == 0) return;
    const auto project = [&] {
      shape_.linear_projections ? linear(pixels(), channels_, channels_) : conv(channels_, 1);
    };
    group_norm(false);
    project();
    for (int block = 0; block < level.blocks; ++block) {
      attention(level.heads, false);
      attention(level.heads, true);
      feed_forward();
    }
    transpose();
    if (!shape_.linear_projections) transpose();
    project();
    residual(values(), shape_.linear_projections ? Access::kStrided : Access::kDense);
  }

  const UNetShape& shape_;
  int64_t batch_;
  int64_t tokens_;
  int64_t side_;
  int64_t channels_ = kLatentChannels;
  std::vector<int64_t> skips_;
};

class Llama : public Sequence {
 public:
  Llama(int64_t batch, int64_t queries, int64_t keys) : rows_(batch * queries) {
    for (int layer = 0; layer < kLayers; ++layer) {
      attention(batch, queries, keys);
      feed_forward();
    }
    pass(Kind::kRowNorm, rows_, kWidth);
    linear(batch, kVocabulary, kWidth);
  }

 private:
  static constexpr int kLayers = 32;
  static constexpr int64_t kWidth = 4096;
  static constexpr int64_t kHidden = 14336;
  static constexpr int64_t kHeads = 32;
  static constexpr int64_t kKvHeads = 8;
  static constexpr int64_t kHeadDim = kWidth / kHeads;
  static constexpr int64_t kVocabulary = 128256;

  void rotate(int64_t heads) {
    const int64_t count = rows_ * heads * kHeadDim;
    elementwise(Role::kNone, count / 2, 4, Access::kStrided);
    pass(Kind::kCopy, 1, count, 4, Access::kStrided);
    for (int i = 0; i < 2; ++i) elementwise(Role::kNone, count, 4, Access::kStrided);
    elementwise(Role::kNone, count, 6, Access::kStrided);
  }

  void attention(int64_t batch, int64_t queries, int64_t keys) {
    pass(Kind::kRowNorm, rows_, kWidth);
    for (const int64_t heads : {kHeads, kKvHeads, kKvHeads}) linear(rows_, heads * kHeadDim, kWidth);
    for (const int64_t heads : {kHeads, kKvHeads}) rotate(heads);
    // transformers' usual cache grows by a copy.
    for (int i = 0; keys > queries && i < 2; ++i) concatenate(batch * keys * kKvHeads * kHeadDim);
    add({.kind = Kind::kAttention,
         .batch = batch,
         .rows = queries,
         .columns = keys,
         .k = kHeadDim,
         .heads = kHeads,
         .kv_heads = kKvHeads,
         .causal = queries == keys});
    linear(rows_, kWidth, kWidth);
    residual(rows_ * kWidth);
  }

  void feed_forward() {
    pass(Kind::kRowNorm, rows_, kWidth);
    linear(rows_, kHidden, kWidth);
    elementwise(Role::kActivation, rows_ * kHidden);
    linear(rows_, kHidden, kWidth);
    elementwise(Role::kNone, rows_ * kHidden, 6);
    linear(rows_, kWidth, kHidden);
    residual(rows_ * kWidth);
  }

  int64_t rows_;
};

}  // namespace

std::vector<Work> stable_diffusion_15(int64_t batch, int64_t side, int64_t tokens) {
  constexpr Level kLevels[] = {{320, 8, 1}, {640, 8, 1}, {1280, 8, 1}, {1280, 8, 0}};
  return UNet({kLevels, {1280, 8, 1}, 768, false, 0}, batch, side, tokens).take();
}

std::vector<Work> stable_diffusion_xl(int64_t batch, int64_t side, int64_t tokens) {
  constexpr Level kLevels[] = {{320, 5, 0}, {640, 10, 2}, {1280, 20, 10}};
  return UNet({kLevels, kLevels[2], 2048, true, 2816}, batch, side, tokens).take();
}

std::vector<Work> llama(int64_t batch, int64_t tokens) { return Llama(batch, tokens, tokens).take(); }

std::vector<Work> llama_decode(int64_t batch, int64_t tokens) { return Llama(batch, 1, tokens).take(); }

}  // namespace ridgeline::sim
