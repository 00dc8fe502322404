// Takes a list of rows through the screen, a tile at a time, and computes exact sums.
#include "topk/panel.h"
#include "topk/rowwise.h"

namespace rb::RB_ISA {
namespace {

constexpr int64_t kPrefetchBytes = 8192;
constexpr int64_t kMaxRowwiseProbes = 2;

float bias_of(const TableView& biases, int64_t row) {
  float bias = 0;
  decode_row({biases.data, biases.rows, 1, biases.stride, biases.format}, row, &bias);
  return bias;
}

RB_INLINE void read_biases(const TableView& biases, Tile& tile) {
  for (int r = 0; r < kTileRows; ++r) {
    tile.biases[r] = biases.format == Format::kFp32 ? read_unaligned<float>(biases.data + 4 * tile.rows[r])
                                                    : bias_of(biases, tile.rows[r]);
  }
}

RB_INLINE void place_listed(const Screen& screen, const int64_t* rows, int64_t ahead, Tile& tile) {
  const TableView table = screen.table;
  tile.rows = rows;
  for (int r = 0; r < kTileRows; ++r) {
    tile.starts[r] = table.data + rows[r] * table.stride;
    tile.later[r] = reinterpret_cast<uintptr_t>(table.data) + rows[r + ahead] * table.stride;
  }
  if (!screen.biases) return;
  for (int r = 0; r < kTileRows; ++r)
    __builtin_prefetch(screen.biases->data + rows[r + ahead] * screen.biases->stride);
}

// Without a list, each tile takes the next rows of every stream.
RB_INLINE void place_first(const TableView& table, const RowOrder& order, int64_t start, int64_t ahead,
                           int64_t* rows, Tile& tile) {
  tile.rows = rows;
  for (int r = 0; r < kTileRows; ++r) {
    rows[r] = order.first + r % kStreams * order.spacing + (start + r) / kStreams;
    tile.starts[r] = table.data + rows[r] * table.stride;
    tile.later[r] = reinterpret_cast<uintptr_t>(tile.starts[r]) + ahead / kStreams * table.stride;
  }
}

RB_INLINE void place_next(int64_t stride, int64_t* rows, Tile& tile) {
  constexpr int64_t kStep = kTileRows / kStreams;
  for (int r = 0; r < kTileRows; ++r) {
    rows[r] += kStep;
    tile.starts[r] += kStep * stride;
    tile.later[r] += kStep * stride;
  }
}

template <class ScreenTile>
__attribute__((noinline)) int64_t for_each_tile(const Screen& screen, const RowOrder& order, int64_t start,
                                                int64_t stop, const ScreenTile screen_tile) {
  const TableView table = screen.table;
  const int64_t ahead = lesser(round_up(kPrefetchBytes / table.stride + 1, kStreams), kLookaheadRows);
  Tile tile{};
  tile.has_biases = screen.biases;
  tile.is_listed = order.list;
  int64_t rows[kTileRows] = {};
  for (int64_t first = start; first < stop; first += kTileRows) {
    if (order.list) {
      place_listed(screen, order.list + first, ahead, tile);
    } else if (first == start) {
      place_first(table, order, start, ahead, rows, tile);
    } else {
      place_next(table.stride, rows, tile);
    }
    tile.present = ~uint64_t{0} >> (64 - lesser<int64_t>(kTileRows, stop - first));
    if (screen.biases) read_biases(*screen.biases, tile);
    if (screen_tile(screen, tile)) return lesser(first + kTileRows, stop);
  }
  return stop;
}

template <Format kFormat>
int64_t screen_as(const Screen& screen, const RowOrder& order, int64_t start, int64_t stop) {
  const TableView& table = screen.table;
  const auto run = [&](const auto& screen_tile) {
    return for_each_tile(screen, order, start, stop, screen_tile);
  };
  const bool fills_vectors =
      table.stride - row_bytes(kFormat, 0) >= RowwiseScreen<kFormat, true>::kVectorBytes;
  if constexpr (kLanes > 1) {
    if (fills_vectors && screen.probe_count <= kMaxRowwiseProbes) {
      if (screen.needs_norms) return run(RowwiseScreen<kFormat, true>(table));
      if constexpr (kFormat == Format::kInt8) {
        if (table.dim == 64) return run(RowwiseScreen<kFormat, false, 64>(table));
        if (table.dim == 128) return run(RowwiseScreen<kFormat, false, 128>(table));
      }
      return run(RowwiseScreen<kFormat, false>(table));
    }
  }
  return run([](const Screen& screen, Tile& tile) { return screen_as_panel<kFormat>(screen, tile); });
}

int64_t screen_rows(const Screen& screen, const RowOrder& order, int64_t start, int64_t stop) {
  switch (screen.table.format) {
    case Format::kFp32:
      return screen_as<Format::kFp32>(screen, order, start, stop);
    case Format::kFp16:
      return screen_as<Format::kFp16>(screen, order, start, stop);
    case Format::kInt8:
      return screen_as<Format::kInt8>(screen, order, start, stop);
    default:
      return screen_as<Format::kInt4>(screen, order, start, stop);
  }
}

// The product of two floats is exact in a double, and cannot overflow or underflow there.
template <class Factor>
RB_INLINE double sum_products(const float* row, const Factor* other, int64_t dim) {
  double sums[kPartialSums] = {};
  for (int64_t column = 0; column < dim; column += kPartialSums) {
    _Pragma("GCC unroll 1") for (int i = 0; i < kPartialSums; ++i) {
      sums[i] += double{row[column + i]} * double{other[column + i]};
    }
  }
  return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

ExactSums exact_sums(const TableView& table, int64_t row, const double* query, bool with_norm,
                     float* decoded) {
  decode_row(table, row, decoded);
  return {sum_products(decoded, query, table.dim), with_norm ? sum_products(decoded, decoded, table.dim) : 0};
}

}  // namespace

extern const TopKKernels top_k_kernels = {kTileRows, screen_rows, exact_sums, bias_of};

}  // namespace rb::RB_ISA
