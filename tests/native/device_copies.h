// Puts a case's arrays on the GPU so that an overrun shows, and brings them back.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "arrays.h"

namespace jax_softmax::check {

// Stops on an error. The program defines it, since it knows which case to name.
void require(cudaError_t error);

// If `is_exact`, each array has an allocation of its own size. Otherwise guard bytes surround it.
class DeviceCopies {
 public:
  explicit DeviceCopies(bool is_exact) : is_exact_(is_exact) {}

  ~DeviceCopies() {
    if (!is_exact_) return;
    for (const Copy& copy : copies_) cudaFree(copy.address);
  }

  void* operator()(Bytes& bytes) {
    copies_.push_back({&bytes, is_exact_ ? allocate(bytes) : append(bytes)});
    return copies_.back().address;
  }

  void upload() {
    if (is_exact_) return;
    image_.resize(image_.size() + kGuardBytes, kGuard);
    require(cudaMemcpy(arena(), image_.data(), image_.size(), cudaMemcpyHostToDevice));
  }

  // Returns a fault, or nothing. A scratch may be left unwritten, so it is not read.
  std::string download(const void* scratch = nullptr) {
    require(cudaDeviceSynchronize());
    if (!is_exact_)
      require(cudaMemcpy(image_.data(), arena(), image_.size(), cudaMemcpyDeviceToHost));
    for (const auto& [bytes, address] : copies_) {
      if (!is_exact_) {
        unsigned char* const start = &image_[address - arena()];
        std::memcpy(bytes->data(), start, bytes->size());
        std::memset(start, kGuard, bytes->size());
      } else if (address != scratch) {
        require(cudaMemcpy(bytes->data(), address, bytes->size(), cudaMemcpyDeviceToHost));
      }
    }
    return is_blank(image_) ? "" : "a guard byte was written";
  }

 private:
  static constexpr unsigned char kGuard = 0xff;  // A NaN in every dtype, so stray reads show too.
  static constexpr size_t kGuardBytes = 4096, kArenaBytes = 256 << 20;

  struct Copy {
    Bytes* bytes;
    unsigned char* address;
  };

  static bool is_blank(const Bytes& bytes) {
    return std::all_of(bytes.begin(), bytes.end(), [](unsigned char b) { return b == kGuard; });
  }

  static unsigned char* arena() {
    static unsigned char* start = nullptr;
    if (!start) require(cudaMalloc(&start, kArenaBytes));
    return start;
  }

  unsigned char* append(const Bytes& bytes) {
    const size_t offset = round_up<size_t>(image_.size() + kGuardBytes, 256);
    if (offset + bytes.size() + kGuardBytes > kArenaBytes) require(cudaErrorMemoryAllocation);
    image_.resize(offset, kGuard);
    image_.insert(image_.end(), bytes.begin(), bytes.end());
    return arena() + offset;
  }

  // An output starts blank and is left unwritten here, so that initcheck sees stray reads.
  static unsigned char* allocate(const Bytes& bytes) {
    unsigned char* address;
    require(cudaMalloc(&address, bytes.size()));
    if (!is_blank(bytes) || bytes.size() <= 8) {
      require(cudaMemcpy(address, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
    }
    return address;
  }

  const bool is_exact_;
  std::vector<Copy> copies_;
  Bytes image_;  // Of the arena.
};

}  // namespace jax_softmax::check
