// What every columns kernel is launched with.
#pragma once

#include "cuda/device/exchange.cuh"
#include "cuda/plan/tile_geometry.h"
#include "cuda/rows/launch.cuh"

namespace jax_softmax::cuda {

struct TileLaunch {
  TileGeometry geometry;
  Sharing sharing;
  Grid grid;

  TileLaunch(const Launch& launch, float* table)
      : geometry(launch.problem.rows, launch.plan),
        sharing(launch.problem.rows, launch.plan, table),
        grid{launch.problem.rows.outer * geometry.tiles_across * sharing.parts,
             dim3(launch.plan.lanes, launch.plan.threads / launch.plan.lanes),
             launch.plan.shared_bytes, sharing.meeting, sharing.parts} {}
};

}  // namespace jax_softmax::cuda
