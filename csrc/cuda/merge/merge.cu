// The split-K merge. A thread takes one pack of an output row and some of the partitions. It loads
// partials and statistics together and merges online, so a small merge waits for memory only once.
#include "cuda/device/format.cuh"
#include "cuda/device/memory.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/merge/merge.cuh"

namespace jax_softmax::cuda {
namespace {

// Some partitions' summary, and their partials' weighted sum relative to its maximum.
template <class B, int N>
struct Merged {
  PartitionSummary<B> summary = PartitionSummary<B>::empty();
  float sums[N] = {};

  __device__ __forceinline__ void rescale_sums(float new_max) {
    const float factor = B::exp(summary.max - new_max);
    for_each_index<N>([&](int i) { sums[i] *= factor; });
  }
};

// Takes kSlots partitions at a time. kSharers neighbouring threads, which are in one row, each
// weigh an equal share of them for all.
template <class B, class Format, int kSlots, int kSharers, class Index>
__device__ __forceinline__ auto merge_own_partitions(const Partitions& in, Index row,
                                                     Index offset) {
  constexpr int N = Format::kPack, kOwn = kSlots / kSharers;
  const DType dtype = Format::dtype(in.dtype);
  const Index count = in.count, rows = in.rows, size = rows * static_cast<Index>(in.depth);
  const unsigned sharer = threadIdx.x % kSharers;
  const int first_lane = (threadIdx.y * blockDim.x + threadIdx.x - sharer) % kWarpSize;
  Merged<B, N> merged;
  Index done = 0;
#pragma unroll 1
  do {
    // Past the last partition, a slot repeats it and counts as empty.
    const Index first = done + threadIdx.y * kSlots;
    const auto own_partition = [&](int own) { return first + own * kSharers + sharer; };
    float qk_max[kOwn], exp_sum[kOwn];
    for_each_index<kOwn>([&](int own) {
      const Index state = min(own_partition(own), count - 1) * rows + row;
      qk_max[own] = in.qk_max[state];
      exp_sum[own] = in.exp_sum ? in.exp_sum[state] : 1;
    });
    uint4 bits[kSlots];
    for_each_index<kSlots>([&](int slot) {
      const Index entry = min(first + slot, count - 1) * size + offset;
      bits[slot] = load_bits<N>(
          static_cast<const char*>(in.partials) + uint64_t{entry} * size_of(dtype), dtype);
    });
    __syncwarp();  // Keeps the compiler from delaying these loads until the statistics are in.

    PartitionSummary<B> summaries[kOwn];
    for_each_index<kOwn>([&](int own) {
      summaries[own] = summarise_partition<B>(
          qk_max[own], own_partition(own) < count ? exp_sum[own] : 0, !in.exp_sum);
    });
    auto batch = summaries[0];
    for_each_index<kOwn - 1>([&](int own) { batch.merge(summaries[own + 1]); });
    batch = merge_lanes(batch, kSharers);
    if (done == 0) {
      merged.summary = batch;
    } else {
      merged.rescale_sums(B::max(merged.summary.max, batch.max));
      merged.summary.merge(batch);
    }
    for_each_index<kOwn>([&](int own) {
      const float own_weight = partial_weight(summaries[own], merged.summary, in.normalized);
      uint4* shared_bits = bits + own * kSharers;
      if (const unsigned empty = __ballot_sync(~0u, summaries[own].exp_sum == 0)) {
        for_each_index<kSharers>([&](int other) {
          if (empty >> (first_lane + other) & 1) shared_bits[other] = {};
        });
      }
      for_each_index<kSharers>([&](int other) {
        const float weight = __shfl_sync(~0u, own_weight, other, kSharers);
        float partial[N];
        decode<N>(shared_bits[other], dtype, partial);
        for_each_index<N>([&](int i) { merged.sums[i] += weight * partial[i]; });
      });
    });
  } while ((done += kSlots * blockDim.y) < count);
  return merged;
}

template <class B, int N>
__device__ __forceinline__ void merge_groups_of_warp(Merged<B, N>& merged, int lanes) {
  const auto summary = merge_lanes(merged.summary, lanes, blockDim.x);
  merged.rescale_sums(summary.max);
  merged.summary = summary;
  for (int distance = lanes / 2; distance >= blockDim.x; distance >>= 1) {
    for_each_index<N>([&](int i) { merged.sums[i] += from_lane_xor(merged.sums[i], distance); });
  }
}

// `offset` is the place in the output of the first sum.
template <class B, int N, class Index>
__device__ __forceinline__ void write(const MergeProblem& problem, const Divisor& by_depth,
                                      Index offset, Merged<B, N> merged) {
  const float inverse = inverse_sum(merged.summary);
  for_each_index<N>([&](int i) { merged.sums[i] *= inverse; });
  store<N>(static_cast<char*>(problem.out) + uint64_t{offset} * size_of(problem.out_dtype),
           problem.out_dtype, merged.sums);
  const Index row = by_depth.divide(offset);
  if (row * static_cast<Index>(problem.in.depth) == offset)
    problem.lse[row] = merged_lse(merged.summary);
}

// Threads along x take neighbouring cells, and along y the groups of partitions.
template <class B, class Format, int kSlots, int kSharers = kSlots, class Index = uint32_t>
__global__ void __launch_bounds__(kMaxMergeThreads, 2)
    merge_kernel(const __grid_constant__ MergeProblem problem, Divisor by_depth) {
  constexpr int N = Format::kPack;
  const Index size = problem.in.rows * problem.in.depth;
  const Index block_offset = Index{blockIdx.x} * blockDim.x * N;
  const Index offset = block_offset + threadIdx.x * N;
  const Index read_offset = min(offset, size - N);  // Spare threads must take part in shuffles.
  auto merged = merge_own_partitions<B, Format, kSlots, kSharers, Index>(
      problem.in, by_depth.divide(read_offset), read_offset);

  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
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
    for_each_index<N>([&](int i) { sums[place * N + i] = merged.sums[i]; });
    table.put(place, merged.summary);
  }
  __syncthreads();
#pragma unroll 1
  for (unsigned entry = thread; entry < cells * N && block_offset + entry < size;
       entry += threads) {
    Merged<B, 1> all;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) {
      all.summary.max = B::max(all.summary.max, table.get(warp * cells + entry / N).max);
    }
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) {
      auto summary = table.get(warp * cells + entry / N);
      all.sums[0] += all.summary.weight_of(summary.max) * sums[warp * cells * N + entry];
      summary.move_to(all.summary);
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

template <class B, class Format>
auto instance_for(const Partitions& in, const MergePlan& plan) {
  const auto is = [&](int slots, int sharers) {
    return plan.slots == slots && plan.sharers == sharers;
  };
  // 64-bit indices would take a tenth of a small merge's time.
  if (in.count * in.rows * in.depth > INT32_MAX) return merge_kernel<B, Format, 1, 1, uint64_t>;
  if constexpr (Format::kPack < 8) {  // Only a small merge has so many sharers.
    if (is(8, 8)) return merge_kernel<B, Format, 8>;
  }
  return is(6, 2)   ? merge_kernel<B, Format, 6, 2>
         : is(4, 4) ? merge_kernel<B, Format, 4>
         : is(4, 2) ? merge_kernel<B, Format, 4, 2>
         : is(2, 2) ? merge_kernel<B, Format, 2>
         : is(3, 1) ? merge_kernel<B, Format, 3, 1>
                    : merge_kernel<B, Format, 1>;
}

}  // namespace

cudaError_t launch_planned(const MergeProblem& problem, const MergePlan& plan,
                           cudaStream_t stream) {
  const Partitions& in = problem.in;
  const int warps = plan.cells * plan.groups / kWarpSize;
  const Grid grid{ceil_div<int64_t>(in.rows * in.depth, plan.cells * plan.pack),
                  dim3(plan.cells, plan.groups),
                  plan.groups > 1 ? warps * plan.cells * (plan.pack + 2) * 4 : 0};
  return visit_merge<4>(in, plan.pack, [&](auto base, auto format) {
    using B = decltype(base);
    using Format = decltype(format);
    if (in.depth == 0)
      return enqueue(lse_kernel<B>, grid_over(in.rows, kWarpSize), stream, problem);
    const auto kernel = instance_for<B, Format>(in, plan);
    return enqueue(kernel, grid, stream, problem, Divisor(in.depth));
  });
}

}  // namespace jax_softmax::cuda
