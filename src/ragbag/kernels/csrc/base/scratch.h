// Working memory that a thread keeps between calls, because fresh pages cost more than a small request.
#pragma once

#include <cstdlib>
#include <utility>

#include "base/types.h"

namespace rb {

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(memory_); }

  void swap(Scratch& other) {
    std::swap(memory_, other.memory_);
    std::swap(bytes_, other.bytes_);
  }

  // Aligned to a cache line, or null if there is no memory. What it held before is lost.
  void* reserve(int64_t bytes) {
    if (bytes_ < bytes) {
      std::free(memory_);
      memory_ = std::aligned_alloc(kCacheLine, round_up(bytes, kCacheLine));
      bytes_ = memory_ ? bytes : 0;
    }
    return memory_;
  }

 private:
  void* memory_ = nullptr;
  int64_t bytes_ = 0;
};

// Takes what a thread keeps, and puts it back. Work that calls check_stop or Python needs this, because a
// signal handler may then start the same kind of work on the same thread.
template <class Kept>
class Borrowed : public Kept {
 public:
  explicit Borrowed(Kept& home) : home_(home) { this->swap(home_); }
  ~Borrowed() { this->swap(home_); }

 private:
  Kept& home_;
};

}  // namespace rb
