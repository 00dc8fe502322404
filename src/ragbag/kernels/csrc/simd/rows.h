// Decodes one stored row, a vector at a time. A column is always a multiple of kLanes.
//
// at(column) needs kLanes columns. last(column, n) reads a row's last n, 1 <= n <= kLanes, and stays inside
// the row; its other lanes hold junk.
#pragma once

#include "simd/vec.h"

namespace rb::RB_ISA {

template <Format kFormat>
struct Row;

template <>
struct Row<Format::kFp32> {
  const uint8_t* data;

  RB_INLINE Row(const uint8_t* row, int64_t /*stride*/) : data(row) {}
  RB_INLINE F32 at(int64_t column) const { return load(data + 4 * column); }
  RB_INLINE F32 last(int64_t column, int n) const { return load_last_floats(data + 4 * column, n); }
};

template <>
struct Row<Format::kFp16> {
  const uint8_t* data;

  RB_INLINE Row(const uint8_t* row, int64_t /*stride*/) : data(row) {}
  RB_INLINE F32 at(int64_t column) const { return load_halves(data + 2 * column); }
  RB_INLINE F32 last(int64_t column, int n) const { return load_last_halves(data + 2 * column, n); }
};

template <>
struct Row<Format::kInt8> {
  const uint8_t* data;
  F32 scale, bias;

  RB_INLINE Row(const uint8_t* row, int64_t stride)
      : data(row),
        scale(splat(read_unaligned<float>(row + stride - 8))),
        bias(splat(read_unaligned<float>(row + stride - 4))) {}
  RB_INLINE F32 decode(I32 codes) const { return fma(to_float(codes), scale, bias); }
  RB_INLINE F32 at(int64_t column) const { return decode(load_bytes(data + column)); }
  RB_INLINE F32 last(int64_t column, int n) const { return decode(load_last_bytes(data + column, n)); }
};

template <>
struct Row<Format::kInt4> {
  const uint8_t* data;
  F32 scale, bias;

  RB_INLINE Row(const uint8_t* row, int64_t stride)
      : data(row), scale(splat_half(row + stride - 4)), bias(splat_half(row + stride - 2)) {}
  RB_INLINE F32 decode(I32 codes) const { return fma(to_float(codes), scale, bias); }
  RB_INLINE F32 at(int64_t column) const { return decode(load_nibbles(data, column)); }
  RB_INLINE F32 last(int64_t column, int n) const { return decode(load_last_nibbles(data, column, n)); }
};

template <Format kFormat>
RB_INLINE void decode_row_as(const TableView& table, int64_t index, float* out) {
  const int64_t dim = table.dim;
  const Row<kFormat> row(table.data + index * table.stride, table.stride);
  int64_t column = 0;
  for (; column + kLanes <= dim; column += kLanes) store(out + column, row.at(column));
  const int rest = static_cast<int>(dim - column);
  if (rest) store_first(out + column, row.last(column, rest), rest);
}

// Writes exactly table.dim floats.
inline void decode_row(const TableView& table, int64_t index, float* out) {
  switch (table.format) {
    case Format::kFp32:
      return decode_row_as<Format::kFp32>(table, index, out);
    case Format::kFp16:
      return decode_row_as<Format::kFp16>(table, index, out);
    case Format::kInt8:
      return decode_row_as<Format::kInt8>(table, index, out);
    case Format::kInt4:
      return decode_row_as<Format::kInt4>(table, index, out);
  }
}

}  // namespace rb::RB_ISA
