#include <map>
#include <mutex>

#include "cuda/device/enqueue.cuh"

namespace jax_softmax::cuda {
namespace {

__global__ void probe_kernel() {}

cudaError_t ask_driver(int device, DeviceFacts& facts) {
  int clusters = 0, major = 0, minor = 0;
  const std::pair<int*, cudaDeviceAttr> questions[] = {
      {&facts.multiprocessors, cudaDevAttrMultiProcessorCount},
      {&facts.threads_per_multiprocessor, cudaDevAttrMaxThreadsPerMultiProcessor},
      {&facts.shared_bytes_per_multiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor},
      {&facts.shared_bytes_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin},
      {&clusters, cudaDevAttrClusterLaunch},
      {&major, cudaDevAttrComputeCapabilityMajor},
      {&minor, cudaDevAttrComputeCapabilityMinor}};
  for (const auto& [answer, question] : questions) {
    JS_TRY(cudaDeviceGetAttribute(answer, question, device));
  }

  facts.max_cluster_blocks = 1;
  // Code built for an older GPU runs on a newer one, but has no cluster instructions.
  cudaFuncAttributes built;
  JS_TRY(cudaFuncGetAttributes(&built, probe_kernel));
  facts.architecture = 10 * major + minor;
  facts.built_architecture = built.ptxVersion;
  if (!clusters || built.ptxVersion < 90) return cudaSuccess;

  // Asked for blocks that fill a multiprocessor, so the answer holds for every plan.
  cudaLaunchConfig_t config{};
  config.gridDim = config.blockDim = 1024;
  config.dynamicSmemBytes = facts.shared_bytes_per_block;
  JS_TRY(cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              facts.shared_bytes_per_block));
  JS_TRY(cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  JS_TRY(cudaOccupancyMaxPotentialClusterSize(&facts.max_cluster_blocks, probe_kernel, &config));
  facts.max_cluster_blocks = std::clamp(facts.max_cluster_blocks, 1, kLargestCluster);
  return cudaSuccess;
}

}  // namespace

cudaError_t cached_facts(DeviceFacts& facts) {
  static std::mutex mutex;
  static std::map<int, DeviceFacts> known;
  int device;
  JS_TRY(cudaGetDevice(&device));
  const std::lock_guard lock(mutex);
  if (!known.count(device)) {
    JS_TRY(ask_driver(device, facts));
    known[device] = facts;
  }
  facts = known[device];
  return cudaSuccess;
}

std::string message_of(cudaError_t error) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Or a later call would report it again.
  return std::string(cudaGetErrorName(error)) + ": " + cudaGetErrorString(error);
}

cudaError_t enqueue_untyped(const void* kernel, const Grid& grid, void** arguments,
                            cudaStream_t stream) {
  DeviceFacts device;
  JS_TRY(cached_facts(device));
  // Always the same limit, so that threads which launch at once cannot lower each other's.
  if (grid.shared_bytes > 48 * 1024 - kStaticSharedBytes) {
    JS_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                device.shared_bytes_per_block - kStaticSharedBytes));
  }

  int64_t blocks = grid.blocks;
  cudaLaunchAttribute attribute{};
  if (grid.meeting == Meeting::kCluster) {
    if (grid.parts > 8) {
      JS_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    }
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(grid.parts), 1, 1};
  } else if (grid.meeting == Meeting::kScratch) {
    int resident;
    JS_TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        &resident, kernel, grid.threads.x * grid.threads.y, grid.shared_bytes));
    blocks = std::min<int64_t>(blocks, std::min(resident, kQueuedBlocks) * device.multiprocessors);
    if (grid.has_whole_rows_only) blocks -= blocks % grid.parts;
    if (blocks < grid.parts) return cudaErrorCooperativeLaunchTooLarge;
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
  if (blocks > kMaxBlocks) return cudaErrorInvalidConfiguration;

  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = grid.meeting != Meeting::kNone;
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

}  // namespace jax_softmax::cuda
