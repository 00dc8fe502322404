// Plain data shared by portable code and by every ISA's kernels.
//
// The linker keeps one copy of an inline function, whichever ISA it was compiled for. So the functions here
// are always inlined, and kernels call none from the standard library.
#pragma once

#include <cstddef>
#include <cstdint>

#if (defined(RB_EMULATED) || defined(__SANITIZE_ADDRESS__)) && defined(RB_AVX512)
#define RB_INLINE inline  // emulated or instrumented operations are so long that inlining all takes minutes
#else
#define RB_INLINE inline __attribute__((always_inline))
#endif
#define RB_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define RB_UNROLL _Pragma("GCC unroll 16")

namespace rb {

constexpr int64_t kCacheLine = 64;
// Enough for the widest vector.
constexpr int32_t kLaneIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

template <class T>
RB_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
RB_INLINE constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

RB_INLINE constexpr int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

template <class T>
RB_INLINE T read_unaligned(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
RB_INLINE void write_unaligned(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// In the order of DTYPES. kernels/table.py gives the row layouts.
enum class Format { kFp32, kFp16, kInt8, kInt4 };

RB_INLINE constexpr int64_t row_bytes(Format format, int64_t dim) {
  switch (format) {
    case Format::kFp32:
      return 4 * dim;
    case Format::kFp16:
      return 2 * dim;
    case Format::kInt8:
      return dim + 8;
    default:
      return (dim + 1) / 2 + 4;
  }
}

// Nothing past the last row may be read: a mapping can end there.
struct TableView {
  const uint8_t* data;
  int64_t rows;
  int64_t dim;
  int64_t stride;
  Format format;
};

// A caller's int32 or int64 array.
struct IntView {
  const void* data;
  bool wide;

  RB_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
  RB_INLINE IntView from(int64_t i) const {
    return {static_cast<const char*>(data) + i * (wide ? 8 : 4), wide};
  }
};

}  // namespace rb
