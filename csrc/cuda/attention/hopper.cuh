// Hopper's own products and copies: wgmma, which runs beside the threads that start it, and bulk
// copies, which one thread starts. portable.cuh says what each member does.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "cuda/attention/ring.cuh"
#include "cuda/attention/wgmma.cuh"

namespace jax_softmax::cuda::attention {

struct Hopper {
  static constexpr bool kIsAsynchronous = true;
  static constexpr int kSharedBytes = 227 * 1024;

  // Measured on an H200. Several small blocks on a multiprocessor hide each other's start and end,
  // which is most of a short sequence's time. One large block reads less from L2.
  static JS_INLINE constexpr Tiling tiling(Role role, int depth, bool has_options) {
    const auto by_depth = [&](Tiling at_64, Tiling at_128, Tiling at_256) {
      return depth == 64 ? at_64 : depth == 128 ? at_128 : at_256;
    };
    switch (role) {
      case Role::kForward:
        if (has_options) return by_depth({1, 64, 4, 2, true}, {2, 64, 4, 1, true}, {2, 64, 5});
        return by_depth({1, 64, 8, 2}, {2, 128, 6}, {2, 64, 5});
      case Role::kFewQueries:
        return by_depth({1, 64, 12, 2}, {1, 64, 6, 2}, {1, 64, 6});
      case Role::kQueryGrad:
        if (has_options) return by_depth({1, 64, 2, 2, true}, {2, 64, 2, 1, true}, {1, 64, 2});
        return by_depth({1, 64, 3, 3}, {1, 64, 2, 2}, {1, 64, 2});
      case Role::kKeyGrad:
        if (has_options) return by_depth({2, 64, 3, 1, true}, {2, 64, 2, 1, true}, {2, 64, 2});
        return by_depth({1, 64, 4, 2}, {2, 64, 4}, {2, 64, 2});
      default:
        return by_depth({1, 64, 3, 2}, {1, 64, 1, 2}, {1, 64, 1});
    }
  }

  // Two teams need the producer's registers, and only four warps together can give them up.
  static JS_INLINE constexpr int producer_threads(int teams) {
    return teams > 1 ? kTeamThreads : 32;
  }
  template <int kTeams>
  static __device__ __forceinline__ void give_up_registers() {
    if constexpr (kTeams > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
  }
  template <int kTeams>
  static __device__ __forceinline__ void take_registers() {
    if constexpr (kTeams > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  }

  using Source = CUtensorMap;
  static cudaError_t describe(Source& source, const Tokens& array, int sequences, int tile_rows);

  static constexpr int kArrivalsOfCopy = 1;

  template <class Start>
  static __device__ __forceinline__ void fill(Barrier barrier, int bytes, Start start) {
    if (lane() == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier.address),
                   "r"(bytes)
                   : "memory");
      start();
    }
    __syncwarp();
  }

  template <class Tile>
  static __device__ __forceinline__ void copy_tile(Tile tile, const Source& source, int sequence,
                                                   int token, int head, Barrier barrier,
                                                   int first_entry = 0) {
    for_each_index<Tile::kPanels>([&](int panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(tile.address + panel * Tile::kPanelBytes),
          "l"(&source), "r"(first_entry + panel * kPanelDepth), "r"(head), "r"(token),
          "r"(sequence), "r"(barrier.address)
          : "memory");
    });
  }

  template <int kCount>
  static __device__ __forceinline__ void copy_floats(uint32_t to, const float* from,
                                                     Barrier barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(to),
        "l"(from), "n"(4 * kCount), "r"(barrier.address)
        : "memory");
  }

  static __device__ __forceinline__ void publish_writes() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  template <class T, class A, class B>
  static __device__ __forceinline__ void multiply(Fragment<B::kRows>& product, A a, int first_row,
                                                  B b) {
    const uint64_t of_a = matrix_descriptor(a.address + first_row * kPanelRowBytes, 16);
    const uint64_t of_b = matrix_descriptor(b.address, 16);
    begin();
    wgmma_set<T, B::kRows>(product.entries, of_a, of_b);
    for_each_index<A::kDepth / 16 - 1>([&](int i) {
      const int panel = (i + 1) / 4, bytes = (i + 1) % 4 * 32;
      wgmma_add<T, B::kRows>(product.entries, moved(of_a, panel * A::kPanelBytes + bytes),
                             moved(of_b, panel * B::kPanelBytes + bytes));
    });
    commit();
  }

  template <class T, class B>
  static __device__ __forceinline__ void accumulate(Fragment<B::kDepth>& sum,
                                                    Rounded<T, B::kRows>& a, B b) {
    constexpr int kWidth = B::kDepth < 128 ? B::kDepth : 128;
    const uint64_t of_b = matrix_descriptor(b.address, B::kPanelBytes);
    pin(sum);
    for_each_index<B::kRows / 4>([&](int i) { asm volatile("" : "+r"(a.pairs[i])::"memory"); });
    begin();
    for_each_index<B::kRows / 16>([&](int step) {
      for_each_index<B::kDepth / kWidth>([&](int part) {
        const int bytes = 16 * step * kPanelRowBytes + part * kWidth / kPanelDepth * B::kPanelBytes;
        wgmma_add<T, kWidth>(sum.entries + part * kWidth / 2, a.pairs + 4 * step,
                             moved(of_b, bytes));
      });
    });
    commit();
  }

  template <int kSpared, class... Fragments>
  static __device__ __forceinline__ void finish(Fragments&... results) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kSpared) : "memory");
    (pin(results), ...);
  }

 private:
  static __device__ __forceinline__ void begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }
  static __device__ __forceinline__ void commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  // An address never carries into the upper half, and 32-bit sums are cheaper.
  static __device__ __forceinline__ uint64_t moved(uint64_t descriptor, int bytes) {
    return descriptor >> 32 << 32 | static_cast<uint32_t>(descriptor) + bytes / 16;
  }

  // Keeps the compiler from moving a use of these registers past this point.
  template <int kColumns>
  static __device__ __forceinline__ void pin(Fragment<kColumns>& fragment) {
    fragment.each([](float& entry, int, int) { asm volatile("" : "+f"(entry)::"memory"); });
  }
};

}  // namespace jax_softmax::cuda::attention
