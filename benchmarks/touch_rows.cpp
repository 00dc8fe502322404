// The limit for any bag kernel: reads one byte of each cache line of each row, and computes nothing.
#include <cstdint>

// A row that is not a whole number of lines may reach into one more, which its last byte covers.
template <int kLines, bool kStraddles>
static uint64_t touch_table(const uint8_t* data, int64_t stride, const int32_t* ids, int64_t count,
                            int64_t far, int64_t near) {
  uint64_t sum = 0;
  const auto each_line = [&](int32_t id, auto use) {
    const uint8_t* row = data + id * stride;
    for (int line = 0; line < kLines; ++line) use(row + 64 * line);
    if (kStraddles) use(row + stride - 1);
  };
  const auto prefetch = [](const uint8_t* byte) { __builtin_prefetch(byte); };
  const auto prefetch_to_second_level = [](const uint8_t* byte) { __builtin_prefetch(byte, 0, 2); };
  for (int64_t i = 0; i < count; ++i) {
    if (far > 0 && i + far < count) each_line(ids[i + far], prefetch);
    if (far < 0 && i - far < count) each_line(ids[i - far], prefetch_to_second_level);
    if (near && i + near < count) each_line(ids[i + near], prefetch);
    each_line(ids[i], [&](const uint8_t* byte) { sum += *byte; });
  }
  return sum;
}

template <int kLines = 1>
static auto touch_for(int64_t stride) {
  if constexpr (kLines < 8) {
    if (stride / 64 > kLines) return touch_for<kLines + 1>(stride);
  }
  return stride % 64 && 64 % stride ? touch_table<kLines, true> : touch_table<kLines, false>;
}

// For the benchmark's rows: at most 512 bytes, which never span more lines than touch_for covers.
// Rows are requested `far` and `near` ids early. A negative `far` requests into the second-level cache.
extern "C" uint64_t touch_rows(const uint8_t* const* tables, const int64_t* counts, int64_t table_count,
                               int64_t stride, const int32_t* ids, int64_t far, int64_t near) {
  const auto touch = touch_for(stride);
  uint64_t sum = 0;
  for (int64_t t = 0; t < table_count; ids += counts[t++])
    sum += touch(tables[t], stride, ids, counts[t], far, near);
  return sum;
}
