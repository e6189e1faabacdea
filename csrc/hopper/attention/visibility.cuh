// Which tiles of the scores a block visits, and what is visible in each.
//
// A block owns 128 rows of the scores and walks along their columns. Rows are queries and columns
// keys, or the other way round if kTransposed. No list of tiles is stored: each warp reads the
// summaries of 32 tiles at a time, one for each lane, and all warps come to the same result.
#pragma once

#include <climits>

#include "launch.h"
#include "tensor_cores.cuh"

namespace te::attention {

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

template <class T>
__device__ T* At(const Strided<T>& array, int batch, int head, int third, int fourth) {
  const int64_t* step = array.strides;
  return array.data + batch * step[0] + head * step[1] + third * step[2] + fourth * step[3];
}

// A bit for each element that a thread holds of a result.
struct Bits {
  uint32_t rows[2] = {~0u, ~0u};

  __device__ bool operator[](int i) const { return rows[RowOf(i)] >> SlotOf(i) & 1; }
  __device__ void Keep(int i, bool kept) {
    if (!kept) rows[RowOf(i)] &= ~(1u << SlotOf(i));
  }
};

template <int kColumns, bool kTransposed>
class TileWalk {
 public:
  __device__ TileWalk(const AttentionArgs& args, int batch, int head, int first_row)
      : args_(args), batch_(batch), head_(head), first_row_(first_row) {
    base_ = max(first_row + Low(), 0) / kColumns * kColumns - 32 * kColumns;
  }

  // Moves to the next tile in which something may be visible. A whole warp calls it.
  __device__ bool Next() {
    pending_ &= pending_ - 1;
    while (!pending_) {
      base_ += 32 * kColumns;
      const int end = min(first_row_ + kAttentionTile + High(), Columns());
      if (base_ >= end) return false;
      const int own = base_ + threadIdx.x % 32 * kColumns;
      const int summary = own < end ? Summary(own) : 0;
      pending_ = __ballot_sync(kAllLanes, summary & kSomeVisible);
      mixed_ = __ballot_sync(kAllLanes, summary & kSomeHidden);
    }
    return true;
  }

  __device__ int column() const { return base_ + (__ffs(pending_) - 1) * kColumns; }

  // Whether the tile may hide something from a warp group. `row` is that group's first.
  __device__ bool Hides(int row) const {
    const int last = column() + kColumns - 1;
    return Mixed() || last >= Columns() || last > row + High() ||
           column() < row + kGroupRows - 1 + Low();
  }

  __device__ Bits Visible(int row) const {
    Bits bits;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int own = row + ThreadRow(r);
      bits.rows[r] = Before(min(own + High() + 1, Columns())) & ~Before(own + Low());
    }
    if (Mixed()) {
      for (int relation = 0; relation < args_.relations; ++relation) Relate(bits, relation, row);
      if (args_.mask.data) Read(bits, args_.mask, row);
    }
    return bits;
  }

  __device__ Bits Kept(int row) const {
    Bits bits;
    if (args_.kept.data) Read(bits, args_.kept, row);
    return bits;
  }

  // This thread's elements of the tile, in an array with a place for each score.
  template <class T>
  struct Elements {
    T* first;
    int pitch;

    __device__ T& operator[](int i) const {
      const int row = RowOf(i) * 8, column = i / 4 * 8 + i % 2;
      return kTransposed ? first[column * pitch + row] : (first + row * pitch)[column];
    }
  };

  template <class T>
  __device__ Elements<T> Own(const Strided<T>& array, int row) const {
    const int own = row + ThreadRow(0), other = column() + ThreadColumn(0);
    return {At(array, batch_, head_, kTransposed ? other : own, kTransposed ? own : other),
            static_cast<int>(array.strides[2])};
  }

 private:
  static constexpr int kSomeVisible = 1, kSomeHidden = 2;
  static constexpr int kQueries = kTransposed ? kColumns : kAttentionTile;
  static constexpr int kKeys = kTransposed ? kAttentionTile : kColumns;

  // A row sees the columns from itself plus Low() to itself plus High().
  __device__ int Low() const { return kTransposed ? args_.min_behind : -args_.max_behind; }
  __device__ int High() const { return kTransposed ? args_.max_behind : -args_.min_behind; }
  __device__ int Columns() const { return kTransposed ? args_.queries : args_.keys; }
  __device__ bool Mixed() const { return mixed_ & pending_ & -pending_; }

  __device__ int64_t Place(int relation, int tokens, int token) const {
    return int64_t(batch_ * args_.relations + relation) * tokens + token;
  }

  template <int kTokens>
  __device__ static int2 Range(const int2* granules) {
    int2 range = {INT_MAX, INT_MIN};
#pragma unroll
    for (int i = 0; i < kTokens / kGranule; ++i) {
      const int2 each = __ldg(granules + i);
      range = {min(range.x, each.x), max(range.y, each.y)};
    }
    return range;
  }

  // What the relations and the mask leave of the tile that starts at `column`.
  __device__ int Summary(int column) const {
    const int query = kTransposed ? column : first_row_, key = kTransposed ? first_row_ : column;
    int summary = args_.mask.data ? 0 : kSomeVisible;
    if (args_.mask.data) {
      for (int k = key / kGranule; k < (key + kKeys) / kGranule; ++k) {
        const uint8_t* granules = At(args_.mask_summary, batch_, head_, k, query / kGranule);
#pragma unroll
        for (int q = 0; q < kQueries / kGranule; ++q) summary |= __ldg(granules + q);
      }
    }
    for (int i = 0; i < args_.relations; ++i) {
      const int2 above = Range<kQueries>(args_.query_marks.ranges +
                                         Place(i, args_.padded_queries, query) / kGranule);
      const int2 below =
          Range<kKeys>(args_.key_marks.ranges + Place(i, args_.padded_keys, key) / kGranule);
      if (above.y < below.x) summary &= ~kSomeVisible;
      if (above.x < below.y) summary |= kSomeHidden;
    }
    return summary;
  }

  // The bits of this thread's columns that come before `end`.
  __device__ uint32_t Before(int end) const {
    const int inside = min(max(end - column(), 0), kColumns);
    const int count = inside / 8 * 2 + min(max(inside % 8 - ThreadColumn(0), 0), 2);
    return (1ull << count) - 1;
  }

  __device__ void Relate(Bits& bits, int relation, int row) const {
    const int32_t* queries = args_.query_marks.values + Place(relation, args_.padded_queries, 0);
    const int32_t* keys = args_.key_marks.values + Place(relation, args_.padded_keys, 0);
    const int32_t* rows = (kTransposed ? keys : queries) + row;
    const int32_t* columns = (kTransposed ? queries : keys) + column() + ThreadColumn(0);
    const int own[2] = {__ldg(rows + ThreadRow(0)), __ldg(rows + ThreadRow(1))};
#pragma unroll
    for (int first = 0; first < kColumns / 2; first += 4) {
      const int2 pair = __ldg(reinterpret_cast<const int2*>(columns + 2 * first));
#pragma unroll
      for (int i = first; i < first + 4; ++i) {
        const int other = i % 2 ? pair.y : pair.x;
        bits.Keep(i, kTransposed ? other >= own[RowOf(i)] : own[RowOf(i)] >= other);
      }
    }
  }

  __device__ void Read(Bits& bits, const Strided<const uint32_t>& words, int row) const {
    const int own = row + ThreadRow(0);
    if constexpr (kTransposed) {
      const uint32_t* queries =
          At(words, batch_, head_, own / kGranule, column() + ThreadColumn(0));
#pragma unroll
      for (int first = 0; first < kColumns / 2; first += 4) {
        const uint2 pair = __ldg(reinterpret_cast<const uint2*>(queries + 2 * first));
#pragma unroll
        for (int i = first; i < first + 4; ++i) {
          bits.Keep(i, (i % 2 ? pair.y : pair.x) & 1u << (own % kGranule + RowOf(i) * 8));
        }
      }
    } else {
      const uint32_t* query = At(words, batch_, head_, column() / kGranule, own);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        uint32_t found = 0;
#pragma unroll
        for (int word = 0; word < kColumns / kGranule; ++word) {
          // This thread has two bits of each byte. The product moves them all to the top byte.
          const uint32_t all = __ldg(query + word * words.strides[2] + r * 8);
          found |= (all >> ThreadColumn(0) & 0x03030303) * 0x01041040 >> 24 << word * 8;
        }
        bits.rows[r] &= found;
      }
    }
  }

  const AttentionArgs& args_;
  const int batch_, head_, first_row_;
  // The first column of the 32 tiles that the bits stand for. The lowest pending one is current.
  int base_;
  uint32_t pending_ = 0, mixed_ = 0;
};

}  // namespace te::attention
