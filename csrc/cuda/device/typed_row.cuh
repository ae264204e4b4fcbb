// A Row for the kernels that know their dtypes and their kind of options at compile time.
//
// As in a plain kernel, each pack is its own batch. The masks and the bias are only loaded in
// `load`, and first looked at in `decode`, so that all of a thread's loads are in flight together.
#pragma once

#include "cuda/device/format.cuh"
#include "cuda/device/row.cuh"

namespace jax_softmax::cuda {

template <class Op, Variant kVariant, int kPack, DType kInput, DType kBias, DType kOutput>
class Row<Op, TypedWithOptions<kVariant, kPack, kInput, kBias, kOutput>> {
 public:
  // With masks or a bias, `first_column` must be 0, and a pack must start at column `first_pack`.
  __device__ __forceinline__ Row(const TypedProblem& params, uint32_t row, int64_t first_column = 0,
                                 int first_pack = 0)
      : options_(params.options), cap_(params.options.softcap) {
    if constexpr (Op::kTakesLabels) {
      if (const int32_t* labels = params.rows.labels)
        label_ = static_cast<int>(max(labels[row] - first_column, int64_t{-1}));
    }
    if (options_.scale.data) scale_ = float_at(options_.scale.at(row), options_.scale_dtype);
    if constexpr (kHasMasks) {
      if (options_.lengths.data) length_ = column_at(options_.lengths.at(row));
      if (options_.starts.data) start_ = column_at(options_.starts.at(row));
      read_start_ = start_, read_end_ = length_;
      if (Op::kTakesFill && options_.fill.data) {
        fill_ = value_at<float>(options_.fill.at(row));
        // Decided here, since testing a loaded value between loads would wait for them all.
        if (Op::kLogitInputs < kInputCount<Op> && has_fill()) read_start_ = 0, read_end_ = INT_MAX;
      }
      if (options_.where.data) where_ = {options_.where.at(row), options_.where_end, first_pack};
    }
    if constexpr (kHasBias) bias_ = {options_.bias.at(row), first_pack};
  }

  __device__ float scale() const { return scale_; }

  template <int N>
  __device__ __forceinline__ bool to_read(const Batch<N>& batch) const {
    return !kHasMasks || (batch.column < read_end_ && batch.column + N > read_start_);
  }

  template <int N>
  __device__ __forceinline__ void load_bias(const Batch<N>& batch, InputBits<1>& bits) const {
    if constexpr (kHasBias) bias_.template load<N>(batch.column, bits.bias_words);
  }

  template <class Place, int N>
  __device__ __forceinline__ void load(const Place& place, const Batch<N>& batch,
                                       InputBits<1>& bits) const {
    if (!to_read(batch)) return;
    place.load(batch, batch.kAll, bits);
    load_bias(batch, bits);
    load_flags<N>(batch.column, bits.flag_words);
  }

  // The entries that the masks keep, for a schedule that asks before it has the inputs.
  template <class B>
  __device__ __forceinline__ unsigned kept(const B& batch) const {
    constexpr int N = B::kPack;
    uint32_t words[B::kSlots][kFlagWords];
    for_each_index<B::kSlots>([&](int slot) {
      const int column = batch.column_of(slot);
      if (slot < batch.count && to_read(Batch<N>{column})) load_flags<N>(column, words[slot]);
    });
    unsigned keep = 0;
    for_each_index<B::kSlots>(
        [&](int slot) { keep |= kept<N>(batch.column_of(slot), words[slot]) << slot * N; });
    return keep;
  }

  // An empty slot's entries count for nothing. Without masks, it must hold neutral bits.
  template <class Place, int N>
  __device__ __forceinline__ void decode(const Place& place, const Batch<N>& batch,
                                         const InputBits<1>& bits, Pack<Op, N>& pack,
                                         bool is_empty = false) const {
    place.unpack(batch, bits, pack);
    const unsigned keep = kept<N>(batch.column, bits.flag_words);
    complete(pack, batch, bits, kHasMasks && is_empty ? 0 : keep, is_empty);
  }

  template <int N>
  __device__ __forceinline__ void complete(Pack<Op, N>& pack, const Batch<N>& batch,
                                           const InputBits<1>& bits, unsigned keep,
                                           bool is_empty = false) const {
    const bool is_filled = has_fill() && !is_empty;
    const float scale = !kHasMasks && is_empty ? 1 : scale_;
    pack.keep = keep;
    pack.counts = is_filled ? batch.kAll : keep;
    if constexpr (Op::kTakesLabels) pack.label = label_ - batch.column;
    for_each_index<N>([&](int i) {
      pack.slope[i] = scale_;
      pack.lever[i] = pack.value[i];
      if (kTakesLogits) pack.value[i] = Math::rounded_product(pack.value[i], scale);
    });
    if constexpr (has_typed_softcap(kVariant)) {
      if (kHasMasks ? keep != 0 : !is_empty)
        apply_softcap<N>(cap_, pack.value, pack.slope, pack.lever);
    }
    if (kHasBias && !is_empty) {
      float bias[N];
      bias_.template decode<N>(bits.bias_words, bias);
      for_each_index<N>([&](int i) { pack.value[i] += bias[i]; });
    }
    for_each_index<N>([&](int i) { pack.unmasked[i] = pack.value[i]; });
    if (!kHasMasks || (N > 1 && keep == batch.kAll)) return;
    const float masked_logit = is_filled ? fill_ : -INFINITY;
    for_each_index<N>([&](int i) {
      const bool is_kept = keep >> i & 1, counts = pack.counts >> i & 1;
      if (!(kTakesLogits ? is_kept : counts)) pack.value[i] = kTakesLogits ? masked_logit : 0;
      if (!counts) pack.second[i] = 0;
    });
  }

  template <class Place, int N, class Visit>
  __device__ __forceinline__ void read(const Place& place, const Batch<N>& batch,
                                       Visit visit) const {
    InputBits<1> bits;
    Pack<Op, N> pack;
    load(place, batch, bits);
    decode(place, batch, bits, pack);
    visit(pack);
  }

 private:
  static constexpr bool kTakesLogits = Op::kLogitInputs > 0;
  static constexpr bool kHasMasks = has_masks(kVariant);
  static constexpr bool kHasBias = kVariant == Variant::kTypedBiased;
  static_assert(!kHasMasks || (kPack == 8 && !Op::kTakesLabels));
  static_assert(Op::kLogitInputs <= 1 && (kTakesLogits || kVariant <= Variant::kTypedMasked));

  __device__ bool has_fill() const { return kHasMasks && Op::kTakesFill && fill_ != kNoFill; }
  static __device__ int column_at(const char* address) {
    return max(value_at<int32_t>(address), 0);
  }

  template <int N>
  __device__ __forceinline__ void load_flags(int column, uint32_t* words) const {
    if constexpr (kHasMasks) {
      if (options_.where.data) where_.load<N>(column, words);
    }
  }

  template <int N>
  __device__ __forceinline__ unsigned kept(int column, const uint32_t* words) const {
    unsigned keep = Batch<N>::kAll;
    if constexpr (kHasMasks) {
      const auto from = [&](int first) { return __funnelshift_lc(0, ~0u, max(first - column, 0)); };
      keep &= from(start_) & ~from(length_);
      if (options_.where.data) keep &= where_.decode<N>(words);
    }
    return keep;
  }

  const TypedOptions& options_;
  const Softcap<Math> cap_;
  FlagRow where_;
  BiasRow<kBias> bias_;
  float scale_ = 1, fill_ = kNoFill;
  int start_ = 0, length_ = INT_MAX;
  int read_start_, read_end_;  // A fill makes entries count, but replaces only logits.
  int label_ = -1;
};

}  // namespace jax_softmax::cuda
