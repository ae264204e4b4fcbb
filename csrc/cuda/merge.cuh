// What the merge and its gradient share.
#pragma once

#include "core/merge.h"
#include "cuda/device/format.cuh"
#include "cuda/device/reduce.cuh"
#include "cuda/enqueue.cuh"

namespace jax_softmax::cuda {

cudaError_t launch_planned(const MergeProblem& problem, const MergePlan& plan, cudaStream_t stream);
cudaError_t launch_planned(const MergeGradProblem& problem, const MergePlan& plan,
                           cudaStream_t stream);

// Calls visit(B{}).
template <class Visit>
cudaError_t visit_base(const Partitions& in, Visit visit) {
  return in.base2 ? visit(Base2<Math>{}) : visit(BaseE<Math>{});
}

// Calls visit(B{}, Format{}), for packs of 16 bytes or of one entry.
template <class Visit>
cudaError_t visit_merge(const Partitions& in, int pack, Visit visit) {
  return visit_base(in, [&](auto base) {
    if (pack == 1) return visit(base, General<1>{});
    return visit_typed<Variant::kPlain>(in.dtype, [&](auto format) { return visit(base, format); });
  });
}

// Over all partitions, by a whole block.
template <class B>
__device__ __forceinline__ PartitionSummary<B> summarise_row(const Partitions& in, int64_t row,
                                                             int thread, int threads) {
  RunningSummary<B, kExponential> running;
#pragma unroll 1
  for (int64_t partition = thread; partition < in.count; partition += threads) {
    running.add(read_partition<B>(in, partition * in.rows + row));
  }
  return merge_block(running.result(), thread, threads);
}

}  // namespace jax_softmax::cuda
