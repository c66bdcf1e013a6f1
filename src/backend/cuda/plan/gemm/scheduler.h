// The tile scheduler of the dense GEMM. It hands tiles to persistent thread blocks. Kernels and host tests
// run this same code.
#pragma once

#include "core/arithmetic.h"
#include "core/matrix.h"

namespace ridgeline {

// Blocks of a cluster work on `rows` x `columns` neighbouring tiles, sharing their loads, and on `splits`
// parts of K. `rows` and `columns` are powers of two.
struct ClusterShape {
  int rows = 1;
  int columns = 1;
  int splits = 1;

  RL_HOST_DEVICE constexpr int tiles() const { return rows * columns; }
  RL_HOST_DEVICE constexpr int size() const { return tiles() * splits; }
  bool operator==(const ClusterShape&) const = default;
};

// A block's place in its cluster. Its rank is (split * columns + column) * rows + row.
struct ClusterPosition {
  int row;
  int column;
  int split;
};

struct WorkItem {
  int batch_outer;
  int batch_inner;
  // The tile's corner in the result, and how much of the tile lies inside. A tile that only fills up its
  // cluster has no valid rows or no valid columns (the count may be negative).
  int row;
  int column;
  int valid_rows;
  int valid_columns;
  // The range of K, in stages. It is never empty.
  int k_begin;
  int k_end;

  // The remaining fields are for grouped GEMMs.
  int scale_shift = 0;  // From a row of A to the row of its scales.
  bool gathered = false;
  const int* sources = nullptr;  // If `gathered`, the row of A that each of the tile's rows comes from.

  RL_HOST_DEVICE BatchIndex batch() const { return {batch_outer, batch_inner}; }
  // The row of A that this row of the tile comes from.
  RL_HOST_DEVICE int source_of(int in_tile) const {
    if (!gathered) return row + in_tile;
    return in_tile < valid_rows ? sources[in_tile] : 0;
  }
};

// A GEMM's size, and the share of it that one tile covers.
struct TileGrid {
  int m;
  int n;
  int k_stages;
  int batch_outer;
  int batch_inner;
  int tile_rows;
  int tile_columns;
};

// A step is one tile for each block of a cluster.
struct ClusterCounts {
  int rows;
  int columns;
  int steps;
};

constexpr ClusterCounts count_clusters(const TileGrid& grid, ClusterShape cluster) {
  const int rows = ceil_div(grid.m, grid.tile_rows * cluster.rows);
  const int columns = ceil_div(grid.n, grid.tile_columns * cluster.columns);
  return {rows, columns, rows * columns * grid.batch_outer * grid.batch_inner};
}

class DenseScheduler {
 public:
  DenseScheduler() = default;

  // Clusters sweep bands of `band_height` cluster rows, column by column, so that the tiles in flight form a
  // compact patch whose operands stay in L2.
  DenseScheduler(const TileGrid& grid, ClusterShape cluster, int band_height)
      : grid_(grid),
        cluster_(cluster),
        cluster_rows_(cluster.rows),
        cluster_columns_(cluster.columns),
        splits_(cluster.splits),
        batch_inner_(grid.batch_inner),
        band_height_(band_height) {
    const auto [rows, columns, steps] = count_clusters(grid, cluster);
    matrix_steps_ = FastDivisor(rows * columns);
    band_steps_ = FastDivisor(band_height * columns);
    full_bands_ = rows / band_height;
    last_band_height_ = FastDivisor(rows % band_height == 0 ? band_height : rows % band_height);
    step_count_ = steps;
  }

  // Cluster c of n takes steps c, c + n, ...
  RL_HOST_DEVICE int step_count() const { return step_count_; }
  RL_HOST_DEVICE ClusterShape cluster() const { return cluster_; }
  RL_HOST_DEVICE FastDivisor splits() const { return splits_; }

  RL_HOST_DEVICE ClusterPosition position_of(int rank) const {
    const auto [rest, row] = cluster_rows_.divide(rank);
    const auto [split, column] = cluster_columns_.divide(rest);
    return {row, column, split};
  }

  RL_HOST_DEVICE int first_stage_of(int split) const {
    return splits_.divide(grid_.k_stages * split).quotient;
  }

  RL_HOST_DEVICE WorkItem work_at(int step, ClusterPosition position) const {
    const auto [batch, in_matrix] = matrix_steps_.divide(step);
    const auto [outer, inner] = batch_inner_.divide(batch);
    const auto [band, in_band] = band_steps_.divide(in_matrix);
    const auto [cluster_column, in_column] =
        band < full_bands_ ? band_height_.divide(in_band) : last_band_height_.divide(in_band);
    const int cluster_row = band * band_height_.divisor() + in_column;
    const int row = (cluster_row * cluster_.rows + position.row) * grid_.tile_rows;
    const int column = (cluster_column * cluster_.columns + position.column) * grid_.tile_columns;
    return {.batch_outer = outer,
            .batch_inner = inner,
            .row = row,
            .column = column,
            .valid_rows = grid_.m - row < grid_.tile_rows ? grid_.m - row : grid_.tile_rows,
            .valid_columns = grid_.n - column < grid_.tile_columns ? grid_.n - column : grid_.tile_columns,
            .k_begin = first_stage_of(position.split),
            .k_end = first_stage_of(position.split + 1)};
  }

 private:
  TileGrid grid_{};
  ClusterShape cluster_;
  FastDivisor cluster_rows_;
  FastDivisor cluster_columns_;
  FastDivisor splits_;
  FastDivisor batch_inner_;
  FastDivisor band_height_;
  FastDivisor last_band_height_;
  FastDivisor band_steps_;
  FastDivisor matrix_steps_;
  int full_bands_ = 0;
  int step_count_ = 0;
};

}  // namespace ridgeline
