// The problem that rope and rope_and_cache are lowered to.
#pragma once

#include "core/indices.h"
#include "problem/attention/paging.h"
#include "problem/rope/head.h"

namespace ridgeline {

// The heads of one of q, k and v. A row of a matrix is a head, and the outer batch index is its token. In a
// cache, the outer index is the page, and the inner one the place in it.
struct HeadArray {
  int heads = 0;
  int columns = 0;
  bool turns = false;
  bool is_cached = false;
  Matrix x;
  Matrix out;
  Matrix norm;
};

struct RopeProblem {
  int64_t tokens = 0;
  Rotation rotation;
  HeadArray arrays[3];
  Matrix cos;  // The tables are laid out like x.
  Matrix sin;
  Indices positions;  // Each token's place in the tables. If they are absent, it is the token's own number.
  int64_t table_length = 0;
  Indices slots;
  int64_t page_size = 1;
  int64_t slot_count = 0;
  // In place of `slots`: each token is the last of a sequence, which has room for `capacity` keys.
  Paging paging;
  int capacity = 0;
  // Whether one norm spans all the heads of a token. Its weight then has a row for each head.
  bool norms_tokens = false;

  RL_HOST_DEVICE int64_t slot_of(int64_t token) const {
    if (!paging.present()) return slots[token];
    const int length = clamped_index(paging.lengths[token], capacity);
    if (length == 0) return -1;
    const auto [page, row] = paging.place_of(static_cast<int>(token), length - 1);
    return page * page_size + row;
  }

  RL_HOST_DEVICE int heads() const { return arrays[0].heads + arrays[1].heads + arrays[2].heads; }

  // Positions are clamped. A head whose slot is out of range has no `out`.
  RL_HOST_DEVICE Head head(int64_t token, int index) const {
    const int which = index < arrays[0].heads ? 0 : (index < arrays[0].heads + arrays[1].heads ? 1 : 2);
    const HeadArray& array = arrays[which];
    index -= (which > 0 ? arrays[0].heads : 0) + (which > 1 ? arrays[1].heads : 0);
    const auto row_of = [&](const Matrix& matrix, BatchIndex batch) {
      return Matrix{matrix.address(batch, index, 0), matrix.dtype, 0, matrix.column_stride};
    };
    const int turned = array.turns ? rotation.turned : 0;
    Head head{.x = row_of(array.x, {token}), .norm = array.norm, .columns = array.columns, .turned = turned};
    if (turned > 0) {
      const int64_t position =
          positions.present() ? larger<int64_t>(smaller(positions[token], table_length - 1), 0) : token;
      head.cos = row_of(cos, {position});
      head.sin = row_of(sin, {position});
    }
    const int64_t slot = array.is_cached ? slot_of(token) : 0;
    if (!array.is_cached) {
      head.out = row_of(array.out, {token});
    } else if (slot >= 0 && slot < slot_count) {
      head.out = row_of(array.out, {slot / page_size, slot % page_size});
    }
    return head;
  }
};

template <class Visit>
void for_each_address(RopeProblem& problem, Visit&& visit) {
  auto& [tokens, rotation, arrays, cos, sin, positions, table_length, slots, page_size, slot_count, paging,
         capacity, norms_tokens] = problem;
  for (auto& [heads, columns, turns, is_cached, x, out, norm] : arrays) {
    for (Matrix* matrix : {&x, &out, &norm}) visit(matrix->data);
  }
  for (std::byte** address :
       {&cos.data, &sin.data, &positions.data, &slots.data, &paging.table.data, &paging.lengths.data})
    visit(*address);
}

}  // namespace ridgeline
