// Moves runs of entries between global and shared memory in packs of 16 bytes, though the runs
// start anywhere. Each lies in shared memory as far from a 16-byte boundary as it does in the
// array.
#pragma once

#include "cuda/device/streams.cuh"

namespace jax_softmax::cuda {

// Equal runs of one array, in bytes. Every thread of the block takes part in moving them. The two
// moves are not inlined, since one copy serves every op.
struct Runs {
  char* global;  // Where the first starts.
  int64_t global_step;
  int shared, shared_step;  // The same in the block's shared memory.
  int count, bytes;

  // Reads the whole packs that a run touches, if the array has them. What they hold of other runs
  // is never looked at.
  static __device__ __noinline__ void start_fill(Runs runs, bool may_read_on) {
    runs.for_each_pack(may_read_on, fill_pack);
    if (!may_read_on) runs.for_each_edge([](const uint16_t& from, uint16_t& to) { to = from; });
  }

  // Writes only the runs' own entries.
  static __device__ __noinline__ void write_back(Runs runs) {
    runs.for_each_pack(false, write_pack);
    runs.for_each_edge([](uint16_t& to, const uint16_t& from) { to = from; });
  }

  static __device__ __forceinline__ void fill_pack(char* global, char* shared) {
    start_copy(shared, global);
  }
  static __device__ __forceinline__ void write_pack(char* global, char* shared) {
    __stwb(reinterpret_cast<uint4*>(global), *reinterpret_cast<const uint4*>(shared));
  }

  // For one run of whole packs, where the set-up of the moves above would be half of the work.
  template <class Visit>
  __device__ __forceinline__ void for_each_aligned_pack(Visit visit) const {
#pragma unroll 2
    for (unsigned offset = thread() * kPackBytes; offset < bytes;
         offset += threads() * kPackBytes) {
      visit(global + offset, dynamic_shared_memory() + shared + offset);
    }
  }

 private:
  static __device__ int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  static __device__ int threads() { return blockDim.x * blockDim.y; }

  // Exact for numbers as small as a block's threads, and far shorter than an integer division.
  static __device__ int quotient(int dividend, int divisor) {
    return (dividend + 0.5f) * Math::reciprocal(divisor);
  }

  // Calls visit(global, shared) for the packs within a run, or for all those that it touches.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(bool with_edges, Visit visit) const {
    const int margin = with_edges ? kPackBytes - 1 : 0, last = bytes + margin - kPackBytes;
    const bool is_skewed = (shared | shared_step) % kPackBytes;
    const int packs = (bytes + margin + (is_skewed ? margin : 0)) / unsigned{kPackBytes};
    // A run has a team of threads, and the threads left over stay idle.
    const int lanes = min(max(packs, 1), threads()), teams = quotient(threads(), lanes);
    const int team = quotient(thread(), lanes), own = (thread() - team * lanes) * kPackBytes;
    if (team >= teams) return;
    __builtin_assume(__isGlobal(global));
    char* run_start = global + team * global_step;
    const int end = shared + count * shared_step;
#pragma unroll 1
    for (int start = shared + team * shared_step; start < end;
         start += teams * shared_step, run_start += teams * global_step) {
#pragma unroll 1
      for (int offset = (margin - start & kPackBytes - 1) + own - margin; offset <= last;
           offset += lanes * kPackBytes) {
        visit(run_start + offset, dynamic_shared_memory() + start + offset);
      }
    }
  }

  // The same for each two bytes that a run has before and after its whole packs.
  template <class Visit>
  __device__ __forceinline__ void for_each_edge(Visit visit) const {
    if ((shared | shared_step | bytes) % kPackBytes == 0) return;
    __builtin_assume(__isGlobal(global));
#pragma unroll 1
    for (int item = thread(); item < count * kPackBytes; item += threads()) {
      const int run = item / unsigned{kPackBytes}, start = shared + run * shared_step;
      const int head = -start & kPackBytes - 1, place = item * 2 & kPackBytes - 1;
      const bool is_tail = item & kPackBytes / 2;
      const int offset = is_tail ? head + (max(bytes - head, 0) & -kPackBytes) + place : place;
      if (offset < bytes && (is_tail || offset < head)) {
        visit(*reinterpret_cast<uint16_t*>(global + run * global_step + offset),
              *reinterpret_cast<uint16_t*>(dynamic_shared_memory() + start + offset));
      }
    }
  }
};

// The same runs of each of an op's arrays. There is one from entry `first` on, or else one in each
// of several lines. Those lie `pitch` entries apart in shared memory, which must keep their skew.
template <class Op, class Format>
class TileCopy {
 public:
  using Place = Streams<Op, Format>;

  __device__ __forceinline__ TileCopy(const Rows& rows, const SharedArrays& layout, int pitch,
                                      int64_t first, int runs, int run_entries)
      : rows_(rows),
        layout_(layout),
        pitch_(pitch),
        first_(first),
        runs_(runs),
        run_entries_(run_entries) {}

  // The first entry of the first run, in shared memory.
  __device__ __forceinline__ Place shared() const {
    return Place::in_shared_memory(rows_, layout_) + skew();
  }

  __device__ __forceinline__ void start_fill() const {
    if (is_aligned_run()) {
      return for_each_index<kInputCount<Op>>([&](int i) {
        runs_of(rows_.inputs[i], layout_.inputs[i]).for_each_aligned_pack(Runs::fill_pack);
      });
    }
    const int64_t end = first_ + (runs_ - 1) * rows_.inner + run_entries_;
    const bool may_read_on = end + kLargestPack <= rows_.count() * rows_.width;
    for_each_index<kInputCount<Op>>(
        [&](int i) { Runs::start_fill(runs_of(rows_.inputs[i], layout_.inputs[i]), may_read_on); });
  }

  __device__ __forceinline__ void write_back() const {
    for_each_index<kOutputCount<Op>>([&](int i) {
      const Array& array = rows_.outputs[i];
      if (kOutputCount<Op> > 1 || Op::kIsOneStep) {
        if (!array.data) return;
      }
      const Runs runs = runs_of(array, layout_.outputs[i]);
      is_aligned_run() ? runs.for_each_aligned_pack(Runs::write_pack) : Runs::write_back(runs);
    });
  }

 private:
  __device__ bool is_aligned_run() const {
    return runs_ == 1 && (static_cast<int>(first_) | run_entries_) % kLargestPack == 0;
  }
  __device__ int skew() const { return static_cast<int>(first_) & kLargestPack - 1; }

  __device__ __forceinline__ Runs runs_of(const Array& array, int shared) const {
    const int size = Place::size(array);
    return {static_cast<char*>(array.data) + first_ * size,
            rows_.inner * size,
            shared + skew() * size,
            runs_ > 1 ? pitch_ * size : kPackBytes,
            runs_,
            run_entries_ * size};
  }

  const Rows& rows_;
  const SharedArrays& layout_;
  const int pitch_;
  const int64_t first_;
  const int runs_, run_entries_;
};

}  // namespace jax_softmax::cuda
