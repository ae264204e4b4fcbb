#include "cpu/simd/peaks.h"

#include "cpu/simd/pack.h"
#include "cpu/simd/views.h"

namespace jax_softmax::cpu::JS_ISA {
namespace {

using Peak = Summary<VectorMath, ExpSum>;

// read(position) gives a Pack. Four maxima are in flight, which hides the latency of each.
template <class Format, class Read>
JS_INLINE Floats max_of_packs(int64_t step, int64_t last, Read read) {
  constexpr int kVectors = Pack<Format>::kVectors, kPacks = 4 / kVectors;
  Peak peaks[4] = {Peak::empty(), Peak::empty(), Peak::empty(), Peak::empty()};
  const auto cover = [&](int i, int64_t at) JS_INLINE_LAMBDA {
    const Pack<Format> pack = read(at);
    for_each_index<kVectors>(
        [&](int v) JS_INLINE_LAMBDA { peaks[i * kVectors + v].cover(pack.vectors[v], splat(0)); });
  };
  // The last packs, which may repeat each other or those of the loop.
  for_each_index<kPacks>([&](int i) JS_INLINE_LAMBDA { cover(i, last - lesser(i * step, last)); });
  for (int64_t at = 0; at + (kPacks - 1) * step < last; at += kPacks * step) {
    for_each_index<kPacks>([&](int i) JS_INLINE_LAMBDA { cover(i, at + i * step); });
  }
  peaks[0].cover(VectorMath::max(peaks[1].max, VectorMath::max(peaks[2].max, peaks[3].max)),
                 splat(0));
  peaks[0].clamp();
  return peaks[0].max;
}

template <bool kHasMask>
JS_INLINE Floats max_along(const TileView<kHasMask>& view, int input) {
  if (view.count == 0) return Peak::empty().max;
  return max_of_packs<Float32>(view.step, view.last, [&](int64_t at) JS_INLINE_LAMBDA {
    return Pack<Float32>{view.input(input, at)};
  });
}

template <class Format>
JS_INLINE Floats max_along(const RowView<Format>& view, int input) {
  using P = Pack<Format>;
  return max_of_packs<Format>(P::kSize, view.last + kLanes - P::kSize,
                              [&](int64_t at)
                                  JS_INLINE_LAMBDA { return P::read(view.row(input) + at); });
}

template <class View, int kInput>
JS_NOINLINE void find_maxima_in(const Tile& tile, float* line) {
  const View first(tile);
  const bool by_lane = View::is_by_lane(tile);
  for (int v = 0, pitch = tile.group.padded_places(); v * kLanes < pitch; ++v, line += kLanes) {
    const Span strands = tile.strands_of(by_lane, v);
    float* const to = by_lane ? line : tile.group.workspace.unfolded;
    for (int s = strands.begin; s < strands.end; ++s) {
      store(to + (s - strands.begin) * kLanes, max_along(first.strand(s), kInput));
    }
    if (!by_lane) store(line, max_of_each(to));
  }
}

}  // namespace

void find_maxima(const Tile& tile, int input, float* line) {
  if (input == 0) {
    visit_view<Kernels::kAll>(tile, [&](auto view) JS_INLINE_LAMBDA {
      find_maxima_in<typename decltype(view)::Type, 0>(tile, line);
    });
  } else {
    visit_view<Kernels::kFloat32Rows>(tile, [&](auto view) JS_INLINE_LAMBDA {
      find_maxima_in<typename decltype(view)::Type, 1>(tile, line);
    });
  }
}

}  // namespace jax_softmax::cpu::JS_ISA
