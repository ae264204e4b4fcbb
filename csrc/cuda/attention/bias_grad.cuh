// The bias's gradient. A block keeps one tile of it in registers, and passes over every head, and
// every tile of scores, to which that tile of the bias was broadcast.
#pragma once

#include "cuda/attention/bias.cuh"
#include "cuda/attention/block.cuh"
#include "cuda/attention/logits.cuh"
#include "cuda/attention/streamed_queries.cuh"

namespace jax_softmax::cuda::attention {

template <class C>
class BiasGradBlock {
  using P = typename C::Products;
  using T = typename C::T;
  static constexpr int kColumns = C::kColumns;

 public:
  static constexpr int kRows = C::kTeams * kTeamRows;
  static_assert(kBiasRowStep % kRows == 0 && kBiasColumnStep % kColumns == 0);
  using KeyTile = SharedTile<kColumns, C::kDepth>;  // A slot has keys, values, and then queries.
  using Queries = StreamedQueries<C, kRows>;
  using Slots = Ring<C, 0, 2 * KeyTile::kBytes + Queries::kBytes>;

  struct Launch {
    typename P::Source keys, values;
    typename Queries::Sources sources;
    Backward problem;
    Radix members, key_heads;
  };

  __device__ __forceinline__ explicit BiasGradBlock(const Launch& launch)
      : launch_(launch), problem_(launch.problem), in_(problem_.in), result_(problem_.d_bias) {
    const unsigned across = ceil_div(result_.columns, kColumns),
                   down = ceil_div(result_.rows, kRows);
    first_column_ = blockIdx.x % across * kColumns;
    first_row_ = blockIdx.x / across % down * kRows;
    owner_ = blockIdx.x / across / down;
  }

  __device__ __forceinline__ void run() {
    __syncthreads();
    split_roles<C>([&] { produce(); }, [&] { compute(); });
  }

 private:
  __device__ __forceinline__ void produce() {
#pragma unroll 1
    for (int query = first_row_; query < in_.query.tokens; query += result_.rows) {
#pragma unroll 1
      for (int key = first_column_; key < in_.key.tokens; key += result_.columns) {
        produce_for_each_head(query, key);
      }
    }
    ring_.put_end();
  }

  __device__ __forceinline__ void produce_for_each_head(int query, int key) {
    const int first_head = result_.head_of_owner.offset(owner_);
    const auto head_of = [&](int sharer) -> int {
      return first_head + result_.head_of_sharer.offset(sharer);
    };
    const auto kept_of = [&](int sharer) {
      int group = head_of(sharer);
      const int member = launch_.members.take_digit(group);
      const Range queries{query, min(query + kRows, in_.query.tokens)};
      const Kept kept =
          Masks<C>(in_, group).of_tile({member, member + 1}, queries, {key, key + kColumns});
      if (kept != Kept::kNone || !in_.mask_is_added) return kept;
      const float* scratch = problem_.scratch_line(group, member, 0);
      return Queries::fill_has_weight(problem_, scratch, query) ? Kept::kSome : kept;
    };
    for_each_kept(0, result_.sharers, 1, kept_of, [&](int sharer, bool is_mixed) {
      const int head = head_of(sharer);
      int group = head;
      const int member = launch_.members.take_digit(group);
      int sequence = group;
      const int key_head = launch_.key_heads.take_digit(sequence);
      const float* scratch = problem_.scratch_line(group, member, 0);
      constexpr int kBytes = 2 * KeyTile::kBytes + Queries::kCopiedBytes;
      ring_.put({key, is_mixed, head, query}, kBytes, [&](uint32_t to, Barrier barrier) {
        const KeyTile keys{to}, values{keys.end()};
        P::copy_tile(keys, launch_.keys, sequence, key, key_head, barrier);
        P::copy_tile(values, launch_.values, sequence, key, key_head, barrier);
        Queries{values.end()}.copy(launch_.sources, problem_, scratch, sequence, query,
                                   key_head * in_.members + member, barrier);
      });
    });
  }

  __device__ __forceinline__ Fragment<kColumns> own_bias() const {
    int group = result_.head_of_owner.offset(owner_);
    const int member = launch_.members.take_digit(group);
    OwnRows rows{{}, {member, member}};
    for_each_index<2>([&](int row) {
      rows.index[row] = min(first_row_ + own_row(row, C::kTeams), in_.query.tokens - 1);
    });
    Bits<kColumns> exists;
    exists.set(
        [&](int, int column) { return bits_below(in_.key.tokens - first_column_ - column); });
    Fragment<kColumns> bias{};
    using Biases = BiasTiles<C, kRows>;
    Biases(in_, typename Biases::Source{}, group).add(bias, 0, rows, first_column_, exists);
    return bias;
  }

  __device__ __forceinline__ void compute() {
    const int team_row = warp() / 4 * kTeamRows;
    Fragment<kColumns> bias = own_bias(), sum{};
    for (Slot slot; !(slot = ring_.take()).note.is_end();) {
      const Note note = slot.note;
      const KeyTile keys{slot.address}, values{keys.end()};
      const Queries tile{values.end()};
      Fragment<kColumns> scores, gradients;
      P::template multiply<T>(scores, tile.queries(), team_row, keys);
      P::template multiply<T>(gradients, tile.cotangents(), team_row, values);

      int group = note.head;
      const int member = launch_.members.take_digit(group);
      const Masks<C> masks(in_, group);
      const Logits<C> logits(in_, group);
      OwnRows rows{{}, {member, member}};
      float of_row[2][kFillLine];
      for_each_index<2>([&](int row) {
        const int own = own_row(row, C::kTeams);
        rows.index[row] = min(note.row + own, in_.query.tokens - 1);
        for_each_index<kFillLine>(
            [&](int i) { of_row[row][i] = in_shared<float>(tile.line(i))[own]; });
      });
      pull_back(
          scores, gradients, in_, logits, masks, rows, note,
          [&](const auto&) {
            scores.each([&](float& entry, int row, int column) { entry += bias.at(row, column); });
          },
          [&](int line, int row, int) { return of_row[row][line]; });
      ring_.release(slot);
      const int keys_left = in_.key.tokens - note.column - own_column();
      sum.each([&](float& entry, int row, int column) {
        if (column < keys_left) entry += gradients.at(row, column);
      });
    }
    write(sum);
  }

  __device__ __forceinline__ void write(Fragment<kColumns>& sum) const {
    const int64_t rows_before = result_.matrix_of_owner.offset(owner_) * result_.rows;
    sum.each([&](float entry, int own, int offset) {
      const int row = first_row_ + own_row(own, C::kTeams);
      const int column = first_column_ + own_column() + offset;
      if (row >= result_.rows || column >= result_.columns) return;
      const int64_t at = (rows_before + row) * result_.columns + column;
      if (result_.is_float32) {
        static_cast<float*>(result_.data)[at] = entry;
      } else {
        static_cast<T*>(result_.data)[at] = static_cast<T>(entry);
      }
    });
  }

  const Launch& launch_;
  const Backward& problem_;
  const Inputs& in_;
  const BiasGradient& result_;
  Slots ring_;
  int owner_, first_row_, first_column_;
};

template <class P>
cudaError_t Kernels<P>::bias_grad(const Backward& problem, cudaStream_t stream) {
  const Inputs& in = problem.in;
  const BiasGradient& result = problem.d_bias;
  return visit_config<P, Role::kBiasGrad>(in, [&](auto config) {
    using C = decltype(config);
    using Block = BiasGradBlock<C>;
    typename Block::Launch launch{{}, {}, {}, problem, Radix(in.members), Radix(in.key.heads)};
    JS_TRY(P::describe(launch.keys, in.key, in.sequences, C::kColumns));
    JS_TRY(P::describe(launch.values, in.value, in.sequences, C::kColumns));
    JS_TRY(launch.sources.describe(problem));
    const int64_t tiles =
        int64_t{ceil_div(result.rows, Block::kRows)} * ceil_div(result.columns, C::kColumns);
    return enqueue_blocks<C, Block>(tiles * result.owners, launch, stream);
  });
}

}  // namespace jax_softmax::cuda::attention
