// Bags wait on memory, not on arithmetic, so rows are requested well before they are added.
//
// Addresses here come from unchecked ids, hence the integer arithmetic. A prefetch never faults.
#pragma once

#include "bag/kernels.h"

namespace rb::RB_ISA {

// The hardware prefetcher follows a longer row by itself.
RB_INLINE constexpr int64_t lines_to_prefetch(int64_t bytes) {
  return lesser<int64_t>((bytes + kCacheLine - 1) / kCacheLine, 16);
}

RB_INLINE void prefetch_lines(uintptr_t address, int64_t lines) {
  for (int64_t line = 0; line < lines; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + line * kCacheLine));
  }
}

class Prefetcher {
 public:
  RB_INLINE explicit Prefetcher(const Segment& segment)
      : rows_(reinterpret_cast<uintptr_t>(segment.table.data)),
        stride_(segment.table.stride),
        ids_(static_cast<const uint8_t*>(segment.ids.data)),
        id_bytes_(segment.ids.wide ? 8 : 4),
        far_(larger<int64_t>(kLinesAhead * kCacheLine / (stride_ + kCacheLine), 3)),
        head_(lesser(far_, segment.id_count)) {
    const int64_t bytes = segment.table.rows * stride_;
    far_end_ = bytes > kAlwaysCachedBytes ? segment.id_count - far_ : 0;
    repeat_end_ = bytes > kTlbReachBytes ? far_end_ : 0;
  }

  // The first rows, for which ahead_of comes too late.
  RB_INLINE void head() const {
    for (int64_t i = 0; i < head_; ++i) fetch(i, lines_to_prefetch(stride_));
  }

  // A CPU drops prefetches while its page walkers are busy, so a large table's rows are requested again.
  template <int kRequests>
  RB_INLINE void ahead_of(int64_t i, int64_t lines) const {
    if (__builtin_expect(i < far_end_, 1)) fetch(i + far_, lines);
    if (__builtin_expect(i < repeat_end_, 1)) {
      RB_UNROLL
      for (int left = kRequests - 1; left > 0; --left) fetch(i + left * (far_ / kRequests), lines);
    }
  }

 private:
  static constexpr int64_t kLinesAhead = 96;
  static constexpr int64_t kAlwaysCachedBytes = 32 << 10;
  static constexpr int64_t kTlbReachBytes = 4 << 20;

  RB_INLINE void fetch(int64_t i, int64_t lines) const {
    // An id's low half serves both widths without a branch. Past 2^32 rows it only costs speed.
    const uintptr_t row = rows_ + read_unaligned<uint32_t>(ids_ + i * id_bytes_) * uint64_t(stride_);
    prefetch_lines(row, lines);
    prefetch_lines(row + stride_ - 1, 1);
  }

  uintptr_t rows_;
  int64_t stride_;
  const uint8_t* ids_;
  int64_t id_bytes_, far_, head_, far_end_, repeat_end_;
};

}  // namespace rb::RB_ISA
