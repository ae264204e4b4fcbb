// What the attention kernels are given. It includes no CUDA header.
//
// A *group* is one key head of one sequence, and its *members* are the query heads that read it.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"
#include "core/row_map.h"

namespace jax_softmax::cuda::attention {

inline constexpr int kDeepest = 256;
inline constexpr int kDepthStep = 8;  // The entries of one 16-byte access.
inline constexpr int kLongestSequence = (1 << 30) - 1;

// A dense array [sequences, tokens, heads, depth]. A *row* is the last axis.
struct Tokens {
  void* data = nullptr;
  DType dtype = DType::kBFloat16;
  int tokens = 0, heads = 0, depth = 0;

  JS_INLINE int64_t row(int sequence, int token, int head) const {
    return (int64_t{sequence} * tokens + token) * heads + head;
  }
  JS_INLINE char* at(int64_t row) const {
    return static_cast<char*>(data) + row * depth * size_of(dtype);
  }
};

// Finds a head's item in an operand that is broadcast over sequences, key heads or members.
struct HeadMap {
  RowMap groups;
  int member_stride = 0;
};

template <class Entry>
struct PerHead {
  const Entry* data = nullptr;
  HeadMap heads;

  JS_INLINE Entry at(int group, int member, Entry absent) const {
    return data ? data[heads.groups.offset(group) + member * heads.member_stride] : absent;
  }
};

// A matrix for each head. An index past the last line or column repeats it, which broadcasts.
struct WordMatrices {
  const uint32_t* data = nullptr;
  int lines = 0, columns = 0;
};

inline constexpr int kWordBits = 32;
inline constexpr int kMarkedSide = 64;
inline constexpr uint32_t kKeepsSome = 1, kMasksSome = 2;

// A boolean array [queries, keys] for each head, as `launch_pack_mask` leaves it.
struct PackedMask {
  HeadMap heads;
  WordMatrices bits;        // [keys / 32, queries]
  WordMatrices transposed;  // [queries / 32, keys]. Only the keys' gradient reads it.
  WordMatrices marks;       // [queries / 64, keys / 64], each kKeepsSome, kMasksSome or both.
};

struct MaskPacking {
  const uint8_t* mask = nullptr;  // [heads, queries, keys]
  int64_t heads = 0;
  int queries = 0, keys = 0;
  uint32_t *marks = nullptr, *bits = nullptr, *transposed = nullptr;  // The last may be null.
};

// A matrix [queries, keys] for each head. Either size may be 1.
struct Bias {
  const void* data = nullptr;
  bool is_float32 = false;  // Otherwise it has the queries' dtype.
  HeadMap heads;
  int matrices = 0, queries = 0, keys = 0;
};

// What the forward and backward passes share. No size is 0.
struct Inputs {
  int sequences = 0, members = 0;
  Tokens query, key, value;

  PerHead<float> scale, sink;
  PerHead<int32_t> query_offset, lengths;
  int64_t left = -1, right = -1;  // The window's sides. A negative one is no limit.
  float softcap = 0;
  float fill = INFINITY;  // +inf leaves masked entries out.
  bool mask_is_added = false;
  Bias bias;
  PackedMask where, dropout;

  bool is_portable = false;  // For tests: leaves Hopper's own instructions unused.

  JS_INLINE int groups() const { return sequences * key.heads; }
  JS_INLINE bool has_finite_fill() const { return fill > -INFINITY && fill < INFINITY; }
};

// What the forward pass saves for the backward one.
struct Residuals {
  // One for each row. A weight is 2^((score - max) * rate - log_sum), where `Logits` gives the
  // rate. A single log-sum-exp would lose `log_sum` beside a large maximum.
  float *max = nullptr, *log_sum = nullptr;
  // What rounding took from the output. Where one key has most of a row's weight, its gradient is a
  // small difference from d_output . output, which 16 bits of the output would swamp.
  Tokens remainder;
};

struct Forward {
  Inputs in;
  Tokens output;
  float* lse = nullptr;
  Residuals residuals;       // Optional, and only with one piece.
  bool packs_heads = false;  // A block's rows run over a group's members, and then its queries.
  int pieces = 1;            // Of the keys. Each takes every `pieces`-th tile.
  float* scratch = nullptr;  // With several pieces: depth + 2 floats for each piece and row.
};

// What the queries' kernel leaves in the scratch for the other two, for each head. Each is padded
// to kScratchRows queries.
enum ScratchLine : int { kMaxLine, kLogSumLine, kDeltaLine, kFillLine, kScratchLines };
inline constexpr int kScratchRows = 128;

// The bias's gradient is [owners, rows, columns]. An owner sums over `sharers` heads, and over the
// queries and keys that equal its row and column modulo those sizes.
struct BiasGradient {
  void* data = nullptr;
  bool is_float32 = false;
  int rows = 0, columns = 0;
  int owners = 0, sharers = 0;
  RowMap head_of_owner, head_of_sharer;  // A head's number is the sum of the two.
  RowMap matrix_of_owner;
  int64_t zeroed_bytes = 0;  // Set if the array has copies that no owner writes.
};
inline constexpr int kBiasRowStep = 128, kBiasColumnStep = 64;

struct Backward {
  Inputs in;
  Tokens output, d_output;
  Residuals residuals;
  const float* d_lse = nullptr;  // Optional.
  float* scratch = nullptr;

  Tokens d_query;
  // The rest are optional.
  Tokens d_key, d_value;  // With a head for each piece of each group's members.
  float* d_scale = nullptr;
  float* delta = nullptr;  // Of each row: the sum of d_output * output, less d_lse.
  BiasGradient d_bias;

  JS_INLINE int padded_queries() const { return round_up(in.query.tokens, kScratchRows); }
  JS_INLINE float* scratch_line(int group, int member, int line) const {
    return scratch +
           ((int64_t{group} * in.members + member) * kScratchLines + line) * padded_queries();
  }
};

}  // namespace jax_softmax::cuda::attention
