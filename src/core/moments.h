// Welford statistics: the mean and variance of a set, merged from those of its parts. No large second
// moments are subtracted, so a mean far from zero costs no accuracy.
#pragma once

#include <cmath>

#include "core/host_device.h"

namespace ridgeline {

template <class Real>
struct Moments {
  Real count;
  Real mean;
  Real squares;  // The sum of the squared distances from the mean.

  // Merges by Chan, Golub and LeVeque's parallel formula. Either part may be empty.
  RL_HOST_DEVICE void add(const Moments& other) {
    if (other.count == 0) return;
    const Real share = other.count / (count + other.count);
    const Real distance = other.mean - mean;
    mean += distance * share;
    squares += other.squares + distance * (count * share) * distance;
    count += other.count;
  }

  RL_HOST_DEVICE float inverse_deviation(float epsilon) const {
    return 1.0F / sqrtf(static_cast<float>(squares / count) + epsilon);
  }
};

}  // namespace ridgeline
