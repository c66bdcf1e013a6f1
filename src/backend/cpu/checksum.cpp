#include "backend/cpu/checksum.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "backend/cpu/thread_pool.h"
#include "core/arithmetic.h"

namespace ridgeline::cpu {
namespace {

constexpr int64_t kTaskWords = 16384;

// For each position, this is a bijection of the word.
uint64_t mixed(uint64_t word, int64_t position) {
  word += static_cast<uint64_t>(position) * 0x9e3779b97f4a7c15;
  word = (word ^ (word >> 32)) * 0xd6e8feb86659fd93;
  word = (word ^ (word >> 32)) * 0xd6e8feb86659fd93;
  return word ^ (word >> 32);
}

}  // namespace

uint64_t checksum(std::span<const std::byte> bytes) {
  const auto words = static_cast<int64_t>(bytes.size() / sizeof(uint64_t));
  uint64_t tail = 0;
  std::ranges::copy(bytes.last(bytes.size() % sizeof tail), reinterpret_cast<std::byte*>(&tail));
  std::atomic<uint64_t> total = mixed(tail, words);
  parallel_for(ceil_div(words, kTaskWords), available_threads(), [&](int64_t task) {
    uint64_t sum = 0;
    for (int64_t i = task * kTaskWords; i < std::min(words, (task + 1) * kTaskWords); ++i) {
      uint64_t word = 0;
      std::memcpy(&word, bytes.data() + i * sizeof word, sizeof word);
      sum += mixed(word, i);
    }
    total += sum;
  });
  return total;
}

}  // namespace ridgeline::cpu
