// Bags wait on memory, not on arithmetic, so rows are requested well before they are added.
//
// Addresses here come from unchecked ids, hence the integer arithmetic. A prefetch never faults.
#pragma once

#include "bag/kernels.h"
#include "simd/vec.h"

namespace rb::RB_ISA {

// The hardware prefetcher follows a longer row by itself.
RB_INLINE constexpr int64_t lines_to_prefetch(int64_t bytes) {
  return lesser<int64_t>((bytes + kCacheLine - 1) / kCacheLine, 16);
}

// As __builtin_prefetch numbers them.
enum Cache { kSecondLevel = 2, kFirstLevel = 3 };

// The second-level cache can wait for far more lines at once. Zen 4 reads rows nearly twice as fast through
// it, and loses by asking again. AVX2 keeps the scheme that was tuned on Zen 3.
constexpr Cache kFarCache = kLanes == 16 ? kSecondLevel : kFirstLevel;

template <Cache kCache>
RB_INLINE void prefetch_lines(uintptr_t address, int64_t lines) {
  for (int64_t line = 0; line < lines; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + line * kCacheLine), 0, kCache);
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
    large_end_ = bytes > kLargeBytes ? far_end_ : 0;
  }

  // The first rows, for which ahead_of comes too late.
  RB_INLINE void head() const {
    for (int64_t i = 0; i < head_; ++i) fetch<kFarCache>(i, lines_to_prefetch(stride_));
  }

  template <int kRequests>
  RB_INLINE void ahead_of(int64_t i, int64_t lines) const {
    if (kFarCache == kSecondLevel && i < large_end_) return fetch<kSecondLevel>(i + far_, lines);
    if (__builtin_expect(i < far_end_, 1)) fetch<kFirstLevel>(i + far_, lines);
    // A CPU drops prefetches while its page walkers are busy, so a large table's rows are requested again.
    if (kFarCache == kFirstLevel && __builtin_expect(i < large_end_, 1)) {
      RB_UNROLL
      for (int left = kRequests - 1; left > 0; --left)
        fetch<kFirstLevel>(i + left * (far_ / kRequests), lines);
    }
  }

 private:
  static constexpr int64_t kLinesAhead = kFarCache == kSecondLevel ? 128 : 96;
  static constexpr int64_t kAlwaysCachedBytes = 32 << 10;
  // Past the second-level cache, or past the reach of the TLB.
  static constexpr int64_t kLargeBytes = kFarCache == kSecondLevel ? 512 << 10 : 4 << 20;

  template <Cache kCache>
  RB_INLINE void fetch(int64_t i, int64_t lines) const {
    // An id's low half serves both widths without a branch. Past 2^32 rows it only costs speed.
    const uintptr_t row = rows_ + read_unaligned<uint32_t>(ids_ + i * id_bytes_) * uint64_t(stride_);
    prefetch_lines<kCache>(row, lines);
    prefetch_lines<kCache>(row + stride_ - 1, 1);
  }

  uintptr_t rows_;
  int64_t stride_;
  const uint8_t* ids_;
  int64_t id_bytes_, far_, head_, far_end_, large_end_;
};

}  // namespace rb::RB_ISA
