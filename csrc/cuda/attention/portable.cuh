// The products and copies that every GPU from sm_80 on has: mma.sync, ldmatrix and cp.async.
// hopper.cuh has the same members.
#pragma once

#include <cuda_runtime.h>

#include "cuda/attention/ring.cuh"

namespace jax_softmax::cuda::attention {

struct Portable {
  static constexpr bool kIsAsynchronous = false;
  static constexpr int kSharedBytes = 99 * 1024;  // The least that these GPUs give a block.

  static JS_INLINE constexpr Tiling tiling(Role role, int depth, bool /*has_options*/) {
    const auto by_depth = [&](Tiling at_64, Tiling at_128, Tiling at_256) {
      return depth == 64 ? at_64 : depth == 128 ? at_128 : at_256;
    };
    switch (role) {
      case Role::kForward:
        return by_depth({2, 64, 6}, {2, 64, 4}, {1, 32, 4});
      case Role::kFewQueries:
        return by_depth({1, 64, 8, 2}, {1, 32, 8, 2}, {1, 32, 4});
      case Role::kQueryGrad:
        return by_depth({2, 64, 3}, {2, 32, 2}, {1, 16, 2});
      case Role::kKeyGrad:
        return by_depth({2, 32, 4}, {1, 32, 3}, {2, 16, 1});
      default:
        return by_depth({1, 64, 2, 2}, {1, 64, 1, 2}, {1, 32, 1});
    }
  }

  static JS_INLINE constexpr int producer_threads(int) { return 32; }
  template <int kTeams>
  static __device__ __forceinline__ void give_up_registers() {}
  template <int kTeams>
  static __device__ __forceinline__ void take_registers() {}

  // Copies into the ring, by the producer's whole warp.

  using Source = Tokens;  // An array that tiles are copied from.
  static cudaError_t describe(Source& source, const Tokens& array, int, int) {
    source = array;
    return cudaSuccess;
  }

  static constexpr int kArrivalsOfCopy = 33;  // Each lane's copies, and the note.

  template <class Start>
  static __device__ __forceinline__ void fill(Barrier barrier, int, Start start) {
    start();
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier.address)
                 : "memory");
    if (lane() == 0) barrier.arrive();
  }

  // Tokens past the array's last are zeros.
  template <class Tile>
  static __device__ __forceinline__ void copy_tile(Tile tile, const Source& source, int sequence,
                                                   int token, int head, Barrier) {
    start_tile_copy<32>(tile, source, [&](int row) {
      return token + row < source.tokens ? source.row(sequence, token + row, head) : -1;
    });
  }

  template <int kCount>
  static __device__ __forceinline__ void copy_floats(uint32_t to, const float* from, Barrier) {
    static_assert(kCount <= 4 * 32);
    const int own = 4 * lane();
    if (own < kCount)
      start_copy(in_shared<char>(to + 4 * own), reinterpret_cast<const char*>(from + own));
  }

  // Call it between ordinary writes to shared memory and a barrier, if products will read them.
  static __device__ __forceinline__ void publish_writes() {}

  // Products, by a team. Their results may be read once `finish` has returned.

  // product = (64 rows of a, from `first_row`) x transpose(b)
  template <class T, class A, class B>
  static __device__ __forceinline__ void multiply(Fragment<B::kRows>& product, A a, int first_row,
                                                  B b) {
    product = {};
    const int row_of_a = first_row + threadIdx.x % kTeamThreads / 32 * kWarpRows + lane() % 16;
    for_each_index<A::kDepth / 16>([&](int step) {
      const uint4 of_a = load_matrices<false>(a.chunk(row_of_a, 2 * step + lane() / 16));
      for_each_index<B::kRows / 16>([&](int i) {
        const int row = 16 * i + lane() % 8 + lane() / 16 * 8;
        const uint4 of_b = load_matrices<false>(b.chunk(row, 2 * step + lane() / 8 % 2));
        add_product<T>(product.entries + 8 * i, of_a, of_b.x, of_b.y);
        add_product<T>(product.entries + 8 * i + 4, of_a, of_b.z, of_b.w);
      });
    });
  }

  // sum += a x b
  template <class T, class B>
  static __device__ __forceinline__ void accumulate(Fragment<B::kDepth>& sum,
                                                    Rounded<T, B::kRows>& a, B b) {
    for_each_index<B::kRows / 16>([&](int step) {
      const uint32_t* pairs = a.pairs + 4 * step;
      const uint4 of_a{pairs[0], pairs[1], pairs[2], pairs[3]};
      for_each_index<B::kDepth / 16>([&](int i) {
        const uint4 of_b =
            load_matrices<true>(b.chunk(16 * step + lane() % 16, 2 * i + lane() / 16));
        add_product<T>(sum.entries + 8 * i, of_a, of_b.x, of_b.y);
        add_product<T>(sum.entries + 8 * i + 4, of_a, of_b.z, of_b.w);
      });
    });
  }

  // Waits for all products but the newest kSpared. `results` are those that it completes.
  template <int kSpared, class... Fragments>
  static __device__ __forceinline__ void finish(Fragments&... results) {}

 private:
  // Four 8 x 8 matrices. Each lane gives the address of one row.
  template <bool kTransposed>
  static __device__ __forceinline__ uint4 load_matrices(uint32_t address) {
    uint4 to;
#define JS_LOAD(options)                                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" options ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)                           \
               : "r"(address)                                                             \
               : "memory")
    if constexpr (kTransposed) {
      JS_LOAD(".trans");
    } else {
      JS_LOAD("");
    }
#undef JS_LOAD
    return to;
  }

  // 16 x 16 times 16 x 8.
  template <class T>
  static __device__ __forceinline__ void add_product(float* sum, uint4 a, uint32_t b0,
                                                     uint32_t b1) {
#define JS_MMA(type)                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])     \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (kDTypeOf<T> == DType::kFloat16) {
      JS_MMA("f16");
    } else {
      JS_MMA("bf16");
    }
#undef JS_MMA
  }
};

}  // namespace jax_softmax::cuda::attention
