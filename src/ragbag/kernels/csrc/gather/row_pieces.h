// The one template behind every row copy and row addition, specialised by operation and width.
//
// A narrow row, of kPiece to 2 * kPiece bytes, is a first and a last piece that may overlap, with no loop. A
// wide row is a loop of whole vectors and a last piece.
#pragma once

#include "simd/vec.h"

namespace rb::RB_ISA {

constexpr int kVectorBytes = larger(4 * kLanes, 16);

template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

struct Copy {
  static constexpr int kLeastBytes = 1;

  template <int kBytes>
  static RB_INLINE auto piece(const uint8_t* /*to*/, const uint8_t* from) {
    return read_unaligned<typename VectorOf<uint8_t, kBytes>::Type>(from);
  }
};

template <class Operation, int kPiece, bool kWide>
struct RowMover {
  static RB_INLINE void move(uint8_t* to, const uint8_t* from, int64_t bytes) {
    const auto piece = [&](int64_t at) __attribute__((always_inline)) {
      return Operation::template piece<kPiece>(to + at, from + at);
    };
    // Worked out before any store, so that an overlap is added to only once.
    const auto last = piece(bytes - kPiece);
    if constexpr (kWide) {
      _Pragma("GCC unroll 2") for (int64_t at = 0; at < bytes - kPiece; at += kPiece) {
        write_unaligned(to + at, piece(at));
      }
    } else {
      write_unaligned(to, piece(0));
    }
    write_unaligned(to + bytes - kPiece, last);
  }
};

// Returns use(mover), for the RowMover that suits rows of this many bytes.
template <class Operation, int kPiece = Operation::kLeastBytes, class Use>
RB_INLINE auto with_row_mover(int64_t bytes, const Use& use) {
  if (bytes <= 2 * kPiece) return use(RowMover<Operation, kPiece, false>{});
  if constexpr (kPiece < kVectorBytes) {
    return with_row_mover<Operation, 2 * kPiece>(bytes, use);
  } else {
    return use(RowMover<Operation, kPiece, true>{});
  }
}

// Starts reading a row. The hardware follows on from its first lines. A wild address does no harm.
RB_INLINE void prefetch_row(const uint8_t* rows, int64_t id, int64_t stride, int64_t bytes) {
  const uintptr_t row = reinterpret_cast<uintptr_t>(rows) + static_cast<uintptr_t>(id) * stride;
  const int64_t reach = lesser<int64_t>(bytes, 8 * kCacheLine);
  for (int64_t at = 0; at < reach; at += kCacheLine) __builtin_prefetch(reinterpret_cast<void*>(row + at));
  __builtin_prefetch(reinterpret_cast<void*>(row + reach - 1));
}

RB_INLINE bool out_of_range(int64_t id, int64_t size) {
  return RB_UNLIKELY(static_cast<uint64_t>(id) >= static_cast<uint64_t>(size));
}

// The barrier keeps the compiler from reading the index again after it has been checked.
template <class Index>
RB_INLINE int64_t read_once(const void* index) {
  int64_t id = read_unaligned<Index>(index);
  __asm__("" : "+r"(id));
  return id;
}

}  // namespace rb::RB_ISA
