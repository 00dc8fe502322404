// The limit for any bag kernel: reads one byte of each cache line of each row, and computes nothing.
#include <cstdint>

template <int kLines>
static uint64_t touch_table(const uint8_t* data, int64_t stride, const int32_t* ids, int64_t count,
                            int64_t far, int64_t near) {
  const int64_t lines = kLines ? kLines : (stride + 63) / 64;
  const auto prefetch = [&](int32_t id) {
    for (int64_t line = 0; line < lines; ++line) __builtin_prefetch(data + id * stride + 64 * line);
    __builtin_prefetch(data + id * stride + stride - 1);
  };
  uint64_t sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (far && i + far < count) prefetch(ids[i + far]);
    if (near && i + near < count) prefetch(ids[i + near]);
    const uint8_t* row = data + ids[i] * stride;
    for (int64_t line = 0; line < lines; ++line) sum += row[64 * line];
    sum += row[stride - 1];
  }
  return sum;
}

extern "C" uint64_t touch_rows(const uint8_t* const* tables, const int64_t* counts, int64_t table_count,
                               int64_t stride, const int32_t* ids, int64_t far, int64_t near) {
  const auto touch = stride <= 64 ? touch_table<1> : stride <= 128 ? touch_table<2> : touch_table<0>;
  uint64_t sum = 0;
  for (int64_t t = 0; t < table_count; ids += counts[t++])
    sum += touch(tables[t], stride, ids, counts[t], far, near);
  return sum;
}
