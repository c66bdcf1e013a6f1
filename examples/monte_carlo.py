"""Prices a European call over 50,000 paths of 252 steps, and checks it against Black and Scholes.

Every device samples the same paths. `--device cuda` needs PyTorch; the CPU needs only NumPy.
"""

import argparse
import math
import sys
import time
from statistics import NormalDist
from typing import Any

import numpy as np

import ridgeline as rl

SPOT, STRIKE, RATE, VOLATILITY, YEARS = 100.0, 105.0, 0.05, 0.2, 1.0
STEPS = 252


def black_scholes() -> float:
    spread = VOLATILITY * math.sqrt(YEARS)
    upper = (math.log(SPOT / STRIKE) + RATE * YEARS) / spread + spread / 2
    below = NormalDist().cdf
    return SPOT * below(upper) - STRIKE * math.exp(-RATE * YEARS) * below(upper - spread)


def monte_carlo(key: rl.random.Key, paths: int, framework: Any) -> tuple[float, float]:
    """Returns the price and its standard error."""
    shocks = rl.random.normal(key, (paths, STEPS))
    drift = (RATE - VOLATILITY**2 / 2) * YEARS
    final = SPOT * framework.exp(drift + VOLATILITY * math.sqrt(YEARS / STEPS) * rl.sum(shocks, 1))
    payoffs = math.exp(-RATE * YEARS) * (final - STRIKE).clip(min=0)
    price = float(rl.sum(payoffs)) / paths
    return price, math.sqrt(float(rl.sum((payoffs - price) ** 2)) / (paths - 1) / paths)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--impl", default="threefry", choices=["threefry", "threefry_legacy", "philox"])
    parser.add_argument("--seed", type=int, default=42)
    arguments = parser.parse_args()

    framework: Any = np
    if arguments.device != "cpu":
        import torch

        framework = torch
    key = rl.random.key(arguments.seed, arguments.impl, like=framework.empty(0, device=arguments.device))
    start = time.perf_counter()
    price, error = monte_carlo(key, 50_000, framework)
    print(f"Monte Carlo:   {price:.4f} +- {error:.4f}, in {1e3 * (time.perf_counter() - start):.1f} ms")
    print(f"Black-Scholes: {black_scholes():.4f}")
    return 0 if abs(price - black_scholes()) < 4 * error else 1


if __name__ == "__main__":
    sys.exit(main())
