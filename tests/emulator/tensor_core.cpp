// Emulates wgmma, including its matrix descriptors and the 128-byte swizzle.
#include "emulator/tensor_core.h"

#include <algorithm>
#include <cstring>

#include "core/narrow.h"
#include "emulator/copies.h"
#include "emulator/pending.h"
#include "emulator/proxies.h"

namespace ridgeline::emulator {
namespace {

constexpr int kMmaKBytes = 32;
constexpr int kRows = 16;  // Of one warp.
constexpr int kWidest = 256;
constexpr int kUnitBytes = 16;

using WarpMma = std::array<Mma, kLanes>;

float value_at(const std::byte* bytes, Dtype dtype) {
  static const auto fp8 = [] {
    std::array<float, 256> values;
    for (uint32_t code = 0; code < values.size(); ++code) values[code] = E4m3::upcast(code);
    return values;
  }();
  if (dtype == Dtype::kFloat8E4m3) return fp8[read_at<uint8_t>(bytes)];
  if (dtype == Dtype::kFloat32) return same_bits<float>(read_at<uint32_t>(bytes) & ~0x1fffU);
  return upcast(read_at<uint16_t>(bytes), dtype);
}

// Reads an operand from shared memory into values[k][row], from `first_row` on.
template <int kPitch>
void read_tile(const MmaOperand& operand, Dtype dtype, int first_row, int rows, float (*values)[kPitch]) {
  require(operand.descriptor >> 62 == 1, "only the 128-byte swizzle is emulated");
  const auto field = [&](int shift) {
    return static_cast<uint32_t>(operand.descriptor >> shift & 0x3fff) * 16;
  };
  const uint32_t start = in_block(field(0), place().rank);
  const int size = size_of(dtype);
  const int in_unit = kUnitBytes / size;
  const bool along_rows = operand.transposed;
  for (int i = 0; i < rows; i += along_rows ? in_unit : 1) {
    for (int k = 0; k < kMmaKBytes / size; k += along_rows ? 1 : in_unit) {
      const int row = first_row + i;
      const uint32_t offset = along_rows
                                  ? row / 64 * field(16) + k / 8 * field(32) + k % 8 * 128 + row % 64 * size
                                  : row / 8 * field(32) + row % 8 * 128 + k * size;
      const std::byte* unit = shared_at(swizzled(start + offset, 128), kUnitBytes);
      check_async_access(Access::kRead, unit);
      for (int j = 0; j < in_unit; ++j)
        (along_rows ? values[k][i + j] : values[k + j][i]) = value_at(unit + j * size, dtype);
    }
  }
}

void read_registers(const WarpMma& lanes, float (*values)[kRows]) {
  const int size = size_of(lanes[0].dtype);
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto* bytes = reinterpret_cast<const std::byte*>(lanes[lane].a.registers.data());
    for (int byte = 0; byte < kUnitBytes; byte += size) {
      values[(byte / 8 * kUnitBytes + lane % 4 * 4 + byte % 4) / size][lane / 4 + byte / 4 % 2 * 8] =
          value_at(bytes + byte, lanes[0].dtype);
    }
  }
}

void multiply(const WarpMma& lanes) {
  static float a[kMmaKBytes][kRows];
  static float b[kMmaKBytes][kWidest];
  const Mma& mma = lanes[0];
  if (mma.a.descriptor == 0) {
    read_registers(lanes, a);
  } else {
    read_tile(mma.a, mma.dtype, static_cast<int>(place().thread.x) / kLanes % 4 * kRows, kRows, a);
  }
  read_tile(mma.b, mma.dtype, 0, mma.width, b);
  for (int row = 0; row < kRows; ++row) {
    float products[kWidest] = {};
    for (int k = 0; k < kMmaKBytes / size_of(mma.dtype); ++k) {
      for (int column = 0; column < mma.width; ++column) products[column] += a[k][row] * b[k][column];
    }
    for (int column = 0; column < mma.width; ++column) {
      float& sum = lanes[row % 8 * 4 + column / 2 % 4].acc[column / 8 * 4 + row / 8 * 2 + column % 2];
      sum = products[column] + (mma.accumulates ? sum : 0.0F);
    }
  }
}

bool leads_warp() { return place().thread.x % kLanes == 0; }

Pending& mmas() {
  static PendingByThread all;
  return *all.own([](Pending& left) { require(left.empty(), "exited with products in flight"); });
}

}  // namespace

void issue_mma(const Mma& mma) {
  const LaneValues& issued = exchange("wgmma", reinterpret_cast<uintptr_t>(&mma));
  if (leads_warp()) {
    WarpMma lanes;
    std::ranges::transform(issued, lanes.begin(), [](uint64_t lane) { return *same_bits<const Mma*>(lane); });
    for (const Mma& lane : lanes) {
      require(lane.a.descriptor == mma.a.descriptor && lane.b.descriptor == mma.b.descriptor,
              "lanes give wgmma different descriptors");
    }
    mmas().add([lanes] { multiply(lanes); });
  }
  exchange("wgmma", 0);
}

void commit_mmas() {
  if (leads_warp()) mmas().commit();
}

void wait_for_mmas(size_t groups_still_pending) {
  exchange("wgmma.wait_group", 0);
  if (leads_warp()) mmas().finish_all_but(groups_still_pending);
  exchange("wgmma.wait_group", 0);
}

}  // namespace ridgeline::emulator
