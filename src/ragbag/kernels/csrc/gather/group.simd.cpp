// Selects rows of one array, or adds to them.
#include "gather/kernels.h"
#include "gather/row_pieces.h"

namespace rb::RB_ISA {
namespace {

template <class T>
struct Add {
  static constexpr int kLeastBytes = sizeof(T);

  template <int kBytes>
  static RB_INLINE auto piece(const uint8_t* to, const uint8_t* from) {
    using Vector = typename VectorOf<T, kBytes>::Type;
    return read_unaligned<Vector>(to) + read_unaligned<Vector>(from);
  }
};

template <class Mover, bool kScatters>
bool move_rows(const RowMoves& moves) {
  const auto [from, from_stride, out, ids, count, rows, bytes] = moves;
  const uint8_t* indexed = kScatters ? out : from;
  const int64_t stride = kScatters ? bytes : from_stride;
  // Enough rows in flight to hide the wait for memory.
  const int64_t ahead = lesser<int64_t>(bytes <= 64 ? 32 : bytes <= 256 ? 16 : 8, count);
  for (int64_t i = 0; i < ahead; ++i) prefetch_row(indexed, ids[i], stride, bytes);
  for (int64_t i = 0; i < count; ++i) {
    if (i + ahead < count) prefetch_row(indexed, ids[i + ahead], stride, bytes);
    const int64_t id = ids.wide ? read_once<int64_t>(ids.from(i).data) : read_once<int32_t>(ids.from(i).data);
    if (out_of_range(id, rows)) return false;
    Mover::move(out + (kScatters ? id : i) * bytes, from + (kScatters ? i : id) * from_stride, bytes);
  }
  return true;
}

RowKernel select_for(int64_t row_bytes) {
  return with_row_mover<Copy>(row_bytes,
                              [](auto mover) -> RowKernel { return move_rows<decltype(mover), false>; });
}

template <class Operation>
RowKernel adder_for(int64_t row_bytes) {
  return with_row_mover<Operation>(row_bytes,
                                   [](auto mover) -> RowKernel { return move_rows<decltype(mover), true>; });
}

RowKernel add_for(int64_t row_bytes, Addend addend) {
  // In the order of Addend.
  constexpr RowKernel (*kChoosers[])(int64_t) = {adder_for<Add<uint8_t>>,  adder_for<Add<uint16_t>>,
                                                 adder_for<Add<uint32_t>>, adder_for<Add<uint64_t>>,
                                                 adder_for<Add<float>>,    adder_for<Add<double>>};
  return kChoosers[static_cast<int>(addend)](row_bytes);
}

}  // namespace

extern const GroupKernels group_kernels = {select_for, add_for};

}  // namespace rb::RB_ISA
