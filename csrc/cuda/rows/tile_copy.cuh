// Moves some lines of a tile between global and shared memory in packs of 16 bytes, though the
// lines start anywhere. Each lies in shared memory as far from a 16-byte boundary as it does in the
// array, which is why TileGeometry's pitch follows `inner`.
#pragma once

#include "cuda/device/streams.cuh"
#include "cuda/plan/tile_geometry.h"

namespace jax_softmax::cuda {

// Equal runs of one array, in bytes. Every thread of the block takes part in moving them. The two
// moves are not inlined, since one copy serves every op.
struct Runs {
  char* global;  // Where the first starts.
  int64_t global_step;
  int shared, shared_step;  // The same in the block's shared memory.
  int count, bytes;
  int entry_size;

  // Reads the whole packs that a run touches. What they hold of other tiles is never looked at.
  static __device__ __noinline__ void start_fill(Runs runs, const char* array_end) {
    runs.for_each_pack([&](const char* from, char* to, int, int) {
      if (from + kPackBytes <= array_end) return start_copy(to, from);
#pragma unroll 1
      for (int i = 0; from + i < array_end; i += 2) {
        *reinterpret_cast<uint16_t*>(to + i) = *reinterpret_cast<const uint16_t*>(from + i);
      }
    });
  }

  // Writes only the runs' own entries.
  static __device__ __noinline__ void write_back(Runs runs) {
    runs.for_each_pack([&](char* to, const char* from, int begin, int end) {
      store_between(to, *reinterpret_cast<const uint4*>(from), runs.entry_size, begin, end);
    });
  }

 private:
  // Calls visit(global, shared, begin, end) with a pack's two places, and the bytes of the pack at
  // which its run begins and ends.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(Visit visit) const {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
    const int first_skew = shared & (kPackBytes - 1);
    const int most_skew =
        shared_step % kPackBytes && count > 1 ? kPackBytes - entry_size : first_skew;
    // A run has `sharers` threads, and the threads left over stay idle.
    const int packs = ceil_div(most_skew + bytes, kPackBytes);
    const int sharers = min(packs, threads), runs_at_once = threads / sharers;
    const int first_run = thread / sharers, first_pack = thread - first_run * sharers;
    if (first_run >= runs_at_once) return;
    __builtin_assume(__isGlobal(global));
#pragma unroll 1
    for (int pack = first_pack; pack < packs; pack += sharers) {
#pragma unroll 1
      for (int run = first_run; run < count; run += runs_at_once) {
        const int start = shared + run * shared_step;
        const int offset = pack * kPackBytes - (start & (kPackBytes - 1));
        if (offset >= bytes) continue;
        visit(global + run * global_step + offset, dynamic_shared_memory() + start + offset,
              -offset, bytes - offset);
      }
    }
  }
};

template <class Op, class Format>
class TileCopy {
 public:
  using Place = Streams<Op, Format>;

  __device__ __forceinline__ TileCopy(const Rows& rows, const TileGeometry& geometry,
                                      const TilePlace& tile, int64_t first_line, int lines)
      : rows_(rows),
        geometry_(geometry),
        first_((tile.outer * rows.width + first_line) * rows.inner + tile.first_across),
        // The lines of a tile that is as wide as the slab follow each other, as one run.
        runs_(geometry.tiles_across == 1 ? lines > 0 : lines),
        run_entries_(geometry.tiles_across == 1 ? lines * tile.rows : tile.rows) {}

  // The first entry of the first line, in shared memory.
  __device__ __forceinline__ Place shared() const {
    return Place::in_shared_memory(rows_, geometry_.layout) + skew();
  }

  __device__ __forceinline__ void start_fill() const {
    for_each_index<kInputCount<Op>>([&](int i) {
      const Array& array = rows_.inputs[i];
      Runs::start_fill(
          runs_of(array, geometry_.layout.inputs[i]),
          static_cast<char*>(array.data) + rows_.count() * rows_.width * Place::size(array));
    });
  }

  __device__ __forceinline__ void write_back() const {
    for_each_index<kOutputCount<Op>>([&](int i) {
      const Array& array = rows_.outputs[i];
      if (array.data) Runs::write_back(runs_of(array, geometry_.layout.outputs[i]));
    });
  }

 private:
  __device__ int skew() const { return static_cast<int>(first_) & 7; }

  __device__ __forceinline__ Runs runs_of(const Array& array, int shared) const {
    const int size = Place::size(array);
    return {static_cast<char*>(array.data) + first_ * size,
            rows_.inner * size,
            shared + skew() * size,
            geometry_.pitch * size,
            runs_,
            run_entries_ * size,
            size};
  }

  const Rows& rows_;
  const TileGeometry& geometry_;
  const int64_t first_;  // Entries from the array's start.
  const int runs_, run_entries_;
};

}  // namespace jax_softmax::cuda
