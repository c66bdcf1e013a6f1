// Fits the cost model's constants to times from ridgeline_sweep, and prints them in the order of
// CostConstants. The times are of one family of tiles.
//
//   ridgeline_fit ROUNDS COMMON.csv DRAWN.csv
//
// The shapes of real models in COMMON.csv count for more. DRAWN.csv has randomly sampled shapes, and every
// fifth is held out of the fit. Regret is the time of the model's choice over the best time measured.
#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <iostream>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "backend/cuda/plan/gemm/cost_model.h"
#include "gemm_kinds.h"

namespace ridgeline {
namespace {

using Values = std::array<double, sizeof(CostConstants) / sizeof(double)>;

struct Timing {
  HopperConfig config;
  double microseconds;
};

struct Measured {
  GemmShape shape;
  std::vector<Timing> timings;
  double best = INFINITY;
  double weight = 1;
};

std::vector<Measured> read_timings(const char* path, double weight) {
  std::ifstream input(path);
  if (!input) throw std::runtime_error(std::string("cannot read ") + path);
  std::map<std::array<std::string, 5>, std::map<std::string, double>> rows;
  for (std::string line; std::getline(input, line);) {
    std::istringstream fields(line);
    std::array<std::string, 7> field;
    for (std::string& text : field) std::getline(fields, text, ',');
    rows[{field[0], field[1], field[2], field[3], field[4]}][field[5]] = std::stod(field[6]);
  }
  std::vector<Measured> shapes;
  for (const auto& [key, times] : rows) {
    const TunedGemm gemm{gemm_kind(key[0]), std::stoi(key[1]), std::stoi(key[2]), std::stoi(key[3]),
                         std::stoi(key[4])};
    Measured measured{.weight = weight};
    for (const GpuGemmPlan& plan : gemm.plans(kH100)) {
      measured.shape = plan.shape;
      if (const auto found = times.find(name_of(plan.config)); found != times.end()) {
        measured.timings.push_back({plan.config, found->second});
        measured.best = std::min(measured.best, found->second);
      }
    }
    if (!measured.timings.empty()) shapes.push_back(measured);
  }
  return shapes;
}

struct Score {
  double loss = 0;
  double mean_log_regret = 0;
  double worst_regret = 1;
  double mean_log_error = 0;
};

// The loss is mostly the regret of a choice made with some noise, which is smooth enough to descend, and
// partly the error of the predictions, so that they stay times.
Score score(const std::vector<Measured>& shapes, const Values& values) {
  constexpr double kNoise = 0.008;
  const auto constants = same_bits<CostConstants>(values);
  const auto count = static_cast<double>(shapes.size());
  Score total;
  std::vector<double> predicted;
  for (const Measured& measured : shapes) {
    predicted.clear();
    for (const Timing& timing : measured.timings) {
      predicted.push_back(estimate_microseconds(measured.shape, timing.config, kH100, constants));
    }
    const auto choice = std::ranges::min_element(predicted) - predicted.begin();
    double weights = 0;
    double regret = 0;
    double squared_error = 0;
    for (size_t i = 0; i < predicted.size(); ++i) {
      const double actual = measured.timings[i].microseconds;
      const double weight = std::exp((1 - predicted[i] / predicted[choice]) / kNoise);
      const double excess = actual / measured.best - 1;
      const double error = 2 * (predicted[i] - actual) / (std::abs(predicted[i]) + actual);
      weights += weight;
      regret += weight * (excess + 20 * excess * excess);
      squared_error += error * error;
    }
    const double chosen = measured.timings[choice].microseconds;
    total.loss +=
        (measured.weight * regret / weights + 2 * squared_error / static_cast<double>(predicted.size())) /
        count;
    total.mean_log_regret += std::log(chosen / measured.best) / count;
    total.worst_regret = std::max(total.worst_regret, chosen / measured.best);
    total.mean_log_error += std::abs(std::log(predicted[choice] / chosen)) / count;
  }
  return total;
}

// Random search, a few constants at a time. Steps multiply, so constants stay positive.
Values fit(const std::vector<Measured>& shapes, Values values, int rounds) {
  // The other families have fewer times, so their constants pay for straying from the dense one's.
  const double pull = shapes.at(0).shape.family == Family::kDense ? 0 : 1e-4;
  const auto loss_of = [&](const Values& trial) {
    const auto dense = same_bits<Values>(CostConstants{});
    double distance = 0;
    for (size_t i = 0; i < trial.size(); ++i) distance += std::pow(std::log(trial[i] / dense[i]), 2);
    return score(shapes, trial).loss + pull * distance;
  };
  std::mt19937 random(shapes.size());
  std::normal_distribution<double> normal;
  double loss = loss_of(values);
  for (int round = 0; round < rounds; ++round) {
    Values trial = values;
    const double step = std::pow(0.4, 1 + random() % 4);
    for (auto changes = 1 + random() % 3; changes > 0; --changes) {
      trial[random() % trial.size()] *= std::exp(step * normal(random));
    }
    if (const double trial_loss = loss_of(trial); trial_loss < loss) {
      loss = trial_loss;
      values = trial;
    }
  }
  return values;
}

void report(const char* label, const std::vector<Measured>& shapes, const Values& values) {
  const Score result = score(shapes, values);
  std::cerr << label << ": " << shapes.size() << " shapes, mean regret " << std::exp(result.mean_log_regret)
            << ", worst " << result.worst_regret << ", mean error " << std::expm1(result.mean_log_error)
            << '\n';
}

}  // namespace
}  // namespace ridgeline

int main(int argc, char** argv) {
  using namespace ridgeline;
  try {
    if (argc != 4) throw std::runtime_error("usage: ridgeline_fit ROUNDS COMMON.csv DRAWN.csv");
    const std::vector<Measured> common = read_timings(argv[2], 12);
    std::vector<Measured> fitted = common;
    std::vector<Measured> held_out;
    for (int index = 0; const Measured& measured : read_timings(argv[3], 1)) {
      (++index % 5 == 0 ? held_out : fitted).push_back(measured);
    }
    const Values values =
        fit(fitted, same_bits<Values>(fitted_constants(common.at(0).shape)), std::stoi(argv[1]));
    report("common", common, values);
    report("fitted", fitted, values);
    report("held out", held_out, values);
    std::cout.precision(4);
    for (const double value : values) std::cout << value << '\n';
  } catch (const std::exception& error) {
    std::cerr << "ridgeline_fit: " << error.what() << '\n';
    return 1;
  }
}
