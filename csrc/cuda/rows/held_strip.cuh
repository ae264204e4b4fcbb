// A strip that stays in shared memory between the two passes, in slots that no other thread
// touches.
//
// Its packs are aligned in memory even where the tile's lines are not. A line then starts `skew`
// entries into its first pack. The plan makes blockDim.y lines a whole number of packs, so all of a
// thread's lines have the same skew.
#pragma once

#include "cuda/rows/strip.cuh"

namespace jax_softmax::cuda {

// Copies a pack's entries from `begin` up to `end`, and puts `filler` in place of the others.
template <class Format>
__device__ __noinline__ void copy_entries(char* to, const char* from, int begin, int end,
                                          float filler) {
  constexpr DType kType = Format::dtype({});
  float entries[Format::kPack];
  for_each_index<Format::kPack>([&](int i) {
    entries[i] = filler;
    if (i >= begin && i < end)
      decode<1>(load_bits<1>(from + i * size_of(kType), kType), kType, entries + i);
  });
  *reinterpret_cast<uint4*>(to) = encode<Format::kPack>(entries, kType);
}

template <class Op, class Format>
class HeldStrip : Strip<Op, Format> {
 public:
  using S = SummaryOf<Op>;
  using Base = Strip<Op, Format>;
  static constexpr int N = Format::kPack;

  __device__ __forceinline__ HeldStrip(const Rows& rows, const TileGeometry& geometry,
                                       const TilePlace& tile)
      : HeldStrip(rows, geometry, tile,
                  (tile.outer * rows.width + tile.first_line) * rows.inner + tile.first_across) {}

  // Entries from the start of a line to that of this thread's pack. The first may be negative.
  __device__ int across() const { return across_; }

  // A pack that is only partly in the tile is copied whole, unless the array ends within it.
  __device__ __forceinline__ void start_fill() {
    const Rows& rows = shared_.rows;
    const char* end = static_cast<char*>(rows.inputs[0].data) + rows.count() * rows.width * kSize;
    int whole_lines = this->lines_;
    while (whole_lines > 0 && this->place(whole_lines - 1).inputs[0] + kPackBytes > end) {
      --whole_lines;
    }
    int line = threadIdx.y;
    auto from = this->place(line).template pinned<false>(), to = slot(line).template pinned<true>();
    const int64_t step = blockDim.y * this->line_step_;
#pragma unroll 1
    for (; line < whole_lines; line += blockDim.y) {
      to.start_fill(from);
      from.advance(step);
      to.advance(blockDim.y * blockDim.x * N);
    }
    last_line_ = line < this->lines_ ? line : line - blockDim.y;
    if (line < this->lines_) copy_between(to, from, 0, (end - from.inputs[0]) / kSize);
  }

  __device__ __forceinline__ void prefetch() const {
    for_each_line<4>([&](int line) { this->place(line).prefetch(Batch<N>{0}, 1); });
  }

  // The maxima get their own pass: an online step would cost every entry a second exponential.
  __device__ __forceinline__ void summarise(S (&summaries)[N]) const {
    for_each_index<N>([&](int i) { summaries[i] = S::empty(); });
    wait_for_copies();
    trim_run();
    if constexpr (Op::kMaxima > 0) find_maxima(summaries);
    for_each_held_entry([&](int i, Pack<Op, 1>& entry) { entry.add_to(summaries[i], {}); });
  }

  __device__ __forceinline__ void write(const Finisher<Op> (&finishers)[N]) const {
    if (own_begin_ >= N || own_end_ <= 0) return;
    char* to = this->place(threadIdx.y).outputs[0];
    int begin = (own_begin_ - threadIdx.y * advance_) * kSize;
    const int own_bytes = (own_end_ - own_begin_) * kSize;
    for_each_line<kUnroll>([&](int line) {
      float results[N];
      this->finish_line(bits_of(line), line, [&](int) { return row_; }, finishers, results);
      store_between(to, encode<N>(results, Format::dtype({})), kSize, begin, begin + own_bytes);
      to += blockDim.y * this->line_step_ * kSize;
      begin -= blockDim.y * advance_ * kSize;
    });
  }

 private:
  static_assert(!kHasRowData<Op, Format>);
  static constexpr int kSize = size_of(Format::dtype({})), kUnroll = N == 8 ? 1 : 2;

  // `origin` counts the entries before the part.
  __device__ __forceinline__ HeldStrip(const Rows& rows, const TileGeometry& geometry,
                                       const TilePlace& tile, int64_t origin)
      : HeldStrip(
            rows, geometry, tile, origin,
            threadIdx.x * N -
                (static_cast<unsigned>(origin + threadIdx.y * geometry.line_step) & (N - 1))) {}

  __device__ __forceinline__ HeldStrip(const Rows& rows, const TileGeometry& geometry,
                                       const TilePlace& tile, int64_t origin, int across)
      : Base(Streams<Op, Format>::at(rows, 0) + (origin + across), geometry.line_step,
             geometry.lines_with_pack(tile, across)),
        row_(rows, 0),
        shared_(Streams<Op, Format>::in_shared_memory(rows, geometry.layout) + threadIdx.x * N),
        across_(across),
        advance_(geometry.is_one_run ? geometry.line_step : 0),
        own_begin_(-across),
        own_end_(tile.rows * (geometry.is_one_run ? tile.lines : 1) - across) {
    // Tiles that overlap meet at the edge of a pack.
    if (geometry.tile_step == geometry.tile_rows) return;
    if (tile.first_across > 0) own_begin_ = threadIdx.x == 0 ? N : 0;
    if (tile.first_across + tile.rows < rows.inner)
      own_end_ = threadIdx.x == blockDim.x - 1 ? 0 : N;
  }

  static __device__ __forceinline__ void copy_between(const Streams<Op, Format>& to,
                                                      const Streams<Op, Format>& from, int begin,
                                                      int end) {
    for_each_index<kInputCount<Op>>([&](int i) {
      copy_entries<Format>(to.inputs[i], from.inputs[i], begin, end, neutral_input<Op>(i));
    });
  }

  // What a pack holds of other tiles goes into summaries that nobody reads. But in one run every
  // summary is read, so the entries before and after the run must count for nothing.
  __device__ __forceinline__ void trim_run() const {
    if (!advance_ || last_line_ < 0) return;
    if (threadIdx.y == 0 && own_begin_ > 0) copy_between(slot(0), slot(0), own_begin_, N);
    if (const int end = own_end_ - last_line_ * advance_; end < N) {
      copy_between(slot(last_line_), slot(last_line_), 0, end);
    }
  }

  __device__ __forceinline__ Streams<Op, Format> slot(int line) const {
    return shared_ + line * blockDim.x * N;
  }
  __device__ __forceinline__ InputBits<1> bits_of(int line) const {
    InputBits<1> bits;
    slot(line).load(Batch<N>{0}, 1, bits);
    return bits;
  }

  __device__ __forceinline__ void find_maxima(S (&summaries)[N]) const {
    if constexpr (Format::kHasPlainPairs) {
      const DType dtype = Format::dtype({});
      uint4 pairs{kNoPair, kNoPair, kNoPair, kNoPair};
      for_each_line<4>([&](int line) {
        const uint4 bits = bits_of(line).of[0][0];
        pairs = {larger_pair(pairs.x, bits.x, dtype), larger_pair(pairs.y, bits.y, dtype),
                 larger_pair(pairs.z, bits.z, dtype), larger_pair(pairs.w, bits.w, dtype)};
      });
      float maxima[N];
      decode<N>(pairs, dtype, maxima);
      for_each_index<N>([&](int i) { summaries[i].cover(maxima[i], 0); });
    } else {
      for_each_held_entry([&](int i, Pack<Op, 1>& entry) { entry.cover(summaries[i]); });
    }
    for_each_index<N>([&](int i) { summaries[i].clamp(); });
  }

  template <int kTimes, class Visit>
  __device__ __forceinline__ void for_each_line(Visit visit) const {
#pragma unroll kTimes
    for (int line = threadIdx.y; line < this->lines_; line += blockDim.y) visit(line);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_held_entry(Visit visit) const {
    for_each_line<kUnroll>([&](int line) {
      this->for_each_entry(bits_of(line), line, [&](int) { return row_; }, visit);
    });
  }

  const Row<Op, Format> row_;  // With no options or labels, one serves every row.
  const Streams<Op, Format> shared_;
  int last_line_ = -1;  // This thread's, or negative if it has none.
  const int across_;
  const int advance_;        // In one run, the entries from line to line. Otherwise 0.
  int own_begin_, own_end_;  // What this thread writes of the pack of line 0, in entries.
};

}  // namespace jax_softmax::cuda
