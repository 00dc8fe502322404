// The three gather algorithms, each over one plane.
#include "gather/kernels.h"
#include "gather/row_pieces.h"

namespace rb::RB_ISA {
namespace {

constexpr unsigned kAllLanes = (1u << kLanes) - 1;

// Calls line(source, index, out) for each line, until one fails.
template <class Line>
RB_INLINE bool for_each_line(const Plane& plane, const Line& line) {
  const Axis lines = plane.lines;
  const uint8_t *source = plane.source, *index = plane.index;
  uint8_t* out = plane.out;
  const int64_t out_stride = plane.columns.size * plane.item_bytes;
  for (int64_t i = 0; i < lines.size; ++i) {
    if (!line(source + i * lines.source_stride, index + i * lines.index_stride, out + i * out_stride))
      return false;
  }
  return true;
}

// A load an element.
template <class Item, class Index>
struct Sparse {
  static bool run(const Plane& plane) {
    const Axis columns = plane.columns;
    const int64_t choices = plane.choices, stride = plane.choice_stride;
    // The usual gather along the last axis, whose strides are worth making constants.
    if (columns.source_stride == 0 && columns.index_stride == sizeof(Index) && stride == sizeof(Item)) {
      return lines(plane, {columns.size, 0, sizeof(Index)}, choices, sizeof(Item));
    }
    return lines(plane, columns, choices, stride);
  }

  static RB_INLINE bool lines(const Plane& plane, Axis columns, int64_t choices, int64_t stride) {
    return for_each_line(plane, [=](const uint8_t* source, const uint8_t* index,
                                    uint8_t* out) __attribute__((always_inline)) {
      const auto pick = [&](int64_t j) __attribute__((always_inline)) {
        const int64_t id = read_once<Index>(index + j * columns.index_stride);
        if (out_of_range(id, choices)) return false;
        write_unaligned(out + j * sizeof(Item),
                        read_unaligned<Item>(source + j * columns.source_stride + id * stride));
        return true;
      };
      int64_t j = 0;
      for (; j + 4 <= columns.size; j += 4) {
        // Four are stored as one, since loads and stores share the ports that limit this loop.
        int64_t ids[4];
        RB_UNROLL for (int i = 0; i < 4; ++i) {
          ids[i] = read_once<Index>(index + (j + i) * columns.index_stride);
          if (out_of_range(ids[i], choices)) return false;
        }
        const auto item = [&](int i) __attribute__((always_inline)) {
          return read_unaligned<Item>(source + (j + i) * columns.source_stride + ids[i] * stride);
        };
        if constexpr (sizeof(Item) == 4) {
          write_unaligned(out + 4 * j, typename VectorOf<Item, 16>::Type{item(0), item(1), item(2), item(3)});
        } else {
          RB_UNROLL for (int i = 0; i < 4; ++i) write_unaligned(out + (j + i) * sizeof(Item), item(i));
        }
      }
      for (; j < columns.size; ++j) {
        if (!pick(j)) return false;
      }
      return true;
    });
  }
};

// kLanes indices as 32-bit lanes. What does not fit is flagged in `lost`.
template <class Index>
RB_INLINE I32 load_indices(const uint8_t* index, I32& lost) {
  if constexpr (sizeof(Index) == 4) return load_int(index);
  const F32 a = load(index), b = load(index + 4 * kLanes);
#if defined(RB_AVX512)
  const __m512i evens = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  const F32 low{_mm512_permutex2var_ps(a.raw, evens, b.raw)}, high{_mm512_shuffle_ps(a.raw, b.raw, 0xdd)};
#elif defined(RB_AVX2)
  const F32 low{
      _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(_mm256_shuffle_ps(a.raw, b.raw, 0x88)), 0xd8))};
  const F32 high{_mm256_shuffle_ps(a.raw, b.raw, 0xdd)};
#elif defined(RB_NEON)
  const F32 low{vuzp1q_f32(a.raw, b.raw)}, high{vuzp2q_f32(a.raw, b.raw)};
#else
  const F32 low = a, high = b;
#endif
  lost = lost | bits_of(high);
  return bits_of(low);
}

// Compare and select over the whole axis. No address depends on an index.
template <class Item, class Index>
struct Dense {
  static bool run(const Plane& plane) {
    const Axis columns = plane.columns;
    const int64_t choices = plane.choices, stride = plane.choice_stride;
    if constexpr (sizeof(Item) == 4) {
      if (dense_is_vectorized(4, columns, sizeof(Index) == 8) && columns.size >= kLanes) {
        return columns.source_stride ? vectors<false>(plane) : vectors<true>(plane);
      }
    }
    return for_each_line(plane, [=](const uint8_t* source, const uint8_t* index, uint8_t* out) {
      for (int64_t j = 0; j < columns.size; ++j) {
        const int64_t id = read_once<Index>(index + j * columns.index_stride);
        if (out_of_range(id, choices)) return false;
        Item chosen = 0;
        for (int64_t choice = 0; choice < choices; ++choice) {
          const Item mask = static_cast<Item>(-Item{id == choice});
          chosen |= mask & read_unaligned<Item>(source + j * columns.source_stride + choice * stride);
        }
        write_unaligned(out + j * sizeof(Item), chosen);
      }
      return true;
    });
  }

  template <bool kOneValueAChoice>
  static bool vectors(const Plane& plane) {
    const int64_t size = plane.columns.size, stride = plane.choice_stride;
    const int32_t choices = static_cast<int32_t>(plane.choices);
    // An index is out of range if it, or its distance to the last choice, is negative.
    I32 lost = splat_int(0), signs = lost;
    for_each_line(
        plane, [&](const uint8_t* source, const uint8_t* index, uint8_t* out) __attribute__((always_inline)) {
          for (int64_t next = 0; next < size; next += kLanes) {
            const int64_t j = lesser(next, size - kLanes);
            const auto values = [&](int32_t choice) __attribute__((always_inline)) {
              const uint8_t* at = source + choice * stride;
              return kOneValueAChoice ? splat(read_unaligned<float>(at)) : load(at + 4 * j);
            };
            const I32 ids = load_indices<Index>(index + j * sizeof(Index), lost);
            signs = signs | ids | (splat_int(choices - 1) - ids);
            F32 chosen = values(0);
            I32 left = ids;
            for (int32_t choice = 1; choice < choices; ++choice) {
              left = left - splat_int(1);
              chosen = select(left == splat_int(0), values(choice), chosen);
            }
            store(out + 4 * j, chosen);
          }
          return true;
        });
    return mask_bits((lost | shift_right<31>(signs)) == splat_int(0)) == kAllLanes;
  }
};

template <class Index>
RB_INLINE bool repeats(const uint8_t* index, const Axis& columns, Index id) {
  if (columns.index_stride == 0) return true;
  Index differences = 0;
  if (columns.index_stride == sizeof(Index)) {
    for (int64_t j = 0; j < columns.size; ++j)
      differences |= read_unaligned<Index>(index + j * sizeof id) ^ id;
  } else {
    for (int64_t j = 0; j < columns.size; ++j)
      differences |= read_unaligned<Index>(index + j * columns.index_stride) ^ id;
  }
  return differences == 0;
}

// A copy a line.
template <class Index, class CopyLine>
RB_INLINE bool copy_lines(const Plane& plane, const CopyLine& copy) {
  const Axis lines = plane.lines, columns = plane.columns;
  const int64_t choices = plane.choices, stride = plane.choice_stride,
                bytes = columns.size * plane.item_bytes;
  const int64_t ahead = bytes <= 256 ? 16 : 2;
  int64_t left = lines.size;
  return for_each_line(
      plane, [&](const uint8_t* source, const uint8_t* index, uint8_t* out) __attribute__((always_inline)) {
        if (left-- > ahead) {
          prefetch_row(source + ahead * lines.source_stride,
                       read_unaligned<Index>(index + ahead * lines.index_stride), stride, bytes);
        }
        const int64_t id = read_once<Index>(index);
        if (out_of_range(id, choices) || !repeats(index, columns, static_cast<Index>(id))) return false;
        copy(out, source + id * stride, bytes);
        return true;
      });
}

// For a source whose rows are not contiguous.
template <class Item, class Index>
struct StridedRows {
  static bool run(const Plane& plane) {
    const Axis columns = plane.columns;
    return copy_lines<Index>(plane, [=](uint8_t* to, const uint8_t* from, int64_t) {
      for (int64_t j = 0; j < columns.size; ++j) {
        write_unaligned(to + j * sizeof(Item), read_unaligned<Item>(from + j * columns.source_stride));
      }
    });
  }
};

template <template <class, class> class Algorithm, class Item>
RB_INLINE bool run_for_index(const Plane& plane) {
  return plane.wide_index ? Algorithm<Item, int64_t>::run(plane) : Algorithm<Item, int32_t>::run(plane);
}

template <template <class, class> class Algorithm>
bool run_for_types(const Plane& plane) {
  switch (plane.item_bytes) {
    case 1:
      return run_for_index<Algorithm, uint8_t>(plane);
    case 2:
      return run_for_index<Algorithm, uint16_t>(plane);
    case 4:
      return run_for_index<Algorithm, uint32_t>(plane);
    case 8:
      return run_for_index<Algorithm, uint64_t>(plane);
    default:
      return run_for_index<Algorithm, __uint128_t>(plane);
  }
}

bool rows(const Plane& plane) {
  if (plane.columns.size > 1 && plane.columns.source_stride != plane.item_bytes) {
    return run_for_types<StridedRows>(plane);
  }
  return with_row_mover<Copy>(plane.columns.size * plane.item_bytes, [&](auto mover) {
    const auto copy = [](uint8_t* to, const uint8_t* from, int64_t bytes)
                          __attribute__((always_inline)) { decltype(mover)::move(to, from, bytes); };
    return plane.wide_index ? copy_lines<int64_t>(plane, copy) : copy_lines<int32_t>(plane, copy);
  });
}

}  // namespace

extern const GatherKernels gather_kernels = {kLanes, run_for_types<Sparse>, run_for_types<Dense>, rows};

}  // namespace rb::RB_ISA
