// The first pass over a tile, which is the same for every op.
#pragma once

#include "cpu/simd/tile.h"

namespace jax_softmax::cpu::JS_ISA {

// Sets a table's line to each row's maximum in that input, clamped as a Summary's is.
void find_maxima(const Tile& tile, int input, float* line);

}  // namespace jax_softmax::cpu::JS_ISA
