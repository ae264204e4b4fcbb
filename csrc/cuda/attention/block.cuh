// Starts a kernel whose blocks each construct a `Block` and run it.
#pragma once

#include "cuda/attention/instances.h"
#include "cuda/attention/ring.cuh"
#include "cuda/device/enqueue.cuh"

namespace jax_softmax::cuda::attention {

template <class C, class Block>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    attention_kernel(const __grid_constant__ typename Block::Launch launch) {
#if __CUDA_ARCH__ >= 800
  Block(launch).run();
#endif
}

template <class C, class Block>
cudaError_t enqueue_blocks(int64_t blocks, const typename Block::Launch& launch,
                           cudaStream_t stream) {
  static_assert(Block::Slots::kSharedBytes <= C::Products::kSharedBytes - kStaticSharedBytes);
  const Grid grid{blocks, C::kThreads, Block::Slots::kSharedBytes};
  return enqueue(attention_kernel<C, Block>, grid, stream, launch);
}

// Calls visit(Config{}). Arrays that are shallower than a kernel's depth are padded with zeros.
template <class P, Role kRole, class Visit>
cudaError_t visit_config(const Inputs& in, Visit visit) {
  const auto with_depth = [&](auto entry, auto depth) {
    using T = decltype(entry);
    constexpr int kDepth = decltype(depth)::value;
    // Only these run near enough to the tensor cores' limit to be worth compiling twice.
    if constexpr (P::kIsAsynchronous && kRole != Role::kFewQueries && kRole != Role::kBiasGrad) {
      const bool has_options = in.softcap || in.bias.data || in.dropout.bits.data;
      if (!has_options) return visit(Config<P, T, kDepth, kRole, false>{});
    }
    return visit(Config<P, T, kDepth, kRole, true>{});
  };
  const auto with_entry = [&](auto entry) {
    const int depth = std::max(in.key.depth, in.value.depth);
    if (depth <= 64) return with_depth(entry, std::integral_constant<int, 64>{});
    if (depth > 128) return with_depth(entry, std::integral_constant<int, kDeepest>{});
    return with_depth(entry, std::integral_constant<int, 128>{});
  };
  return in.query.dtype == DType::kFloat16 ? with_entry(__half{}) : with_entry(__nv_bfloat16{});
}

// A size by which numbers are taken apart, without a division.
struct Radix {
  int size;
  Divisor divisor;

  explicit Radix(int64_t count = 1) : size(count), divisor(count) {}

  __device__ __forceinline__ int take_digit(int& number) const {
    const int whole = number;
    number = divisor.divide(static_cast<unsigned>(whole));
    return whole - number * size;
  }
};

// What a block works on.
struct Place {
  int group, sequence, key_head;
  int share;  // Of its group: one member, or several.
  int step;   // Such as a tile of the queries.
};

// Numbers the blocks. The groups' shares go in sections whose streamed arrays fit in L2, and within
// a section the steps go in order, so that the longest can start first.
class BlockOrder {
 public:
  BlockOrder(const Inputs& in, int shares_of_group, int64_t steps, int64_t bytes_of_share)
      : key_heads_(in.key.heads), shares_of_group_(shares_of_group), steps_(steps) {
    constexpr int64_t kCachedBytes = 16 << 20;
    shares_ = in.groups() * shares_of_group;
    // With fewer blocks, the last section would end on a few long ones.
    constexpr int64_t kFewestBlocks = 256;
    const int64_t most = std::max(kCachedBytes / std::max<int64_t>(bytes_of_share, 1),
                                  ceil_div(kFewestBlocks, steps));
    const int64_t width = ceil_div<int64_t>(shares_, ceil_div<int64_t>(shares_, most));
    width_ = Radix(width);
    blocks_ = round_up<int64_t>(shares_, width) * steps;
  }

  int64_t blocks() const { return blocks_; }
  __device__ __forceinline__ int last_step() const { return steps_.size - 1; }

  // False for a block that only pads the last section.
  __device__ __forceinline__ bool find(Place& place) const {
    int rest = blockIdx.x;
    const int in_section = width_.take_digit(rest);
    place.step = steps_.take_digit(rest);
    rest = rest * width_.size + in_section;
    const bool exists = rest < shares_;
    place.share = shares_of_group_.take_digit(rest);
    place.group = rest;
    place.key_head = key_heads_.take_digit(rest);
    place.sequence = rest;
    return exists;
  }

 private:
  Radix key_heads_, shares_of_group_, steps_, width_;
  int shares_;
  int64_t blocks_;
};

inline int64_t bytes_of_head(const Tokens& one, const Tokens& other) {
  return int64_t{one.tokens} * (one.depth + other.depth) * size_of(one.dtype);
}

}  // namespace jax_softmax::cuda::attention
