// Finds a row in an operand that is broadcast along some of the batch axes.
#pragma once

#include <cstdint>
#include <optional>

#include "core/portable.h"

namespace jax_softmax {

// Division of any non-negative int64 by a fixed number, as a multiplication: a GPU has no divider.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t divisor) {
    while ((uint64_t{1} << shift_) < static_cast<uint64_t>(divisor)) ++shift_;
    const unsigned __int128 scaled = static_cast<unsigned __int128>(1) << (63 + shift_);
    multiplier_ = static_cast<uint64_t>((scaled + divisor - 1) / divisor);
  }

  JS_INLINE int64_t divide(int64_t n) const {
    const uint64_t doubled = static_cast<uint64_t>(n) << 1;
#ifdef __CUDA_ARCH__
    return __umul64hi(doubled, multiplier_) >> shift_;
#else
    return static_cast<uint64_t>(static_cast<unsigned __int128>(doubled) * multiplier_ >> 64) >>
           shift_;
#endif
  }

 private:
  friend class RowMap;

  uint64_t multiplier_ = uint64_t{1} << 63;
  int32_t shift_ = 0;
};

// A RowMap in bytes, for row numbers under 2**31. Each term takes a GPU three instructions.
struct ShortRowMap {
  static constexpr int kMaxJumps = 2;

  int32_t stride = 0;
  int32_t jump_count = 0;
  struct {
    uint32_t multiplier = 0, shift = 0;
    int32_t size = 0;
  } jumps[kMaxJumps];

  JS_INLINE const char* moved(const char* first, uint32_t row) const {
    first += int64_t{static_cast<int32_t>(row)} * stride;
    if (jump_count == 0) return first;
    for_each_index<kMaxJumps>([&](int i) JS_INLINE_LAMBDA {
      const uint32_t scaled = uint64_t{2 * row} * jumps[i].multiplier >> 32;
      first += int64_t{static_cast<int32_t>(scaled >> jumps[i].shift)} * jumps[i].size;
    });
    return first;
  }
};

// Maps a row's number to an element offset. Each place where the operand's strides stop being
// contiguous adds one term, (row / rows before that place) * jump.
class RowMap {
 public:
  static constexpr int kMaxJumps = 6;

  // Describe the batch axes from the innermost outwards, with stride 0 where broadcast.
  // Returns false when the operand needs more than kMaxJumps terms.
  [[nodiscard]] bool add_axis(int64_t size, int64_t stride) {
    if (size <= 1) return true;
    if (rows_ == 1) {
      stride_ = stride;
    } else if (stride != contiguous_stride_) {
      if (jump_count_ == kMaxJumps) return false;
      jumps_[jump_count_++] = {Divisor(rows_), stride - contiguous_stride_};
    }
    rows_ *= size;
    contiguous_stride_ = stride * size;
    return true;
  }

  JS_INLINE int64_t offset(int64_t row) const {
    int64_t offset = row * stride_;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0; i < jump_count_; ++i) offset += jumps_[i].period.divide(row) * jumps_[i].size;
    return offset;
  }

  // For elements of that many bytes. Nothing if the terms are too many or too large.
  std::optional<ShortRowMap> shortened(int size) const {
    bool fits = jump_count_ <= ShortRowMap::kMaxJumps;
    const auto in_bytes = [&](int64_t elements) {
      fits &= elements >= INT32_MIN / size && elements <= INT32_MAX / size;
      return static_cast<int32_t>(fits ? elements * size : 0);
    };
    ShortRowMap map{in_bytes(stride_), jump_count_, {}};
    for (int i = 0; fits && i < jump_count_; ++i) {
      const Divisor& period = jumps_[i].period;
      map.jumps[i] = {static_cast<uint32_t>(((period.multiplier_ - 1) >> 32) + 1),
                      static_cast<uint32_t>(period.shift_), in_bytes(jumps_[i].size)};
    }
    return fits ? std::optional(map) : std::nullopt;
  }

 private:
  struct Jump {
    Divisor period;
    int64_t size = 0;
  };

  int32_t jump_count_ = 0;
  int64_t stride_ = 0;
  Jump jumps_[kMaxJumps];
  int64_t rows_ = 1;
  int64_t contiguous_stride_ = 0;
};

}  // namespace jax_softmax
