#include "topk/row_set.h"

#include <algorithm>
#include <cstring>
#include <tuple>

namespace rb {
namespace {

// With fewer ids than one in this many rows, sorting them costs less than clearing and reading a mask.
constexpr int64_t kRowsPerSortedId = 2048;
// With fewer rows than one in this many, a mask is sparse.
constexpr int64_t kRowsPerSparseRow = 16;
// Gaps are counted in about so many words of a mask.
constexpr size_t kSampledWords = 256;

}  // namespace

bool holds(const std::vector<int64_t>& rising, int64_t row) {
  if (rising.empty()) return false;
  const int64_t* first = rising.data();
  for (size_t size = rising.size(); size > 1; size -= size / 2)
    first += (first[size / 2] <= row) * (size / 2);
  return *first == row;
}

RowSet RowSet::all(int64_t rows) { return {Form::kAll, rows}; }

RowSet RowSet::of_bits(const uint8_t* bits, int64_t rows, int64_t count) {
  RowSet set(Form::kBits, count);
  set.bits_.resize(rows / 64 + 1);
  if (rows) std::memcpy(set.bits_.data(), bits, (rows + 7) / 8);
  set.count_gaps();
  return set;
}

RowSet RowSet::of_ids(IntView ids, int64_t count, int64_t rows) {
  RowSet set(count < rows / kRowsPerSortedId ? Form::kList : Form::kBits, lesser(count, rows));
  const auto for_each_row = [=](const auto& use) {
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t id = ids[i];
      if (id < uint64_t(rows)) use(id);
    }
  };
  if (set.form_ == Form::kBits) {
    set.bits_.resize(rows / 64 + 1);
    for_each_row([bits = set.bits_.data()](uint64_t row) { bits[row >> 6] |= uint64_t{1} << (row & 63); });
  } else {
    for_each_row([&](uint64_t row) { set.list_.push_back(row); });
  }
  std::sort(set.list_.begin(), set.list_.end());
  set.list_.erase(std::unique(set.list_.begin(), set.list_.end()), set.list_.end());
  set.count_gaps();
  return set;
}

void RowSet::count_gaps() {
  gaps_ = list_.size();
  const size_t step = bits_.size() / kSampledWords | 1;
  for (size_t i = 0; i < bits_.size(); i += step)
    gaps_ += step * __builtin_popcountll(bits_[i] & ~(bits_[i] << 1 | 1));
}

bool RowSet::contains(int64_t row) const {
  return is_all() || (form_ == Form::kBits ? bits_[row >> 6] >> (row & 63) & 1 : holds(list_, row));
}

int64_t RowSet::next(int64_t row) const {
  if (form_ == Form::kList) {
    const auto found = std::lower_bound(list_.begin(), list_.end(), row);
    return found == list_.end() ? INT64_MAX : *found;
  }
  for (; form_ == Form::kBits && row >> 6 < int64_t(bits_.size()); row = (row | 63) + 1) {
    if (const uint64_t word = bits_[row >> 6] >> (row & 63)) return row + __builtin_ctzll(word);
  }
  return row;
}

RowCursor::RowCursor(const RowSet& set, int64_t start, int64_t stop)
    : set_(set),
      has_streams_(set.form_ == RowSet::Form::kBits &&
                   set.size_ * kRowsPerSparseRow >= 64 * int64_t(set.bits_.size())) {
  if (set.form_ == RowSet::Form::kList) {
    const auto position = [&](int64_t row) {
      return std::lower_bound(set.list_.begin(), set.list_.end(), row) - set.list_.begin();
    };
    start = position(start);
    stop = position(stop);
  }
  const int64_t length = has_streams_ ? round_up(stop - start, 64 * kStreams) / kStreams : stop - start;
  for (Stream& stream : streams_) {
    stream = {start, lesser(start + length, stop), 0};
    start = stream.stop;
  }
}

int64_t RowCursor::fill(int64_t* rows, int64_t wanted) {
  if (!has_streams_) return fill_in_order(rows, wanted);
  int64_t count = 0;
  while (count < wanted) {
    const int64_t turns = (wanted - count + kStreams - 1) / kStreams;
    int64_t *first = rows + count, taken = 0;
    for (int i = 0; i < kStreams; ++i) {
      const int64_t own = take(streams_[i], first + i, turns);
      for (int64_t turn = own; turn < turns; ++turn) first[turn * kStreams + i] = -1;
      taken += own;
    }
    if (!taken) break;
    if (taken < turns * kStreams) std::ignore = std::remove(first, first + turns * kStreams, -1);
    count += taken;
  }
  return count;
}

int64_t RowCursor::take(Stream& stream, int64_t* rows, int64_t wanted) const {
  auto [next, stop, bits] = stream;
  int64_t count = 0;
  while (count < wanted && (bits || next < stop)) {
    if (!bits) bits = word_at(next, stop), next += 64;
    for (; bits && count < wanted; bits &= bits - 1)
      rows[count++ * kStreams] = next - 64 + __builtin_ctzll(bits);
  }
  stream = {next, stop, bits};
  return count;
}

int64_t RowCursor::fill_in_order(int64_t* rows, int64_t wanted) {
  const int64_t stop = streams_->stop;
  int64_t count = 0, next = streams_->next;
  if (set_.form_ != RowSet::Form::kBits) {
    for (; count < wanted && next < stop; ++next) rows[count++] = set_.is_all() ? next : set_.list_[next];
  }
  for (; count < wanted && next < stop; next += 64) {
    uint64_t word = word_at(next, stop);
    // Most words have no more rows than this, and then no branch is hard to predict.
    RB_UNROLL for (int i = 0; i < 2; ++i, word &= word - 1) {
      rows[count] = next + __builtin_ctzll(word | uint64_t{1} << 63);
      count += word != 0;
    }
    for (; word; word &= word - 1) rows[count++] = next + __builtin_ctzll(word);
  }
  streams_->next = next;
  return count;
}

uint64_t RowCursor::word_at(int64_t first, int64_t stop) const {
  const uint64_t word = set_.bits_[first >> 6];
  return stop - first < 64 ? word & ((uint64_t{1} << (stop - first)) - 1) : word;
}

}  // namespace rb
