#include "sim/compilers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "sim/own_kernels.h"

namespace ridgeline::sim {
namespace {

// Halves of a head and gated halves of a row join the kernel of the whole. Much smaller passes, such as those
// over a norm's statistics, cost nothing beside it.
constexpr double kSimilarSizes = 2;
constexpr double kNegligibleSize = 32;

bool reduces(const Work& work) { return work.is_pass() && work.kind <= Kind::kGroupNorm; }

// Shapes do not say where data flows, so neighbouring passes of similar sizes are taken to feed one another.
class Run {
 public:
  explicit Run(std::vector<size_t> members = {}) : members_(std::move(members)) {}

  bool empty() const { return members_.empty(); }

  bool takes(const Work& pass) const {
    if (empty() || pass.results() * kNegligibleSize <= largest_ ||
        largest_ * kNegligibleSize <= pass.results())
      return true;
    const bool is_similar =
        std::max(pass.results(), largest_) <= kSimilarSizes * std::min(pass.results(), largest_);
    return is_similar && !(reduces(pass) && reduces(kernel_));
  }

  void add(size_t index, const Work& pass) {
    members_.push_back(index);
    if (pass.results() * kNegligibleSize <= largest_) return;
    if (largest_ * kNegligibleSize <= pass.results()) *this = Run(std::move(members_));
    largest_ = std::max(largest_, pass.results());
    // Casts to fp32 and back stay in registers.
    const double value_bytes = pass.access == Access::kCast ? 2 : pass.bytes() / pass.results() / 2;
    value_bytes_ = std::clamp(value_bytes, 2.0, value_bytes_);
    adds_array_ |= pass.role == Role::kResidual || pass.role == Role::kGate;
    // A residual stream is stored as well as its norm.
    stores_twice_ |= adds_array_ && reduces(pass);
    if (reduces(pass) || (!reduces(kernel_) && pass.results() == largest_)) {
      kernel_ = pass;
      leader_ = index;
    }
  }

  void finish(std::span<Fusion> fusions) {
    if (empty()) return;
    const double arrays = 2 + (adds_array_ ? 1 : 0) + (stores_twice_ ? 1 : 0);
    const double bytes = members_.size() == 1 ? kernel_.bytes() : arrays * value_bytes_ * largest_;
    kernel_.moved_bytes = static_cast<int64_t>(std::min(bytes, 0x1p60));
    for (const size_t member : members_) {
      fusions[member].fate = Fate::kGenerated;
      fusions[member].whole.reset();
    }
    fusions[leader_].whole = kernel_;
    *this = Run();
  }

 private:
  std::vector<size_t> members_;
  size_t leader_ = 0;
  Work kernel_;
  double largest_ = 0;
  double value_bytes_ = 4;
  bool adds_array_ = false;
  bool stores_twice_ = false;
};

// Layers that share an input, as attention's projections do, have the same K, so they never count.
bool feeds(const Work& first, const Work& second) {
  return first.kind == Kind::kLinear && second.kind == Kind::kLinear && first.batch == 1 &&
         second.batch == 1 && first.value_bytes == second.value_bytes && first.rows == second.rows &&
         first.columns == second.k && first.k != second.k;
}

// Composes the layers if `compose_layers` in python/ridgeline/_compile/fusion.py would.
bool compose(const Work& first, const Work& second, Fusion& of_first, Fusion& of_second) {
  constexpr double kLeastFlops = 0x1p34;
  Work weights = first;
  weights.rows = second.columns;
  std::swap(weights.columns, weights.k);
  Work layer = second;
  layer.k = first.k;
  const bool pays =
      first.flops() + second.flops() >= std::max(kLeastFlops, 2 * (weights.flops() + layer.flops()));
  if (!pays || of_first.activates || first.float16 || first.value_bytes == 1 || !first.on_tensor_cores())
    return false;
  of_first.whole = weights;
  of_second.whole = layer;
  return true;
}

// Our conv3d does not multiply the frames of zeros that a causal padding puts first.
Work without_padded_frames(Work conv, double real_share) {
  const auto frames = static_cast<double>(conv.batch);
  const auto depth = static_cast<double>(conv.filter_size_d);
  const double padded = std::clamp(std::round((1 - real_share) * (frames + depth - 1)), 0.0, depth - 1);
  const double reached = std::min(frames, padded);
  const double skipped = reached * (2 * padded - reached + 1) / 2;
  conv.filter_size_d = std::llround(depth - skipped / frames);
  return conv;
}

double inputs_of(const Work& conv) { return 1.0 * conv.batch * conv.height * conv.width * conv.k; }

// Our convolutions pad as they load. In a trace of a GPU, a padding is a fill and then a copy into its
// middle.
void fold_padding(std::span<const Work> works, std::span<Fusion> fusions, size_t conv) {
  const Work& layer = works[conv];
  size_t end = conv;
  while (end > 0 && fusions[end - 1].fate == Fate::kLayoutCopy &&
         works[end - 1].results() >= inputs_of(layer))
    --end;
  const auto fold = [&](size_t first, double real_values) {
    for (size_t i = first; i < end; ++i) fusions[i].fate = Fate::kLayoutCopy;
    if (layer.filter_size_d > 1)
      fusions[conv].whole = without_padded_frames(layer, real_values / works[first].results());
  };
  const auto values_moved = [&](const Work& pass) {
    return pass.bytes() / static_cast<double>(layer.value_bytes);
  };
  if (end > 0 && works[end - 1].role == Role::kPadding) {
    fold(end - 1, values_moved(works[end - 1]) - works[end - 1].results());
  } else if (end > 1 && works[end - 1].kind == Kind::kCopy) {
    const Work& fill = works[end - 2];
    if (fill.kind == Kind::kElementwise && values_moved(fill) == fill.results() &&
        fill.results() >= inputs_of(layer) && works[end - 1].results() < fill.results())
      fold(end - 2, works[end - 1].results());
  }
}

// Our conv2d doubles its input itself. PyTorch may cast and copy the images on both sides of the doubling.
void fold_upsampling(std::span<const Work> works, std::span<Fusion> fusions, size_t conv) {
  const double inputs = inputs_of(works[conv]);
  const auto only_copies = [&](size_t index, double results) {
    const Work& pass = works[index];
    return pass.results() == results && (pass.kind == Kind::kCopy || pass.access == Access::kCast);
  };
  size_t first = conv;
  while (first > 0 && only_copies(first - 1, inputs)) --first;
  if (first == 0 || works[first - 1].role != Role::kDoubling || works[first - 1].results() != inputs) return;
  --first;
  if (first > 0 && works[first - 1].access == Access::kCast && only_copies(first - 1, inputs / 4)) --first;
  for (size_t i = first; i < conv; ++i) fusions[i].fate = Fate::kLayoutCopy;
  fusions[conv].upsamples = true;
}

}  // namespace

void join_passes(std::span<const Work> works, std::span<Fusion> fusions) {
  Run run;
  for (size_t i = 0; i < works.size(); ++i) {
    const Work work = fusions[i].whole.value_or(works[i]);
    if (fusions[i].fate != Fate::kKept && !fusions[i].whole) continue;
    // A window's values come from memory, and not from the registers of the pass before.
    const bool may_join = work.is_pass() && work.access != Access::kWindowed && !fusions[i].activates &&
                          fusions[i].fate != Fate::kExpertsPart;
    if (!may_join || !run.takes(work)) run.finish(fusions);
    if (may_join) run.add(i, work);
  }
  run.finish(fusions);
}

void fold_into_convolutions(std::span<const Work> works, std::span<Fusion> fusions) {
  for (size_t conv = 0; conv < works.size(); ++conv) {
    if (works[conv].kind != Kind::kConv) continue;
    fold_upsampling(works, fusions, conv);
    fold_padding(works, fusions, conv);
    for (size_t i = conv + 1; i < works.size() && works[i].results() == works[conv].results(); ++i) {
      const Work& pass = works[i];
      const bool adds_residual = pass.role == Role::kResidual && !fusions[conv].adds_residual;
      const bool is_relu = pass.role == Role::kActivation && pass.access != Access::kTranscendental;
      if (fusions[i].fate == Fate::kKept && pass.kind != Kind::kBatchNorm && !adds_residual && !is_relu)
        break;
      if (fusions[i].fate == Fate::kKept) fusions[i].fate = Fate::kEpilogue;
      // A small kernel turns the statistics into a gain and a bias.
      if (pass.kind == Kind::kBatchNorm)
        fusions[i].whole = Work{.kind = Kind::kElementwise, .columns = works[conv].columns};
      fusions[conv].adds_residual |= adds_residual;
    }
  }
}

void join_linear_layers(std::span<const Work> works, std::span<Fusion> fusions, const Profile& device) {
  for (size_t first = 0; first < works.size(); ++first) {
    if (fusions[first].fate != Fate::kKept || fusions[first].whole || fusions[first].adds_residual) continue;
    size_t second = first + 1;
    while (second < works.size() && fusions[second].fate == Fate::kEpilogue) ++second;
    if (second == works.size() || fusions[second].fate != Fate::kKept ||
        !feeds(works[first], works[second]) ||
        compose(works[first], works[second], fusions[first], fusions[second]))
      continue;
    if (!fusions[second].activates && fuses_mlp(works[first], works[second].columns, device)) {
      fusions[first].mlp_outputs = works[second].columns;
      fusions[first].adds_residual = fusions[second].adds_residual;
      fusions[second].fate = Fate::kEpilogue;
    }
  }
}

void fold_into_experts(std::span<const Work> works, std::span<Fusion> fusions) {
  std::vector<size_t> gemms;
  for (size_t i = 0; i < works.size(); ++i) {
    if (works[i].kind == Kind::kLinear) gemms.push_back(i);
  }
  gemms.push_back(works.size());
  for (size_t i = 0; i + 3 < gemms.size(); ++i) {
    const auto [router, up, down, next] = std::array{gemms[i], gemms[i + 1], gemms[i + 2], gemms[i + 3]};
    size_t sum = down;
    while (sum < next && works[sum].kind != Kind::kReduction) ++sum;
    if (works[up].role != Role::kExperts || works[down].role != Role::kExperts || sum == next ||
        works[up].k != works[down].columns || up == router + 1)
      continue;
    for (size_t between = router + 1; between <= sum; ++between) {
      if (between == up || between == down) continue;
      fusions[between].fate = Fate::kExpertsPart;
      fusions[between].whole.reset();
    }
    fusions[up].routes = true;
    // The gather writes what the sum reads, and reads what the sum writes.
    fusions[up - 1].whole = fusions[sum].whole = works[sum];
  }
}

void drop_epilogues(std::span<Fusion> fusions) {
  for (Fusion& fusion : fusions) {
    if (fusion.fate == Fate::kEpilogue) fusion.fate = Fate::kKept;
    fusion.activates = fusion.transcendental = fusion.adds_residual = false;
  }
}

}  // namespace ridgeline::sim
