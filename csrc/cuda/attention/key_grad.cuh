// The keys' and values' gradients. A block keeps a tile of each, and passes over the queries of
// every head that reads them. Its tiles of scores are transposed: their rows are keys.
#pragma once

#include "cuda/attention/bias.cuh"
#include "cuda/attention/block.cuh"
#include "cuda/attention/logits.cuh"
#include "cuda/attention/streamed_queries.cuh"

namespace jax_softmax::cuda::attention {

template <class C>
class KeyGradBlock {
  using P = typename C::Products;
  using T = typename C::T;
  static constexpr int kColumns = C::kColumns;
  // A team's registers hold both gradients up to this depth. Beyond it, two teams share their keys.
  static constexpr int kOwnDepth = C::kDepth < 128 ? C::kDepth : 128;
  static constexpr int kRowTeams = C::kTeams * kOwnDepth / C::kDepth;

 public:
  static constexpr int kRows = kRowTeams * kTeamRows;
  using KeyTile = SharedTile<kRows, C::kDepth>;
  using Queries = StreamedQueries<C, kColumns>;
  using Biases = BiasTiles<C, kRows>;
  using Slots = Ring<C, 2 * KeyTile::kBytes, Queries::kBytes + Biases::kSlotBytes>;

  struct Launch {
    typename Queries::Sources sources;
    typename Biases::Source bias;
    Backward problem;
    BlockOrder order;
    int pieces;  // Of a group. A block takes every `pieces`-th member.
  };

  __device__ __forceinline__ explicit KeyGradBlock(const Launch& launch)
      : launch_(launch), problem_(launch.problem), in_(problem_.in) {}

  __device__ __forceinline__ void run() {
    if (!launch_.order.find(place_)) return;
    first_key_ = place_.step * kRows;
    __syncthreads();
    split_roles<C>([&] { produce(); }, [&] { compute(); });
  }

 private:
  __device__ __forceinline__ int key_of(int row) const {
    return min(first_key_ + row, in_.key.tokens - 1);
  }

  __device__ __forceinline__ void produce() {
    const Masks<C> masks(in_, place_.group);
    const Biases biases(in_, launch_.bias, place_.group);
    const int first_head = place_.key_head * in_.members;
#pragma unroll 1
    for (int member = place_.share; member < in_.members; member += launch_.pieces) {
      const float* scratch = problem_.scratch_line(place_.group, member, 0);
      const auto fill_has_weight = [&](int query) {
        return Queries::fill_has_weight(problem_, scratch, query);
      };
      const auto put = [&](int query, bool is_mixed) {
        ring_.put({query, is_mixed, member}, Queries::kCopiedBytes + biases.staged_bytes(),
                  [&](uint32_t to, Barrier barrier) {
                    Queries{to}.copy(launch_.sources, problem_, scratch, place_.sequence, query,
                                     first_head + member, barrier);
                    biases.stage(to + Queries::kBytes, member, query, first_key_, barrier);
                  });
      };
      for_each_tile(in_, masks, {member, member + 1}, {first_key_, key_of(kRows - 1) + 1}, 0, 1,
                    in_.has_finite_fill(), fill_has_weight, put);
    }
    ring_.put_end();
  }

  __device__ __forceinline__ void compute() {
    const KeyTile keys{ring_.resident()}, values{keys.end()};
    const auto number = [&](int row) {
      return in_.key.row(place_.sequence, key_of(row), place_.key_head);
    };
    start_tile_copy<C::kComputingThreads>(keys, in_.key, number);
    start_tile_copy<C::kComputingThreads>(values, in_.value, number);
    const Masks<C> masks(in_, place_.group);
    const Biases biases(in_, launch_.bias, place_.group);
    const Logits<C> logits(in_, place_.group);
    wait_for_copies();
    sync_teams<C>();

    const int team = warp() / 4;
    const int team_row = team % kRowTeams * kTeamRows, first_entry = team / kRowTeams * kOwnDepth;
    const auto own_depth = [&](typename Queries::Tile tile) {
      return SharedTile<kColumns, kOwnDepth>{tile.address +
                                             first_entry / kPanelDepth * tile.kPanelBytes};
    };
    const Turns<C> turns;
    Fragment<kOwnDepth> d_key{}, d_value{};
    for (Slot slot; !(slot = ring_.take()).note.is_end();) {
      const Note note = slot.note;
      const Queries tile{slot.address};
      Fragment<kColumns> scores, gradients;
      turns.wait();
      P::template multiply<T>(scores, keys, team_row, tile.queries());
      P::template multiply<T>(gradients, values, team_row, tile.cotangents());
      turns.pass();
      const OwnRows rows{{key_of(own_row(0, kRowTeams)), key_of(own_row(1, kRowTeams))},
                         {note.head, note.head}};
      pull_back(
          scores, gradients, in_, logits, masks, rows, note,
          [&](const auto& kept) {
            biases.add(scores, slot.address + Queries::kBytes, rows, note.column, kept);
          },
          [&](int line, int, int column) {
            const float2 pair = in_shared<float2>(tile.line(line))[column / 2 + lane() % 4];
            return column % 2 ? pair.y : pair.x;
          });
      Rounded<T, kColumns> weights, d_scores;
      weights.set(scores);
      d_scores.set(gradients);
      P::template accumulate<T>(d_value, weights, own_depth(tile.cotangents()));
      P::template accumulate<T>(d_key, d_scores, own_depth(tile.queries()));
      P::template finish<0>(d_value, d_key);
      ring_.release(slot);
    }

    for_each_index<2>([&](int row) {
      const int key = first_key_ + own_row(row, kRowTeams),
                head = place_.key_head * launch_.pieces + place_.share;
      const int64_t at = key < in_.key.tokens ? problem_.d_key.row(place_.sequence, key, head) : -1;
      store_row<T>(d_key, row, logits.scale, problem_.d_key, at, first_entry);
      store_row<T>(d_value, row, 1, problem_.d_value, at, first_entry);
    });
  }

  const Launch& launch_;
  const Backward& problem_;
  const Inputs& in_;
  Slots ring_;
  Place place_;
  int first_key_;
};

template <class P>
cudaError_t Kernels<P>::key_grad(const Backward& problem, cudaStream_t stream) {
  const Inputs& in = problem.in;
  return visit_config<P, Role::kKeyGrad>(in, [&](auto config) {
    using C = decltype(config);
    using Block = KeyGradBlock<C>;
    const int pieces = problem.d_key.heads / in.key.heads;
    const int64_t bytes = bytes_of_head(in.query, problem.d_output) * in.members / pieces;
    const BlockOrder order(in, pieces, ceil_div(in.key.tokens, Block::kRows), bytes);
    typename Block::Launch launch{{}, {}, problem, order, pieces};
    JS_TRY(launch.sources.describe(problem));
    JS_TRY(launch.bias.describe(in.bias));
    return enqueue_blocks<C, Block>(order.blocks(), launch, stream);
  });
}

}  // namespace jax_softmax::cuda::attention
