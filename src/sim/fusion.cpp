// Matches the patterns that fuse: epilogues, unfused attention, RMS norms and tanh GELUs.
#include "sim/fusion.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace ridgeline::sim {
namespace {

// Allows for scaling, masking, casting and dropout, on each side of a softmax.
constexpr size_t kMaxPassesBetween = 8;
// Two producers stay open, since a time embedding's layer comes between a convolution and the addition of its
// result.
constexpr size_t kRecentProducers = 2;

// If an unfused attention starts at `first`, returns the index of its second matmul.
std::optional<size_t> attention_end(std::span<const Work> works, size_t first) {
  const Work& scores = works[first];
  if (scores.kind != Kind::kLinear) return std::nullopt;
  bool has_softmax = false;
  for (size_t i = first + 1; i < std::min(works.size(), first + 2 * kMaxPassesBetween); ++i) {
    const Work& next = works[i];
    if (next.kind == Kind::kSoftmax && next.columns == scores.columns && next.results() == scores.results())
      has_softmax = true;
    if (next.is_pass() || !next.is_modelled()) continue;
    const bool weighs = next.kind == Kind::kLinear && next.batch == scores.batch &&
                        next.rows == scores.rows && next.k == scores.columns;
    return has_softmax && weighs ? std::optional(i) : std::nullopt;
  }
  return std::nullopt;
}

void mark_attention(std::span<const Work> works, size_t first, size_t last, std::vector<Fusion>& fusions) {
  Work whole = works[first];
  whole.kind = Kind::kAttention;
  whole.heads = whole.kv_heads = std::exchange(whole.batch, 1);
  whole.cross = whole.rows > whole.columns;
  whole.misaligned = false;
  whole.masked = std::ranges::any_of(works.subspan(first, last - first), [&](const Work& pass) {
    return (pass.role == Role::kBias || pass.role == Role::kResidual) &&
           pass.results() == works[first].results();
  });
  fusions[first].whole = whole;
  fusions[first].work_class = fusions[last].work_class = class_of(whole);
  for (size_t i = first; i <= last; ++i) {
    if (i == last || works[i].results() == works[first].results()) fusions[i].fate = Fate::kAttentionPart;
  }
}

bool is_elementwise(std::span<const Work> works, size_t index, double results) {
  return index < works.size() && works[index].kind == Kind::kElementwise && works[index].results() == results;
}

// Marks an RMS norm around the reduction at `mean`. Before that come perhaps a cast, and the squares. After
// it come two passes over the means, two multiplications and perhaps a cast.
void mark_rms_norm(std::span<const Work> works, size_t mean, std::vector<Fusion>& fusions) {
  Work whole = works[mean];
  const auto on_values = [&](size_t index) { return is_elementwise(works, index, whole.results()); };
  const auto on_means = [&](size_t index) {
    return is_elementwise(works, index, static_cast<double>(whole.rows));
  };
  if (whole.kind != Kind::kReduction || !on_values(mean - 1) || !on_means(mean + 1) || !on_means(mean + 2) ||
      !on_values(mean + 3))
    return;
  const bool casts = on_values(mean - 2) && works[mean - 2].access == Access::kCast;
  for (size_t i = mean - (casts ? 2 : 1); i < mean + 4; ++i) fusions[i].fate = Fate::kNormPart;
  size_t next = mean + 4;
  for (int left = casts ? 2 : 1; left > 0; --left) {
    // Passes over the weight alone are not fused.
    while (whole.rows > 1 && is_elementwise(works, next, static_cast<double>(whole.columns))) ++next;
    if (on_values(next)) fusions[next++].fate = Fate::kNormPart;
  }
  whole.kind = Kind::kRowNorm;
  whole.variant = Variant::kUsual;
  whole.moved_bytes = works[mean - 1].moved_bytes / (casts ? 2 : 1);
  fusions[mean].whole = whole;
}

// If the passes of 0.5 x (1 + tanh(a (x + b x^3))) follow that GEMM, returns their number, and otherwise 0.
size_t tanh_gelu_passes(std::span<const Work> works, size_t gemm) {
  using enum Role;
  constexpr std::array kRoles = {kIdentity, kNone, kIdentity, kResidual, kIdentity, kNone, kBias, kGate};
  for (size_t i = gemm + 1; const Role role : kRoles) {
    if (!is_elementwise(works, i, works[gemm].results()) || works[i].role != role) return 0;
    ++i;
  }
  return kRoles.size();
}

// An operation whose epilogue can still absorb passes. In order, an epilogue adds biases, activates, gates,
// and adds one residual.
class Producer {
 public:
  Producer(const Work& work, Fusion& fusion) : kind_(work.kind), results_(work.results()), fusion_(&fusion) {}

  bool has_results_of(const Work& pass) const { return pass.results() == results_; }

  bool absorbs(const Work& pass) {
    const bool halves =
        kind_ == Kind::kLinear && pass.role == Role::kActivation && 2 * pass.results() == results_;
    if (pass.results() != results_ && !halves) return false;
    if (pass.role == Role::kIdentity) return true;
    if (pass.role == Role::kGate ? !gated_ : kind_ == Kind::kGroupNorm && pass.role != Role::kActivation)
      return false;
    const int stage = stage_of(pass.role);
    if (stage <= stage_ && !(stage == stage_ && pass.role == Role::kBias)) return false;
    fusion_->activates |= pass.role == Role::kActivation;
    fusion_->transcendental |= pass.access == Access::kTranscendental;
    fusion_->adds_residual |= pass.role == Role::kResidual;
    stage_ = stage;
    gated_ = halves;
    results_ = pass.results();
    return true;
  }

 private:
  static int stage_of(Role role) {
    switch (role) {
      case Role::kBias: return 0;
      case Role::kActivation: return 1;
      case Role::kGate: return 2;
      case Role::kResidual: return 3;
      default: return -1;
    }
  }

  Kind kind_;
  double results_;
  Fusion* fusion_;
  int stage_ = 0;
  bool gated_ = false;
};

}  // namespace

std::vector<Fusion> find_fusions(std::span<const Work> works) {
  std::vector<Fusion> fusions;
  fusions.reserve(works.size());
  for (const Work& work : works) fusions.push_back({.work_class = class_of(work)});
  std::deque<Producer> recent;
  for (size_t i = 0; i < works.size(); ++i) {
    const Work& work = works[i];
    if (const auto last = attention_end(works, i)) mark_attention(works, i, *last, fusions);
    mark_rms_norm(works, i, fusions);
    const bool produces =
        work.kind == Kind::kLinear || work.kind == Kind::kConv || work.kind == Kind::kGroupNorm;
    const bool may_fuse = produces || work.kind == Kind::kCopy || work.kind == Kind::kElementwise;
    if (fusions[i].fate != Fate::kKept || !may_fuse) {
      recent.clear();
    } else if (produces) {
      recent.emplace_front(work, fusions[i]);
      if (recent.size() > kRecentProducers) recent.pop_back();
      if (const size_t passes = tanh_gelu_passes(works, i); passes > 0) {
        fusions[i].activates = fusions[i].transcendental = true;
        for (size_t pass = 0; pass < passes; ++pass) fusions[++i].fate = Fate::kEpilogue;
      }
    } else if (work.kind == Kind::kCopy) {
      if (work.access == Access::kTransposed || work.role == Role::kIdentity)
        fusions[i].fate = Fate::kLayoutCopy;
    } else if (std::ranges::any_of(recent, [&](Producer& producer) { return producer.absorbs(work); })) {
      fusions[i].fate = Fate::kEpilogue;
    } else {
      std::erase_if(recent, [&](const Producer& producer) { return producer.has_results_of(work); });
    }
  }
  return fusions;
}

}  // namespace ridgeline::sim
