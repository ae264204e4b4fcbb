// The queries' gradient. A block keeps a tile of queries and of the output's cotangent, and passes
// over the keys and values. The keys' gradient is a kernel of its own, which computes the weights
// again: then no two blocks add to one entry, and the bits are the same every time.
#pragma once

#include "cuda/attention/bias.cuh"
#include "cuda/attention/block.cuh"
#include "cuda/attention/logits.cuh"

namespace jax_softmax::cuda::attention {

template <class C>
class QueryGradBlock {
  using P = typename C::Products;
  using T = typename C::T;
  static constexpr int kColumns = C::kColumns;

 public:
  static constexpr int kRows = C::kTeams * kTeamRows;
  using QueryTile = SharedTile<kRows, C::kDepth>;
  using KeyTile = SharedTile<kColumns, C::kDepth>;  // A slot has the keys, and then the values.
  using Biases = BiasTiles<C, kRows>;
  using Slots = Ring<C, 2 * QueryTile::kBytes, 2 * KeyTile::kBytes + Biases::kSlotBytes>;
  static_assert(kScratchRows % kRows == 0);

  struct Launch {
    typename P::Source keys, values;
    typename Biases::Source bias;
    Backward problem;
    BlockOrder order;
  };

  __device__ __forceinline__ explicit QueryGradBlock(const Launch& launch)
      : launch_(launch), problem_(launch.problem), in_(problem_.in) {}

  __device__ __forceinline__ void run() {
    if (!launch_.order.find(place_)) return;
    member_ = place_.share;
    first_query_ = (launch_.order.last_step() - place_.step) * kRows;
    __syncthreads();
    split_roles<C>([&] { produce(); }, [&] { compute(); });
  }

 private:
  __device__ __forceinline__ bool exists(int row) const {
    return first_query_ + row < in_.query.tokens;
  }
  __device__ __forceinline__ int query_of(int row) const {
    return min(first_query_ + row, in_.query.tokens - 1);
  }
  __device__ __forceinline__ int64_t number_of(int row) const {
    return in_.query.row(place_.sequence, query_of(row), place_.key_head * in_.members + member_);
  }

  __device__ __forceinline__ void produce() {
    bool fill_has_gradient = false;
    if (in_.mask_is_added) {
      const Logits<C> logits(in_, place_.group);
      for (int row = lane(); row < kRows; row += 32) {
        const float *max = problem_.residuals.max, *log_sum = problem_.residuals.log_sum;
        fill_has_gradient |=
            logits.weight(logits.fill(), max[number_of(row)], log_sum[number_of(row)]) > 0;
      }
    }
    const Masks<C> masks(in_, place_.group);
    const Biases biases(in_, launch_.bias, place_.group);
    const auto put = [&](int column, bool is_mixed) {
      const int bytes = 2 * KeyTile::kBytes + biases.staged_bytes();
      ring_.put({column, is_mixed}, bytes, [&](uint32_t to, Barrier barrier) {
        const KeyTile keys{to}, values{keys.end()};
        P::copy_tile(keys, launch_.keys, place_.sequence, column, place_.key_head, barrier);
        P::copy_tile(values, launch_.values, place_.sequence, column, place_.key_head, barrier);
        biases.stage(values.end(), member_, first_query_, column, barrier);
      });
    };
    for_each_tile(
        in_, masks, {member_, member_ + 1}, {first_query_, query_of(kRows - 1) + 1}, 0, 1,
        __any_sync(kAllLanes, fill_has_gradient), [](int) { return true; }, put);
    ring_.put_end();
  }

  __device__ __forceinline__ void compute() {
    const QueryTile queries{ring_.resident()}, cotangents{queries.end()};
    const auto number = [&](int row) { return number_of(row); };
    start_tile_copy<C::kComputingThreads>(queries, in_.query, number);
    start_tile_copy<C::kComputingThreads>(cotangents, problem_.d_output, number);
    const Masks<C> masks(in_, place_.group);
    const Logits<C> logits(in_, place_.group);
    const Biases biases(in_, launch_.bias, place_.group);
    const OwnRows rows{{query_of(own_row(0, C::kTeams)), query_of(own_row(1, C::kTeams))},
                       {member_, member_}};
    float of_row[2][kFillLine];
    for_each_index<2>([&](int row) { summarise(own_row(row, C::kTeams), of_row[row]); });
    write_scratch(of_row, logits);
    wait_for_copies();
    sync_teams<C>();

    const int team_row = warp() / 4 * kTeamRows;
    const Turns<C> turns;
    Fragment<C::kDepth> d_query{};
    for (Slot slot; !(slot = ring_.take()).note.is_end();) {
      const Note note = slot.note;
      const KeyTile keys{slot.address}, values{keys.end()};
      if (masks.band.columns < min(note.column + kColumns, in_.key.tokens)) {
        scrub_tile<T, C::kComputingThreads>(keys, masks.band.columns - note.column);
        sync_teams<C>();
      }
      Fragment<kColumns> scores, gradients;
      turns.wait();
      P::template multiply<T>(scores, queries, team_row, keys);
      P::template multiply<T>(gradients, cotangents, team_row, values);
      turns.pass();
      pull_back(
          scores, gradients, in_, logits, masks, rows, note,
          [&](const auto& kept) { biases.add(scores, values.end(), rows, note.column, kept); },
          [&](int line, int row, int) { return of_row[row][line]; });
      Rounded<T, kColumns> d_scores;
      d_scores.set(gradients);
      P::template accumulate<T>(d_query, d_scores, keys);
      P::template finish<0>(d_query);
      ring_.release(slot);
    }

    if (problem_.d_scale) write_scale_terms(d_query, queries);
    for_each_index<2>([&](int row) {
      const int own = own_row(row, C::kTeams);
      store_row<T>(d_query, row, logits.scale, problem_.d_query, exists(own) ? number_of(own) : -1);
    });
  }

  // A row's first three ScratchLines. A query that does not exist gets weights of 0.
  __device__ __forceinline__ void summarise(int row, float (&lines)[kFillLine]) const {
    const int64_t number = number_of(row);
    float dot = 0;
    for_each_index<C::kDepth / kDepthStep / 4>([&](int i) {
      const int chunk = 4 * i + lane() % 4;
      const auto load = [&](const Tokens& array, float* to) {
        const auto* from = reinterpret_cast<const uint4*>(array.at(number)) + chunk;
        decode<kDepthStep>(chunk * kDepthStep < array.depth ? __ldg(from) : uint4{}, kDTypeOf<T>,
                           to);
      };
      float output[kDepthStep], remainder[kDepthStep], cotangent[kDepthStep];
      load(problem_.output, output);
      load(problem_.residuals.remainder, remainder);
      load(problem_.d_output, cotangent);
      for_each_index<kDepthStep>(
          [&](int j) { dot = fmaf(output[j] + remainder[j], cotangent[j], dot); });
    });
    const float delta = quad_sum(dot) - (problem_.d_lse ? problem_.d_lse[number] : 0);
    lines[kMaxLine] = exists(row) ? problem_.residuals.max[number] : FLT_MAX;
    lines[kLogSumLine] = exists(row) ? problem_.residuals.log_sum[number] : INFINITY;
    lines[kDeltaLine] = exists(row) ? delta : 0;
  }

  // kFillLine has a word for each 16 queries, which says whether the fill has weight in any.
  __device__ __forceinline__ void write_scratch(const float (&of_row)[2][kFillLine],
                                                const Logits<C>& logits) const {
    const auto line = [&](int number) {
      return problem_.scratch_line(place_.group, member_, number);
    };
    bool fill_has_weight = false;
    for_each_index<2>([&](int row) {
      const int own = own_row(row, C::kTeams);
      fill_has_weight |=
          logits.weight(logits.fill(), of_row[row][kMaxLine], of_row[row][kLogSumLine]) > 0;
      if (own_column() != 0) return;
      for_each_index<kFillLine>([&](int i) { line(i)[first_query_ + own] = of_row[row][i]; });
      if (problem_.delta && exists(own)) problem_.delta[number_of(own)] = of_row[row][kDeltaLine];
    });
    fill_has_weight = __any_sync(kAllLanes, fill_has_weight);
    if (lane() == 0) line(kFillLine)[first_query_ / kWarpRows + threadIdx.x / 32] = fill_has_weight;
  }

  // The scale's gradient is the sum of the scores times theirs, which is query . d_query / scale.
  __device__ __forceinline__ void write_scale_terms(Fragment<C::kDepth>& unscaled,
                                                    QueryTile queries) const {
    for_each_index<2>([&](int row) {
      const int own = own_row(row, C::kTeams);
      float dot = 0;
      for_each_index<C::kDepth / kDepthStep>([&](int chunk) {
        const float2 pair =
            from_pair<T>(in_shared<uint32_t>(queries.chunk(own, chunk))[lane() % 4]);
        dot += pair.x * unscaled.at(row, 8 * chunk) + pair.y * unscaled.at(row, 8 * chunk + 1);
      });
      dot = quad_sum(dot);
      if (exists(own) && own_column() == 0) problem_.d_scale[number_of(own)] = dot;
    });
  }

  const Launch& launch_;
  const Backward& problem_;
  const Inputs& in_;
  Slots ring_;
  Place place_;
  int member_, first_query_;
};

template <class P>
cudaError_t Kernels<P>::query_grad(const Backward& problem, cudaStream_t stream) {
  const Inputs& in = problem.in;
  return visit_config<P, Role::kQueryGrad>(in, [&](auto config) {
    using C = decltype(config);
    using Block = QueryGradBlock<C>;
    // The blocks also cover the scratch's padding.
    const int64_t steps = problem.padded_queries() / Block::kRows;
    const BlockOrder order(in, in.members, steps, bytes_of_head(in.key, in.value) / in.members);
    typename Block::Launch launch{{}, {}, {}, problem, order};
    JS_TRY(P::describe(launch.keys, in.key, in.sequences, C::kColumns));
    JS_TRY(P::describe(launch.values, in.value, in.sequences, C::kColumns));
    JS_TRY(launch.bias.describe(in.bias));
    return enqueue_blocks<C, Block>(order.blocks(), launch, stream);
  });
}

}  // namespace jax_softmax::cuda::attention
