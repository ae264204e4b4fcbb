// Which scores are kept: whole tiles for the producer, and single entries for the teams.
#pragma once

#include "cuda/attention/tile.cuh"

namespace jax_softmax::cuda::attention {

struct Range {
  int begin, end;
};

// What `causal`, `window` and `lengths` keep: the entries before `rows` and `columns` whose column
// less their row is from `lowest` to `highest`.
struct Band {
  int rows, columns, lowest, highest;

  __device__ __forceinline__ Band transposed() const { return {columns, rows, -highest, -lowest}; }

  // The columns that any of these rows keeps.
  __device__ __forceinline__ Range reach(Range some) const {
    const int end = min(some.end, rows);
    if (some.begin >= end) return {0, 0};
    return {max(some.begin + lowest, 0), min(end + highest, columns)};
  }
  __device__ __forceinline__ bool keeps_all(Range some, Range of) const {
    return some.end <= rows && of.end <= columns && of.begin - (some.end - 1) >= lowest &&
           of.end - 1 - some.begin <= highest;
  }
};

__device__ __forceinline__ Band band_of(const Inputs& in, int group) {
  const int queries = in.query.tokens, keys = in.key.tokens;
  const int64_t offset = in.query_offset.at(group, 0, 0);
  const auto clamped = [&](int64_t ahead) {
    return static_cast<int>(min(max(ahead, int64_t{-queries}), int64_t{keys}));
  };
  return {queries, min(max(in.lengths.at(group, 0, keys), 0), keys),
          in.left < 0 ? -queries : clamped(offset - in.left),
          in.right < 0 ? keys : clamped(offset + in.right)};
}

__device__ __forceinline__ uint32_t word_at(const WordMatrices& matrices, int matrix, int line,
                                            int column) {
  const int64_t lines_before = int64_t{matrix} * matrices.lines + min(line, matrices.lines - 1);
  return __ldg(matrices.data + lines_before * matrices.columns + min(column, matrices.columns - 1));
}

// A thread's two rows of a tile. One that the array lacks repeats its last.
struct OwnRows {
  int index[2], member[2];
};

// A bit for each of a thread's entries in a tile.
template <int kColumns>
struct Bits {
  static constexpr int kWords = ceil_div(kColumns, kWordBits);
  uint32_t words[2][kWords];  // Of whole rows.

  // `word_of(row, column)` has the bits of the 32 columns from there.
  template <class WordOf>
  __device__ __forceinline__ void set(WordOf word_of) {
    for_each_index<2 * kWords>(
        [&](int i) { words[i % 2][i / 2] = word_of(i % 2, i / 2 * kWordBits); });
  }
  __device__ __forceinline__ uint32_t word(int row, int column) const {
    return words[row][column / kWordBits];
  }
  // For a column that Fragment::each gives.
  __device__ __forceinline__ bool has(int row, int column) const {
    return word(row, column) >> own_column() & 1u << column % kWordBits;
  }
  __device__ __forceinline__ bool has_any(int row) const {
    uint32_t any = 0;
    for_each_index<kWords>([&](int i) { any |= words[row][i]; });
    return any;
  }
  __device__ __forceinline__ void replace_others(Fragment<kColumns>& fragment, float by) const {
    fragment.each(
        [&](float& entry, int row, int column) { entry = has(row, column) ? entry : by; });
  }
};

__device__ __forceinline__ uint32_t bits_below(int count) {
  return __funnelshift_lc(~0u, 0, max(count, 0));
}

enum class Kept { kNone, kSome, kAll };

// The masks of one group.
template <class C>
class Masks {
  static constexpr bool kTransposed = C::kIsTransposed;
  static constexpr int kColumns = C::kColumns;

 public:
  __device__ __forceinline__ Masks(const Inputs& in, int group)
      : band(kTransposed ? band_of(in, group).transposed() : band_of(in, group)),
        in_(in),
        first_where_(in.where.bits.data ? in.where.heads.groups.offset(group) : 0),
        first_dropout_(has_dropout() ? in.dropout.heads.groups.offset(group) : 0) {}

  const Band band;

  // `rows` must exist, and `columns` may run past the array's.
  __device__ __forceinline__ Kept of_tile(Range members, Range rows, Range columns) const {
    const Range reach = band.reach(rows);
    if (max(reach.begin, columns.begin) >= min(reach.end, columns.end)) return Kept::kNone;
    const uint32_t marks =
        kTransposed ? marks_of(members, columns, rows) : marks_of(members, rows, columns);
    if (!(marks & kKeepsSome)) return Kept::kNone;
    return marks & kMasksSome || !band.keeps_all(rows, columns) ? Kept::kSome : Kept::kAll;
  }

  __device__ __forceinline__ Bits<kColumns> kept(const OwnRows& rows, int first_column,
                                                 bool is_mixed) const {
    Bits<kColumns> bits;
    bits.set([](int, int) { return ~0u; });
    if (!is_mixed) return bits;
    if (in_.where.bits.data) bits = read(in_.where, first_where_, rows, first_column);
    bits.set([&](int row, int column) {
      const Range reach = band.reach({rows.index[row], rows.index[row] + 1});
      const int from = first_column + column;
      return bits.word(row, column) & bits_below(max(reach.end, 0) - from) &
             ~bits_below(reach.begin - from);
    });
    return bits;
  }

  __device__ __forceinline__ bool has_dropout() const {
    return C::kHasOptions && in_.dropout.bits.data;
  }

  __device__ __forceinline__ Bits<kColumns> undropped(const OwnRows& rows, int first_column) const {
    return read(in_.dropout, first_dropout_, rows, first_column);
  }

 private:
  __device__ __forceinline__ uint32_t marks_of(Range members, Range queries, Range keys) const {
    const PackedMask& where = in_.where;
    if (!where.marks.data) return kKeepsSome;
    uint32_t marks = 0;
    const int stride = where.heads.member_stride;
#pragma unroll 1
    for (int member = members.begin; member < (stride ? members.end : members.begin + 1);
         ++member) {
#pragma unroll 1
      for (int line = queries.begin / kMarkedSide; line * kMarkedSide < queries.end; ++line) {
        // No tile spans more than two marks' keys.
        for (const int key : {keys.begin, keys.end - 1}) {
          marks |= word_at(where.marks, first_where_ + member * stride, line, key / kMarkedSide);
        }
      }
    }
    return marks;
  }

  static __device__ __forceinline__ Bits<kColumns> read(const PackedMask& mask, int first_matrix,
                                                        const OwnRows& rows, int first_column) {
    Bits<kColumns> bits;
    bits.set([&](int row, int column) {
      const int matrix = first_matrix + rows.member[row] * mask.heads.member_stride;
      const uint32_t word = word_at(kTransposed ? mask.transposed : mask.bits, matrix,
                                    (first_column + column) / kWordBits, rows.index[row]);
      return kColumns < kWordBits ? word >> first_column % kWordBits : word;
    });
    return bits;
  }

  const Inputs& in_;
  int first_where_, first_dropout_;  // The matrices of the group's first member.
};

// The producer's warp asks `kept_of` about 32 numbers at a time, from `first` up to `end` in steps
// of `step`. It then calls `visit(number, is_mixed)` for each that keeps anything, in order.
template <class KeptOf, class Visit>
__device__ __forceinline__ void for_each_kept(int first, int end, int step, KeptOf kept_of,
                                              Visit visit) {
#pragma unroll 1
  for (; first < end; first += 32 * step) {
    const Kept kept = lane() * step < end - first ? kept_of(first + lane() * step) : Kept::kNone;
    const unsigned mixed = __ballot_sync(kAllLanes, kept == Kept::kSome);
#pragma unroll 1
    for (unsigned left = __ballot_sync(kAllLanes, kept != Kept::kNone); left; left &= left - 1) {
      const int place = __ffs(left) - 1;
      visit(first + place * step, mixed >> place & 1);
    }
  }
}

// Calls `visit(first column, is_mixed)` for the tiles that these rows need. A piece takes every
// `pieces`-th, which shares any kept stretch out evenly. Masked tiles are needed too where
// `weighs_fill(first column)`, which is asked only if `may_weigh_fill`.
template <class C, class WeighsFill, class Visit>
__device__ __forceinline__ void for_each_tile(const Inputs& in, const Masks<C>& masks,
                                              Range members, Range rows, int piece, int pieces,
                                              bool may_weigh_fill, WeighsFill weighs_fill,
                                              Visit visit) {
  constexpr int kColumns = C::kColumns;
  const Range all{0, C::kIsTransposed ? in.query.tokens : in.key.tokens};
  const Range reach = may_weigh_fill ? all : masks.band.reach(rows);
  const auto kept_of = [&](int tile) {
    const int column = tile * kColumns;
    const Kept kept = masks.of_tile(members, rows, {column, column + kColumns});
    return kept == Kept::kNone && may_weigh_fill && weighs_fill(column) ? Kept::kSome : kept;
  };
  for_each_kept(reach.begin / kColumns + piece, ceil_div(max(reach.end, 0), kColumns), pieces,
                kept_of, [&](int tile, bool is_mixed) { visit(tile * kColumns, is_mixed); });
}

}  // namespace jax_softmax::cuda::attention
