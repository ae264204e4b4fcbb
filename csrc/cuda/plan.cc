#include "cuda/plan.h"

#include <numeric>

#include "cuda/geometry.h"

namespace jax_softmax::cuda {
namespace {

constexpr int kWarp = 32;

int ceil_power_of_two(int64_t n) {
  int power = 1;
  while (power < n && power < 1 << 30) power *= 2;
  return power;
}

Plan refuse(const char* why) {
  Plan plan;
  plan.refusal = why;
  return plan;
}

class Planner {
 public:
  Planner(const Problem& problem, const Request& request, const DeviceFacts& device)
      : rows_(problem.rows), request_(request), device_(device) {
    if (request.without_clusters) device_.max_cluster_blocks = 1;
    size_ = size_of(rows_.values.dtype);
    fused_ = problem.options.any();
    pack_ = kPackBytes / std::max(size_, rows_.cotangent.data ? size_of(rows_.cotangent.dtype) : 0);
    for (const Array* array : {&rows_.values, &rows_.cotangent, &rows_.out}) {
      if (!array->data) continue;
      const int64_t stride = rows_.outer > 1 ? array->outer_stride : rows_.width * rows_.inner;
      fused_ |= array->dtype != rows_.values.dtype;
      dense_ &= stride == rows_.width * rows_.inner;
      packable_ &= reinterpret_cast<uintptr_t>(array->data) % kPackBytes == 0 &&
                   (array->column_stride == rows_.inner || rows_.width == 1) &&
                   (rows_.outer == 1 || (stride - rows_.values.outer_stride) % pack_ == 0);
    }
    ragged_ = rows_.width % pack_ != 0 || (rows_.outer > 1 && rows_.values.outer_stride % pack_);
    packs_ = std::max<int64_t>(rows_.width / pack_, 1);
    row_bytes_ = packs_ * kPackBytes * input_count(rows_);
  }

  Plan forced(Schedule schedule) const {
    switch (schedule) {
      case Schedule::kOnline:
        return online(256);
      case Schedule::kSpan:
        return span();
      case Schedule::kWarp:
      case Schedule::kBlock:
        return held(schedule);
      case Schedule::kStaged:
      case Schedule::kCluster:
      case Schedule::kSplit:
        return staged(schedule);
      default:
        return columns(schedule);
    }
  }

  Plan best() const {
    const auto first = [&](std::initializer_list<Schedule> schedules) {
      for (const Schedule schedule : schedules) {
        if (const Plan plan = forced(schedule); !plan.refusal) return plan;
      }
      return online(256);
    };
    if (rows_.inner > 1) {
      if (rows_.width <= 512) return first({Schedule::kSpan, Schedule::kColumns});
      return first({Schedule::kColumnsCluster, Schedule::kColumnsSplit, Schedule::kColumns});
    }
    if (ragged_ && rows_.width < 128) return first({Schedule::kSpan, Schedule::kWarp});
    if (row_bytes_ <= 64 << 10)
      return first({Schedule::kWarp, Schedule::kBlock, Schedule::kStaged});
    if (row_bytes_ <= 1 << 20)
      return first({Schedule::kCluster, Schedule::kSplit, Schedule::kStaged});
    return first({Schedule::kSplit, Schedule::kStaged});
  }

  Plan online(int threads) const {
    Plan plan = start(Schedule::kOnline, 1);
    plan.fused = true;
    plan.threads = plan.lanes = threads;
    return plan;
  }

 private:
  Plan start(Schedule schedule, int pack) const {
    Plan plan;
    plan.schedule = schedule;
    plan.fused = fused_;
    plan.pack = pack;
    return plan;
  }

  Plan span() const {
    Plan plan = start(Schedule::kSpan, 1);
    const int most_slots = fused_ ? kFusedSpanSlots : kSpanSlots;
    const int64_t slab = rows_.width * rows_.inner;
    const int multiple = 8 / std::gcd<int64_t>(slab, 8);
    if (!packable_ || !dense_ || rows_.width > kWarp * most_slots || slab * multiple > 4096) {
      return refuse("span");
    }
    plan.lanes = ceil_power_of_two(ceil_div<int64_t>(rows_.width, most_slots));
    plan.slots = ceil_div<int64_t>(rows_.width, plan.lanes);
    plan.threads = 256;
    plan.slabs = round_up<int64_t>(ceil_div<int64_t>(4096, slab), multiple);
    plan.shared_bytes = SpanGeometry(rows_, plan).shared_bytes;
    return plan;
  }

  Plan held(Schedule schedule) const {
    Plan plan = start(schedule, pack_);
    const int most_slots = fused_ && rows_.op != OpKind::kSoftmax ? 2 : 4;
    const bool warp = schedule == Schedule::kWarp;
    if (!packable_ || rows_.inner > 1 || packs_ > most_slots * (warp ? kWarp : kMaxHeldThreads)) {
      return refuse("held");
    }
    const int lanes = ceil_div<int64_t>(packs_, most_slots);
    plan.lanes = warp ? std::max(ceil_power_of_two(lanes), ragged_ ? 2 * pack_ : 1)
                      : std::max(round_up(lanes, kWarp), 2 * kWarp);
    plan.slots = ceil_div<int64_t>(packs_, plan.lanes);
    plan.threads = warp ? 128 : plan.lanes;
    plan.granule = ragged_ ? std::min(ceil_power_of_two(plan.lanes / 4 + 1), 128 / size_) : 1;
    return plan;
  }

  int most_parts(Meeting meeting) const {
    if (rows_.phase == Phase::kFinish) return 16;
    if (meeting == Meeting::kNone) return 1;
    if (meeting == Meeting::kCluster) return device_.max_cluster_blocks;
    return std::min<int64_t>(request_.scratch_words_per_row / summary_words(rows_),
                             device_.multiprocessors);
  }

  Plan staged(Schedule schedule) const {
    Plan plan = start(schedule, pack_);
    if (!packable_ || rows_.inner > 1) return refuse("staged");
    if (schedule != Schedule::kStaged) {
      plan.parts = std::min<int64_t>(std::max<int64_t>(ceil_div<int64_t>(row_bytes_, 64 << 10), 2),
                                     most_parts(meeting_of(rows_, plan)));
      if (plan.parts < 2) return refuse("parts");
    }
    plan.threads = plan.lanes = 256;
    plan.slots = 16 / input_count(rows_);
    plan.granule = 128 / size_;
    plan.shared_bytes = StagedGeometry(rows_, plan).shared_bytes;
    return plan;
  }

  Plan columns(Schedule schedule) const {
    if (rows_.inner == 1) return refuse("columns");
    const bool whole = rows_.inner % pack_ == 0;
    const bool folds =
        rows_.inner * rows_.width % pack_ == 0 && rows_.inner < 32 && rows_.op != OpKind::kLoss;
    Plan plan = start(schedule, packable_ && !fused_ && (whole || folds) ? pack_ : 1);
    plan.lanes = plan.pack > 1 && !whole
                     ? std::lcm<int>(rows_.inner, pack_) / pack_
                     : std::min<int64_t>(rows_.inner / plan.pack, plan.pack > 1 ? 8 : 32);
    plan.threads = 128 / plan.lanes * plan.lanes;
    plan.slots = 8;
    if (schedule != Schedule::kColumns) {
      plan.parts = std::min(5, most_parts(meeting_of(rows_, plan)));
      if (plan.parts < 2) return refuse("parts");
    }
    plan.shared_bytes = ColumnsGeometry(rows_, plan).shared_bytes;
    return plan;
  }

  const Rows& rows_;
  const Request& request_;
  DeviceFacts device_;
  int size_, pack_;
  int64_t packs_, row_bytes_;
  bool fused_, ragged_, dense_ = true, packable_ = true;
};

int merge_pack(const Partitions& in, std::initializer_list<const void*> arrays) {
  const int pack = kPackBytes / size_of(in.dtype);
  bool packable = in.depth % pack == 0;
  for (const void* array : arrays) packable &= reinterpret_cast<uintptr_t>(array) % kPackBytes == 0;
  return packable ? pack : 1;
}

}  // namespace

Plan plan_rows(const Problem& problem, const Request& request, const DeviceFacts& device) {
  const Planner planner(problem, request, device);
  if (request.block_size) return planner.online(request.block_size);
  return request.schedule ? planner.forced(*request.schedule) : planner.best();
}

MergePlan plan_merge(const MergeProblem& problem, const DeviceFacts&) {
  const Partitions& in = problem.in;
  MergePlan plan{merge_pack(in, {in.partials, problem.out})};
  plan.slots = 4;
  plan.groups = std::min(ceil_power_of_two(ceil_div<int64_t>(in.count, 4)), 64);
  plan.cells = plan.groups == 1 ? 128 : std::max(32 / plan.groups, 4);
  return plan;
}

MergePlan plan_merge(const MergeGradProblem& problem, const DeviceFacts&) {
  const Partitions& in = problem.in;
  MergePlan plan{merge_pack(in, {in.partials, problem.out_cotangent, problem.partials_grad})};
  plan.cells = std::min(ceil_power_of_two(in.depth / plan.pack), kWarp);
  plan.groups = std::clamp(ceil_power_of_two(in.count / 2), kWarp / plan.cells, 256 / plan.cells);
  return plan;
}

}  // namespace jax_softmax::cuda
