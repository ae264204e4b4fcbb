// What belongs to one row besides its entries: the options, the label and the row operands.
#pragma once

#include <climits>

#include "cuda/device/operand.cuh"
#include "cuda/device/softcap.cuh"
#include "cuda/device/streams.cuh"

namespace jax_softmax::cuda {

// A batch becomes the op's entries in two steps, which `read` takes in turn: `load` and `decode`.
// typed_row.cuh has the Row of the typed kernels with options.
//
// Columns count from `first_column`, which keeps them within 32 bits on any row.
template <class Op, class Format>
class Row {
 public:
  using Params = typename Format::Params;

  __device__ __forceinline__ Row(const Params& params, int64_t row, int64_t first_column = 0,
                                 int /*first_pack*/ = 0)
      : params_(params) {
    const auto relative = [&](int64_t column) {
      return static_cast<int>(max(column - first_column, int64_t{-1}));
    };
    if constexpr (Op::kTakesLabels) {
      if (const int32_t* labels = Format::rows(params).labels) label_ = relative(labels[row]);
    }
    if constexpr (Format::kHasOptions) {
      const Options& options = params.options;
      const auto floats = [&](const Operand& operand) {
        return OperandRow(operand, size_of(operand.dtype), row, first_column);
      };
      if (options.lengths.data) length_ = relative(value_for<int32_t>(options.lengths, row));
      if (options.starts.data) start_ = relative(value_for<int32_t>(options.starts, row));
      if (Op::kTakesFill && options.fill.data) fill_ = value_for<float>(options.fill, row);
      where_ = OperandRow(options.where, 1, row, first_column);
      if (Format::kHasBias) bias_ = floats(bias());
      if (has_entry_scales()) {
        scales_ = floats(options.scale);
      } else if (options.scale.data) {
        scale_ = float_for(options.scale, row);
      }
      if (label_ >= length_ || label_ < start_) label_ = -1;
    }
  }

  // What lies outside the row's start and length is not read, unless a fill makes it count and the
  // op has inputs that the fill does not replace.
  template <class B>
  __device__ __forceinline__ unsigned to_read(const B& batch) const {
    return Op::kLogitInputs < kInputCount<Op> && has_fill() ? batch.entries() : in_range(batch);
  }

  template <class B>
  __device__ __forceinline__ void load_bias(const B& batch, InputBits<B::kSlots>& bits) const {
    if constexpr (Format::kHasBias) {
      if (bias().data) bias_.load_floats<Format>(bias(), batch, in_range(batch), bits.bias);
    }
  }

  template <class B>
  __device__ __forceinline__ void prefetch_bias(const B& batch) const {
    if constexpr (Format::kHasBias) {
      if (bias().data && bias().column_stride == 1) bias_.prefetch(bias(), batch, in_range(batch));
    }
  }

  template <class Place, class B>
  __device__ __forceinline__ void load(const Place& place, const B& batch,
                                       InputBits<B::kSlots>& bits) const {
    place.load(batch, to_read(batch), bits);
    load_bias(batch, bits);
  }

  // The entries that the masks keep.
  template <class B>
  __device__ __forceinline__ unsigned kept(const B& batch) const {
    const unsigned range = in_range(batch);
    if constexpr (Format::kHasOptions) {
      const Operand& where = params_.options.where;
      if (where.data && range) return where_.read_flags(where, batch, range);
    }
    return range;
  }

  // Turns the inputs into the op's entries.
  template <class B>
  __device__ __forceinline__ void complete(Pack<Op, B::kEntries>& pack, const B& batch,
                                           const InputBits<B::kSlots>& bits, unsigned keep) const {
    constexpr int kEntries = B::kEntries;
    pack.keep = keep;
    pack.counts = has_fill() ? batch.entries() : keep;
    if constexpr (Op::kTakesLabels) pack.label = label_in(batch);
    for_each_index<kEntries>([&](int i) {
      pack.slope[i] = pack.second_slope[i] = scale_;
      pack.lever[i] = pack.value[i];
    });
    if constexpr (Format::kHasOptions) apply_options(pack, batch, bits);
    if constexpr (Op::kTakesLabels) {
      // Only the label's is ever used, so under masks one register holds it for all.
      uint32_t at_label = 0;
      if (Format::kHasOptions && static_cast<unsigned>(pack.label) < kEntries) {
        for_each_index<kEntries>([&](int i) {  // As arithmetic, or the compiler would index the
                                               // pack, and so move it to local memory.
          at_label |= __float_as_uint(pack.value[i]) & -uint32_t{pack.label == i};
        });
      }
      for_each_index<kEntries>([&](int i) {
        pack.unmasked[i] = Format::kHasOptions ? __uint_as_float(at_label) : pack.value[i];
      });
    }
    if constexpr (Format::kHasOptions) apply_masks<B>(pack);
  }

  template <class Place, class B>
  __device__ __forceinline__ void decode(const Place& place, const B& batch,
                                         const InputBits<B::kSlots>& bits,
                                         Pack<Op, B::kEntries>& pack,
                                         bool /*is_empty*/ = false) const {
    const unsigned keep = kept(batch);
    place.unpack(batch, bits, pack);
    complete(pack, batch, bits, keep);
  }

  // Calls visit(pack).
  template <class Place, class B, class Visit>
  __device__ __forceinline__ void read(const Place& place, const B& batch, Visit visit) const {
    InputBits<B::kSlots> bits;
    load(place, batch, bits);
    Pack<Op, B::kEntries> pack;
    decode(place, batch, bits, pack);
    visit(pack);
  }

 private:
  // An op that takes no logits needs only the options' slope, and under a softcap it is given the
  // logits for that. They take the way of the bias, which it does not need.
  static constexpr bool kTakesLogits = Op::kLogitInputs > 0;

  __device__ const Operand& bias() const {
    return kTakesLogits ? params_.options.bias : params_.options.logits;
  }
  __device__ bool has_entry_scales() const {
    return Format::kGeneral && params_.options.scale.column_stride != 0;
  }
  __device__ bool has_fill() const { return Op::kTakesFill && fill_ != kNoFill; }

  template <class B>
  __device__ __forceinline__ unsigned in_range(const B& batch) const {
    unsigned range = batch.entries();
    if constexpr (Format::kHasOptions) {
      const auto before = [&](int end) {
        unsigned bits = 0;
        for_each_index<B::kSlots>([&](int slot) {
          const int column = batch.column_of(slot);
          bits |= ((1u << min(max(end, column) - column, B::kPack)) - 1) << slot * B::kPack;
        });
        return bits;
      };
      if (params_.options.lengths.data) range &= before(length_);
      if (params_.options.starts.data) range &= ~before(start_);
    }
    return range;
  }

  template <class B>
  __device__ __forceinline__ int label_in(const B& batch) const {
    if (B::kSlots == 1) return label_ - batch.column;
    int label = -1;
    for_each_index<B::kSlots>([&](int slot) {
      const unsigned place = label_ - batch.column_of(slot);
      if (place < B::kPack && slot < batch.count) label = slot * B::kPack + place;
    });
    return label;
  }

  template <class B>
  __device__ __forceinline__ void apply_masks(Pack<Op, B::kEntries>& pack) const {
    constexpr int kEntries = B::kEntries;
    if (kEntries >= 8 && pack.keep == pack.kAll) return;
    const float masked_logit = has_fill() ? fill_ : -INFINITY;
    const auto mask = [&](float* entries, bool are_logits) {
      const unsigned spared = are_logits ? pack.keep : pack.counts;
      for_each_index<kEntries>([&](int i) {
        if (!(spared >> i & 1)) entries[i] = are_logits ? masked_logit : 0;
      });
    };
    mask(pack.value, kTakesLogits);
    if constexpr (kInputCount<Op> > 1) mask(pack.second, Op::kLogitInputs > 1);
    // An empty slot has no entries for a fill to replace.
    if (B::kSlots > 1 && kTakesLogits && has_fill() && pack.counts != pack.kAll) {
      for_each_index<kEntries>([&](int i) {
        if (!(pack.counts >> i & 1)) pack.value[i] = -INFINITY;
      });
    }
  }

  template <class B>
  __device__ __forceinline__ void apply_options(Pack<Op, B::kEntries>& pack, const B& batch,
                                                const InputBits<B::kSlots>& bits) const {
    constexpr int kEntries = B::kEntries;
    const Options& options = params_.options;
    float given_logits[kEntries] = {};
    float* const logits = kTakesLogits ? pack.value : given_logits;
    const auto scale = [&](int i, float by) {
      pack.slope[i] = pack.second_slope[i] = by;
      logits[i] = Math::rounded_product(logits[i], by);
      if (Op::kLogitInputs > 1) pack.second[i] = Math::rounded_product(pack.second[i], by);
    };
    if constexpr (!kTakesLogits && Format::kHasSoftcap) {
      if (bias().data)
        for_each_float<Format, B>(bits.bias, bias().dtype, [&](int i, float x) { logits[i] = x; });
    }
    if (!has_entry_scales()) {
      if (options.scale.data) for_each_index<kEntries>([&](int i) { scale(i, scale_); });
    } else if constexpr (Format::kGeneral) {
      uint4 scales[B::kSlots];
      scales_.load_floats<Format>(options.scale, batch, in_range(batch), scales);
      for_each_float<Format, B>(scales, options.scale.dtype, scale);
    }
    if constexpr (Format::kHasSoftcap) {
      if (options.softcap != 0) {
        cap_in_range<kEntries>(logits, pack.slope, pack.lever, in_range(batch));
        if constexpr (Op::kLogitInputs > 1) {
          cap_in_range<kEntries>(pack.second, pack.second_slope, given_logits, in_range(batch));
        }
      }
    }
    if constexpr (kTakesLogits && Format::kHasBias) {
      if (!bias().data) return;
      for_each_float<Format, B>(bits.bias, bias().dtype, [&](int i, float bias) {
        pack.value[i] += bias;
        if (Op::kLogitInputs > 1) pack.second[i] += bias;
      });
    }
  }

  template <int kEntries>
  __device__ __forceinline__ void cap_in_range(float* logits, float* slopes, float* levers,
                                               unsigned range) const {
    constexpr int kGroup = kEntries < 8 ? kEntries : 8;
    const Softcap<Math> cap(params_.options.softcap);
    for_each_index<kEntries / kGroup>([&](int group) {
      const int first = group * kGroup;
      if (!(range >> first & (1u << kGroup) - 1)) return;
      apply_softcap<kGroup>(cap, logits + first, slopes + first, levers + first);
    });
  }

  const Params& params_;
  OperandRow where_, scales_, bias_;
  float scale_ = 1, fill_ = kNoFill;
  int start_ = 0, length_ = INT_MAX;
  int label_ = -1;
};

// Whether a kernel reads the row operands, and in Phase::kWhole writes the summary.
template <class Op, class Format>
inline constexpr bool kHasRowData = !Format::kIsTyped || !Op::kRowDataIsOption;

template <class Op, class Format>
__device__ __forceinline__ GivenOf<Op> given_for(const Rows& rows, int64_t row) {
  if constexpr (kHasRowData<Op, Format>) return read_given<Math, Op>(rows, row);
  GivenOf<Op> given{};
  given.skips_dear_results = true;
  return given;
}

}  // namespace jax_softmax::cuda
