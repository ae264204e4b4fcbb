// A strip of whole, aligned packs that go through registers, a few lines at a time. That suits work
// that needs one pass.
#pragma once

#include "cuda/rows/strip.cuh"

namespace jax_softmax::cuda {

template <class Op, class Format>
class StreamedStrip : Strip<Op, Format> {
 public:
  using S = SummaryOf<Op>;
  using Base = Strip<Op, Format>;
  static constexpr int N = Format::kPack;

  __device__ __forceinline__ StreamedStrip(const Rows& rows, const TilePlace& tile)
      : Base(Streams<Op, Format>::at(rows, tile.outer, tile.first_line) + tile.first_across +
                 threadIdx.x * N,
             rows.inner, threadIdx.x * N < tile.rows ? tile.lines : 0),
        // A thread past the tile's last row has no lines, and repeats its first rows.
        first_row(tile.outer * rows.inner + tile.first_across +
                  (threadIdx.x * N < tile.rows ? threadIdx.x * N : 0)),
        rows_{{rows, first_row, tile.first_line},
              {rows, first_row + 1, tile.first_line},
              {rows, first_row + 2, tile.first_line},
              {rows, first_row + 3, tile.first_line}} {}

  __device__ __forceinline__ void summarise(S (&summaries)[N],
                                            const GivenOf<Op> (&given)[N]) const {
    for_each_index<N>([&](int i) { summaries[i] = S::start(given[i]); });
    for_each_step([&](auto for_each_line) {
      const auto for_each_entry = [&](auto visit) {
        for_each_line([&](const InputBits<1>& bits, int line) {
          this->for_each_entry(bits, line, [&](int i) { return rows_[i]; }, visit);
        });
      };
      // One rescaling serves the step's lines.
      S targets[N];
      for_each_index<N>([&](int i) { targets[i] = summaries[i].without_sums(); });
      for_each_entry([&](int i, Pack<Op, 1>& entry) { entry.cover(targets[i]); });
      for_each_index<N>([&](int i) {
        targets[i].clamp();
        summaries[i].move_to(targets[i]);
      });
      for_each_entry([&](int i, Pack<Op, 1>& entry) { entry.add_to(summaries[i], given[i]); });
    });
  }

  __device__ __forceinline__ void write(const Finisher<Op> (&finishers)[N]) const {
    for_each_step([&](auto for_each_line) {
      for_each_line([&](const InputBits<1>& bits, int line) {
        float results[N];
        this->finish_line(bits, line, [&](int i) { return rows_[i]; }, finishers, results);
        store<N>(this->place(line).outputs[0], Format::dtype({}), results);
      });
    });
  }

  const int64_t first_row;

 private:
  static_assert(N == kStreamedRows);
  static constexpr int kLinesAtOnce = size_of(Format::dtype({})) == 2 ? 8 : 4;

  // Loads some lines, and then calls step(for_each_line).
  template <class Step>
  __device__ __forceinline__ void for_each_step(Step step) const {
#pragma unroll 1
    for (int first = threadIdx.y; first < this->lines_; first += kLinesAtOnce * blockDim.y) {
      InputBits<1> loaded[kLinesAtOnce];
      const auto for_each_line = [&](auto visit) {
        for_each_index<kLinesAtOnce>([&](int i) {
          const int line = first + i * blockDim.y;
          if (i == 0 || line < this->lines_) visit(loaded[i], line);
        });
      };
      for_each_line(
          [&](InputBits<1>& bits, int line) { this->place(line).load(Batch<N>{0}, 1, bits); });
      step(for_each_line);
    }
  }

  const Row<Op, Format> rows_[N];
};

}  // namespace jax_softmax::cuda
