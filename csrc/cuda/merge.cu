// The split-K merge. A thread takes one pack of an output row and some of the partitions. It loads
// partials and statistics together and merges online, so a small merge waits for memory only once.
#include "cuda/device/format.cuh"
#include "cuda/device/memory.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/merge.cuh"

namespace jax_softmax::cuda {
namespace {

// Some partitions' summary, and their partials' weighted sum relative to its maximum.
template <class B, int N>
struct Merged {
  PartitionSummary<B> summary = PartitionSummary<B>::empty();
  float sums[N] = {};

  __device__ __forceinline__ void rescale_sums(float new_max) {
    const float factor = B::exp(summary.max - new_max);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] *= factor;
  }
};

template <class B, class Format, int kSlots>
__device__ __forceinline__ auto merge_own_partitions(const Partitions& in, int64_t row,
                                                     int64_t offset) {
  constexpr int N = Format::kPack;
  const DType dtype = Format::dtype(in.dtype);
  Merged<B, N> merged;
#pragma unroll 1
  for (int64_t first = threadIdx.y; first < in.count; first += kSlots * blockDim.y) {
    uint4 bits[kSlots];
    float qk_max[kSlots], exp_sum[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int64_t states_before = (first + slot * blockDim.y) * in.rows;
      qk_max[slot] = -INFINITY;
      exp_sum[slot] = 1;
      if (first + slot * blockDim.y >= in.count) continue;
      bits[slot] = load_bits<N>(static_cast<const char*>(in.partials) +
                                    (states_before * in.depth + offset) * size_of(dtype),
                                dtype);
      qk_max[slot] = in.qk_max[states_before + row];
      if (in.exp_sum) exp_sum[slot] = in.exp_sum[states_before + row];
    }

    PartitionSummary<B> partitions[kSlots];
    float max = merged.summary.max;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      partitions[slot] = summarise_partition<B>(qk_max[slot], exp_sum[slot], !in.exp_sum);
      max = B::max(max, partitions[slot].max);
    }
    merged.rescale_sums(max);
    merged.summary.move_to(max);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (partitions[slot].exp_sum == 0) continue;
      float partial[N];
      decode<N>(bits[slot], dtype, partial);
      const float weight = partial_weight(partitions[slot], merged.summary, in.normalized);
#pragma unroll
      for (int i = 0; i < N; ++i) merged.sums[i] += weight * partial[i];
      partitions[slot].move_to(max);
      merged.summary.add_sums(partitions[slot]);
    }
  }
  return merged;
}

template <class B, int N>
__device__ __forceinline__ void merge_groups_of_warp(Merged<B, N>& merged, int lanes) {
  const auto summary = merge_lanes(merged.summary, lanes, blockDim.x);
  merged.rescale_sums(summary.max);
  merged.summary = summary;
  for (int distance = lanes / 2; distance >= blockDim.x; distance >>= 1) {
#pragma unroll
    for (int i = 0; i < N; ++i) merged.sums[i] += from_lane_xor(merged.sums[i], distance);
  }
}

// `offset` is the place in the output of the first sum.
template <class B, int N>
__device__ __forceinline__ void write(const MergeProblem& problem, const Divisor& by_depth,
                                      int64_t offset, Merged<B, N> merged) {
  const float inverse = inverse_sum(merged.summary);
#pragma unroll
  for (int i = 0; i < N; ++i) merged.sums[i] *= inverse;
  store<N>(static_cast<char*>(problem.out) + offset * size_of(problem.out_dtype), problem.out_dtype,
           merged.sums);
  const int64_t row = by_depth.divide(offset);
  if (row * problem.in.depth == offset) problem.lse[row] = merged_lse(merged.summary);
}

// Threads along x take neighbouring cells, and along y the groups of partitions.
template <class B, class Format, int kSlots>
__global__ void __launch_bounds__(kMaxMergeThreads)
    merge_kernel(const __grid_constant__ MergeProblem problem, Divisor by_depth) {
  constexpr int N = Format::kPack;
  const int64_t size = problem.in.rows * problem.in.depth;
  const int64_t block_offset = int64_t{blockIdx.x} * blockDim.x * N;
  const int64_t offset = block_offset + threadIdx.x * N;
  Merged<B, N> merged;
  if (offset < size) {
    merged = merge_own_partitions<B, Format, kSlots>(problem.in, by_depth.divide(offset), offset);
  }

  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  if (blockDim.x < kWarpSize) merge_groups_of_warp(merged, kWarpSize);
  if (blockDim.y == 1 || threads == kWarpSize) {
    if (threadIdx.y == 0 && offset < size) write(problem, by_depth, offset, merged);
    return;
  }

  // The warps meet in shared memory, where each entry of the output gets a thread.
  const int warps = threads / kWarpSize, cells = blockDim.x;
  float* sums = reinterpret_cast<float*>(dynamic_shared_memory());
  const SummaryTable<PartitionSummary<B>> table{sums + warps * cells * N, warps * cells};
  if (thread % kWarpSize < cells) {
    const int place = thread / kWarpSize * cells + threadIdx.x;
    store<N>(reinterpret_cast<char*>(sums + place * N), DType::kFloat32, merged.sums);
    table.put(place, merged.summary);
  }
  __syncthreads();
#pragma unroll 1
  for (int entry = thread; entry < cells * N && block_offset + entry < size; entry += threads) {
    Merged<B, 1> all;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) {
      all.summary.max = B::max(all.summary.max, table.get(warp * cells + entry / N).max);
    }
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) {
      auto summary = table.get(warp * cells + entry / N);
      all.sums[0] += all.summary.weight_of(summary.max) * sums[warp * cells * N + entry];
      summary.move_to(all.summary.max);
      all.summary.add_sums(summary);
    }
    write(problem, by_depth, block_offset + entry, all);
  }
}

// With no depth there are no cells, only the LSE.
template <class B>
__global__ void lse_kernel(const __grid_constant__ MergeProblem problem) {
  for (int64_t row = blockIdx.x; row < problem.in.rows; row += gridDim.x) {
    const auto summary = summarise_row<B>(problem.in, row, threadIdx.x, blockDim.x);
    if (threadIdx.x == 0) problem.lse[row] = merged_lse(summary);
  }
}

}  // namespace

cudaError_t launch_planned(const MergeProblem& problem, const MergePlan& plan,
                           cudaStream_t stream) {
  const Partitions& in = problem.in;
  const int warps = plan.cells * plan.groups / kWarpSize;
  const Grid grid{ceil_div<int64_t>(in.rows * in.depth, plan.cells * plan.pack),
                  dim3(plan.cells, plan.groups),
                  plan.groups > 1 ? warps * plan.cells * (plan.pack + 2) * 4 : 0};
  if (grid.blocks > kMaxBlocks) return cudaErrorInvalidConfiguration;
  return visit_merge(in, plan.pack, [&](auto base, auto format) {
    using B = decltype(base);
    using Format = decltype(format);
    if (in.depth == 0) return enqueue(lse_kernel<B>, {in.rows, dim3(kWarpSize)}, stream, problem);
    const auto kernel = plan.slots == 1   ? merge_kernel<B, Format, 1>
                        : plan.slots == 2 ? merge_kernel<B, Format, 2>
                        : plan.slots == 4 ? merge_kernel<B, Format, 4>
                                          : merge_kernel<B, Format, 8>;
    return enqueue(kernel, grid, stream, problem, Divisor(in.depth));
  });
}

}  // namespace jax_softmax::cuda
