// Adds a tile of the bias. Where its shape allows, the producer *stages* the tile in the ring.
// Otherwise each thread reads its own entries, and waits for them.
#pragma once

#include "cuda/attention/masks.cuh"
#include "cuda/attention/ring.cuh"

namespace jax_softmax::cuda::attention {

// The bias of one group, for blocks of kRows rows.
template <class C, int kRows>
class BiasTiles {
  using P = typename C::Products;
  using T = typename C::T;
  static constexpr bool kTransposed = C::kIsTransposed;
  static constexpr int kColumns = C::kColumns;
  static constexpr int kQueries = kTransposed ? kColumns : kRows;
  static constexpr int kKeys = kTransposed ? kRows : kColumns;
  using Staged = SharedTile<kQueries, 2 * kKeys>;  // A float32 counts as two entries.

 public:
  static constexpr int kSlotBytes = C::kStagesBias ? Staged::kBytes : 0;

  struct Source {
    typename P::Source array;
    int bytes = 0;  // Of a staged tile, or 0.

    cudaError_t describe(const Bias& bias) {
      const int words = bias.is_float32 ? 2 : 1;
      const bool has_aligned_rows = bias.queries > 1 && bias.keys * words % kDepthStep == 0;
      if (!C::kStagesBias || !bias.data || !has_aligned_rows) return cudaSuccess;
      bytes = Staged::kBytes / 2 * words;
      const Tokens rows{const_cast<void*>(bias.data), kDTypeOf<T>, bias.queries, 1,
                        bias.keys * words};
      return P::describe(array, rows, bias.matrices, kQueries);
    }
  };

  __device__ __forceinline__ BiasTiles(const Inputs& in, const Source& source, int group)
      : bias_(in.bias),
        source_(source),
        first_matrix_(exists() ? in.bias.heads.groups.offset(group) : 0) {}

  __device__ __forceinline__ bool exists() const { return C::kHasOptions && bias_.data; }
  __device__ __forceinline__ int staged_bytes() const { return C::kStagesBias ? source_.bytes : 0; }

  __device__ __forceinline__ void stage(uint32_t to, int member, int query, int key,
                                        Barrier barrier) const {
    if constexpr (C::kStagesBias) {
      using Panel = SharedTile<kQueries, kPanelDepth>;
      const int first_entry = bias_.is_float32 ? 2 * key : key;
      for (int panel = 0; panel * Panel::kBytes < source_.bytes; ++panel) {
        P::copy_tile(Panel{to + panel * Panel::kBytes}, source_.array, matrix_of(member), query, 0,
                     barrier, first_entry + panel * kPanelDepth);
      }
    }
  }

  __device__ __forceinline__ void add(Fragment<kColumns>& tile, uint32_t staged,
                                      const OwnRows& rows, int first_column,
                                      const Bits<kColumns>& kept) const {
    if (!exists()) return;
    const auto with = [&](auto entry) {
      using Entry = decltype(entry);
      if (staged_bytes()) return add_staged<Entry>(tile, Staged{staged});
      add_from_memory<Entry>(tile, rows, first_column, kept);
    };
    bias_.is_float32 ? with(float{}) : with(T{});
  }

 private:
  __device__ __forceinline__ int matrix_of(int member) const {
    return first_matrix_ + member * bias_.heads.member_stride;
  }

  template <class Entry>
  static __device__ __forceinline__ void add_staged(Fragment<kColumns>& tile, Staged staged) {
    const auto address = [&](int query, int key) {
      const unsigned byte = key * sizeof(Entry);
      return staged.chunk(query, byte / kChunkBytes) + byte % kChunkBytes;
    };
    const int first_row = own_row(0, kRows / kTeamRows);
    tile.each([&](float& entry, int row, int column) {
      if constexpr (kTransposed) {  // Eight rows on, the chunks are permuted alike.
        const uint32_t first = address(own_column() + column % 8, first_row + 8 * row);
        entry += static_cast<float>(*in_shared<Entry>(first + column / 8 * 8 * kPanelRowBytes));
      } else if (column % 2 == 0) {
        struct alignas(2 * sizeof(Entry)) Pair {
          Entry low, high;
        };
        const Pair pair =
            *in_shared<Pair>(address(first_row, own_column() + column) + 8 * row * kPanelRowBytes);
        entry += static_cast<float>(pair.low);
        tile.at(row, column + 1) += static_cast<float>(pair.high);
      }
    });
  }

  // Only kept entries are read, so none outside the array is.
  template <class Entry>
  __device__ __forceinline__ void add_from_memory(Fragment<kColumns>& tile, const OwnRows& rows,
                                                  int first_column,
                                                  const Bits<kColumns>& kept) const {
    const int query_stride = bias_.queries > 1 ? bias_.keys : 0, key_stride = bias_.keys > 1;
    const int64_t row_stride = kTransposed ? key_stride : query_stride;
    int stride = kTransposed ? query_stride : key_stride;
    asm volatile("" : "+r"(stride));  // Or each entry's offset would hold a register all along.
    const Entry* first[2];
    for_each_index<2>([&](int row) {
      first[row] = static_cast<const Entry*>(bias_.data) +
                   int64_t{matrix_of(rows.member[row])} * bias_.queries * bias_.keys +
                   rows.index[row] * row_stride + int64_t{first_column + own_column()} * stride;
    });
    tile.each([&](float& entry, int row, int column) {
      const Entry* at = first[row] + int64_t{column} * stride;
      entry += static_cast<float>(kept.has(row, column) ? __ldg(at) : Entry{});
    });
  }

  const Bias& bias_;
  const Source& source_;
  int first_matrix_;
};

}  // namespace jax_softmax::cuda::attention
