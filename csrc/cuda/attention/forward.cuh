// Attention's forward pass. A block keeps a tile of queries, and passes over the tiles of keys that
// they need. Each row carries the online softmax's summary, and an output that follows its maximum.
#pragma once

#include "cuda/attention/bias.cuh"
#include "cuda/attention/block.cuh"
#include "cuda/attention/logits.cuh"

namespace jax_softmax::cuda::attention {

// A logit this far below the log-sum-exp has a weight that float32 rounds to 0.
inline constexpr float kNegligibleGap = 104;

template <class C>
class ForwardBlock {
  using P = typename C::Products;
  using T = typename C::T;
  static constexpr int kColumns = C::kColumns;
  static constexpr bool kPacksHeads = C::kRole == Role::kFewQueries;

 public:
  static constexpr int kRows = C::kTeams * kTeamRows;
  using QueryTile = SharedTile<kRows, C::kDepth>;
  using KeyTile = SharedTile<kColumns, C::kDepth>;  // Also of values. They take slots in turn.
  using Biases = BiasTiles<C, kRows>;
  using Slots = Ring<C, QueryTile::kBytes, KeyTile::kBytes + Biases::kSlotBytes>;

  struct Launch {
    typename P::Source keys, values;
    typename Biases::Source bias;
    Forward problem;
    BlockOrder order;
    Radix members, pieces;
    Pass pass;
  };

  __device__ __forceinline__ explicit ForwardBlock(const Launch& launch)
      : launch_(launch), problem_(launch.problem), in_(problem_.in) {}

  __device__ __forceinline__ void run() {
    if (!launch_.order.find(place_)) return;
    // The last queries come first, since under a causal mask they take longest.
    int tile = launch_.order.last_step() - place_.step;
    piece_ = launch_.pieces.take_digit(tile);
    first_row_ = tile * kRows;
    if (!__syncthreads_or(!weighs_fill() || fill_has_weight())) return;
    split_roles<C>([&] { produce(); }, [&] { compute(); });
  }

 private:
  __device__ __forceinline__ int rows_in_all() const {
    return in_.query.tokens * (kPacksHeads ? in_.members : 1);
  }
  struct Query {
    int token, member;
  };
  __device__ __forceinline__ Query query_of(int row) const {
    int token = min(first_row_ + row, rows_in_all() - 1);
    const int member = kPacksHeads ? launch_.members.take_digit(token) : place_.share;
    return {token, member};
  }
  __device__ __forceinline__ int64_t number_of(int row) const {
    const auto [token, member] = query_of(row);
    return in_.query.row(place_.sequence, token, place_.key_head * in_.members + member);
  }

  __device__ __forceinline__ bool weighs_fill() const { return launch_.pass == Pass::kWithFill; }

  // By the log-sum-exp of the kept entries, which the first pass has left.
  __device__ __forceinline__ bool fill_has_weight() const {
    const float limit = in_.has_finite_fill() ? in_.fill + kNegligibleGap : -INFINITY;
    return threadIdx.x < kRows && problem_.lse[number_of(threadIdx.x)] <= limit;
  }

  __device__ __forceinline__ void produce() {
    const Masks<C> masks(in_, place_.group);
    const Range members =
        kPacksHeads ? Range{0, in_.members} : Range{place_.share, place_.share + 1};
    const Range queries{query_of(0).token, query_of(kRows - 1).token + 1};
    const Biases biases(in_, launch_.bias, place_.group);
    const auto put = [&](int column, bool is_mixed) {
      const auto copy = [&](const typename P::Source& source, uint32_t to, Barrier barrier) {
        P::copy_tile(KeyTile{to}, source, place_.sequence, column, place_.key_head, barrier);
      };
      ring_.put({column, is_mixed}, KeyTile::kBytes + biases.staged_bytes(),
                [&](uint32_t to, Barrier barrier) {
                  copy(launch_.keys, to, barrier);
                  biases.stage(KeyTile{to}.end(), place_.share, first_row_, column, barrier);
                });
      ring_.put({column, is_mixed}, KeyTile::kBytes,
                [&](uint32_t to, Barrier barrier) { copy(launch_.values, to, barrier); });
    };
    for_each_tile(
        in_, masks, members, queries, piece_, problem_.pieces,
        weighs_fill() && in_.has_finite_fill(), [](int) { return true; }, put);
    ring_.put_end();
  }

  // Of a thread's two rows.
  struct Summary {
    float max[2] = {-FLT_MAX, -FLT_MAX};  // Never -inf, so that no step computes inf - inf.
    float sum[2] = {};                    // Of this thread's columns.
    int keeps_a_key = 0;                  // A bit a row.
  };

  __device__ __forceinline__ void compute() {
    const QueryTile queries{ring_.resident()};
    start_tile_copy<C::kComputingThreads>(queries, in_.query,
                                          [&](int row) { return number_of(row); });
    const Masks<C> masks(in_, place_.group);
    const Logits<C> logits(in_, place_.group);
    const Biases biases(in_, launch_.bias, place_.group);
    OwnRows rows;
    for_each_index<2>([&](int row) {
      rows.index[row] = query_of(own_row(row, C::kTeams)).token;
      rows.member[row] = query_of(own_row(row, C::kTeams)).member;
    });
    wait_for_copies();
    sync_teams<C>();

    const int team_row = warp() / 4 * kTeamRows;
    const Turns<C> turns;
    Summary summary;
    Fragment<C::kDepth> output{};
    Fragment<kColumns> scores;
    Rounded<T, kColumns> weights;
    float shrink[2];

    // Leaves the tile's weights in `scores`, once all products but the newest `spared` are done.
    const auto weigh = [&](const Slot& keys, auto spared) {
      const Note note = keys.note;
      const auto kept = masks.kept(rows, note.column, note.is_mixed);
      P::template finish<decltype(spared)::value>(scores);
      logits.apply(scores, [](int, int, float) {});
      biases.add(scores, KeyTile{keys.address}.end(), rows, note.column, kept);
      ring_.release(keys);
      mask(scores, note, kept, logits, summary);
      add_to_summary(scores, logits.rate(), summary, shrink);
      if (masks.has_dropout()) {
        masks.undropped(rows, note.column).replace_others(scores, 0);
      }
    };

    if (Slot keys = ring_.take(); !keys.note.is_end()) {
      P::template multiply<T>(scores, queries, team_row, KeyTile{keys.address});
      weigh(keys, std::integral_constant<int, 0>{});
      weights.set(scores);
      Slot values = take_values(masks.band.columns);
      // One tile's weights meet their values while the next tile's weights are computed.
      while (!(keys = ring_.take()).note.is_end()) {
        turns.wait();
        P::template multiply<T>(scores, queries, team_row, KeyTile{keys.address});
        P::template accumulate<T>(output, weights, KeyTile{values.address});
        turns.pass();
        weigh(keys, std::integral_constant<int, 1>{});
        P::template finish<0>(output);
        ring_.release(values);
        output.each([&](float& entry, int row, int) { entry *= shrink[row]; });
        weights.set(scores);
        values = take_values(masks.band.columns);
      }
      P::template accumulate<T>(output, weights, KeyTile{values.address});
      P::template finish<0>(output);
    }
    for_each_index<2>([&](int row) { write(output, summary, logits, row); });
  }

  __device__ __forceinline__ Slot take_values(int length) {
    const Slot values = ring_.take();
    if (length < min(values.note.column + kColumns, in_.key.tokens)) {
      scrub_tile<T, C::kComputingThreads>(KeyTile{values.address}, length - values.note.column);
      sync_teams<C>();
    }
    return values;
  }

  __device__ __forceinline__ void mask(Fragment<kColumns>& scores, Note note,
                                       const Bits<kColumns>& kept, const Logits<C>& logits,
                                       Summary& summary) const {
    if (!note.is_mixed) {
      summary.keeps_a_key = 3;
      return;
    }
    summary.keeps_a_key |= kept.has_any(0) | kept.has_any(1) << 1;
    kept.replace_others(scores, weighs_fill() ? logits.fill() : -INFINITY);
    if (weighs_fill()) {
      const int keys_left = in_.key.tokens - note.column - own_column();
      scores.each(
          [&](float& entry, int, int column) { entry = column < keys_left ? entry : -INFINITY; });
    }
  }

  // Turns logits into weights. `shrink` is what the new maximum does to the earlier weights.
  static __device__ __forceinline__ void add_to_summary(Fragment<kColumns>& tile, float rate,
                                                        Summary& summary, float (&shrink)[2]) {
    float max[2] = {summary.max[0], summary.max[1]};
    tile.each([&](float entry, int row, int) { max[row] = fmaxf(max[row], entry); });
    for_each_index<2>([&](int row) {
      max[row] = quad_max(max[row]);
      shrink[row] = power_of_two((summary.max[row] - max[row]) * rate);
      summary.max[row] = max[row];
      summary.sum[row] *= shrink[row];
    });
    tile.each([&](float& entry, int row, int) {
      // One fused step would round max * rate first, which large logits do not survive.
      entry = power_of_two((entry - max[row]) * rate);
      summary.sum[row] += entry;
    });
  }

  __device__ __forceinline__ void write(Fragment<C::kDepth>& output, const Summary& summary,
                                        const Logits<C>& logits, int row) const {
    const int own = own_row(row, C::kTeams);
    const float sum = quad_sum(summary.sum[row]);
    const float max = sum == 0 ? -FLT_MAX : logits.logit_of(summary.max[row]);
    const float sink =
        piece_ == 0 ? in_.sink.at(place_.group, query_of(own).member, -INFINITY) : -INFINITY;
    const float top = fmaxf(max, sink), shrink = Math::exp(max - top);
    const float total = sum * shrink + Math::exp(sink - top);

    // As in softmax, a row whose logits are all -inf is NaN. A piece cannot tell yet.
    const bool has_logits = summary.keeps_a_key >> row & 1 || in_.fill == -INFINITY;
    const float without_weight = has_logits && problem_.pieces == 1 ? NAN : 0;
    const float factor = total == 0 ? without_weight : shrink * Math::reciprocal(total);

    const int64_t rows = in_.query.row(in_.sequences, 0, 0);
    const bool exists = first_row_ + own < rows_in_all();
    const int64_t number = exists ? piece_ * rows + number_of(own) : -1;
    const Partials partials(problem_);
    Tokens to = problem_.output;
    if (problem_.pieces > 1) to = partials.outputs;
    store_row<T>(output, row, factor, to, number);
    const Residuals& residuals = problem_.residuals;
    if (residuals.max) {
      output.each([&](float& entry, int of_row, int) {
        if (of_row != row) return;
        entry = __fmul_rn(entry, factor);
        entry -= static_cast<float>(static_cast<T>(entry));
      });
      store_row<T>(output, row, 1, residuals.remainder, number);
    }
    if (!exists || own_column() != 0) return;
    if (problem_.pieces > 1) {
      partials.max[number] = top;
      partials.sum[number] = total;
      return;
    }
    problem_.lse[number] = top + Math::log(total);
    if (!residuals.max) return;
    residuals.max[number] = summary.max[row];
    residuals.log_sum[number] = sum == 0 ? INFINITY : __log2f(total) + (top - max) * kLog2E;
  }

  const Launch& launch_;
  const Forward& problem_;
  const Inputs& in_;
  Slots ring_;
  Place place_;
  int first_row_, piece_;
};

template <class P>
cudaError_t Kernels<P>::forward(const Forward& problem, Pass pass, cudaStream_t stream) {
  const Inputs& in = problem.in;
  const auto enqueue_for = [&](auto config) {
    using C = decltype(config);
    using Block = ForwardBlock<C>;
    const int shares = problem.packs_heads ? 1 : in.members;
    const int64_t tiles =
        ceil_div<int64_t>(int64_t{in.query.tokens} * in.members / shares, Block::kRows);
    const BlockOrder order(in, shares, tiles * problem.pieces,
                           bytes_of_head(in.key, in.value) / shares);
    typename Block::Launch launch{
        {}, {}, {}, problem, order, Radix(in.members), Radix(problem.pieces), pass};
    JS_TRY(P::describe(launch.keys, in.key, in.sequences, C::kColumns));
    JS_TRY(P::describe(launch.values, in.value, in.sequences, C::kColumns));
    JS_TRY(launch.bias.describe(in.bias));
    return enqueue_blocks<C, Block>(order.blocks(), launch, stream);
  };
  return problem.packs_heads ? visit_config<P, Role::kFewQueries>(in, enqueue_for)
                             : visit_config<P, Role::kForward>(in, enqueue_for);
}

}  // namespace jax_softmax::cuda::attention
