#include "topk/selector.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace rb {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kRowsPrefetched = 8;
constexpr size_t kLeastForRadixSort = 96;

// Maps the bits of floats to integers of the same order, and back.
int32_t in_order(int32_t bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }
int32_t rank_of(float value) { return in_order(read_unaligned<int32_t>(&value)); }
float value_of(int64_t rank) {
  const int32_t bits = in_order(static_cast<int32_t>(rank));
  return read_unaligned<float>(&bits);
}

// A value that at least k of these reach, and not many more unless they tie. Counting vectorizes, and unlike
// partitioning takes no branch that is hard to predict.
float reached_by(const float* values, int64_t count, int64_t k) {
  int32_t least = rank_of(kInfinity), greatest = rank_of(-kInfinity);
  for (int64_t i = 0; i < count; ++i) {
    least = lesser(least, rank_of(values[i]));
    greatest = larger(greatest, rank_of(values[i]));
  }
  int64_t low = least, high = int64_t{greatest} + 1;
  for (int64_t reached = count; high - low > 1 && reached > k + k / 32;) {
    const int64_t middle = low + (high - low) / 2;
    const float value = value_of(middle);
    uint32_t reaching = 0;  // if it wraps, the value is only lower than it could be
    for (int64_t i = 0; i < count; ++i) reaching += values[i] >= value;
    if (reaching >= k) {
      low = middle;
      reached = reaching;
    } else {
      high = middle;
    }
  }
  return value_of(low);
}

void sort_hits(std::vector<Hit>& hits, std::vector<Hit>& spare) {
  if (hits.size() < kLeastForRadixSort) return std::sort(hits.begin(), hits.end(), better);
  const auto digit = [](const Hit& hit, int place) {
    return (static_cast<uint32_t>(rank_of(hit.score)) ^ 0x7fffffff) >> 8 * place & 255;
  };
  size_t starts[4][256] = {};
  for (const Hit& hit : hits) {
    RB_UNROLL for (int place = 0; place < 4; ++place)++ starts[place][digit(hit, place)];
  }
  spare.resize(hits.size());
  Hit *from = hits.data(), *to = spare.data();
  for (int place = 0; place < 4; ++place, std::swap(from, to)) {
    size_t total = 0;
    for (size_t& start : starts[place]) start = (total += start) - start;
    for (size_t i = 0; i < hits.size(); ++i) to[starts[place][digit(from[i], place)]++] = from[i];
  }
  for (auto first = hits.begin(), stop = first; first != hits.end(); first = stop) {
    stop = std::find_if(first + 1, hits.end(), [&](const Hit& hit) { return hit.score != first->score; });
    if (stop - first > 1) std::sort(first, stop, better);
  }
}

}  // namespace

Selector::Selector(const SearchedTable& table, const Search& search, Probe& probe, SelectorScratch& scratch)
    : table_(table), search_(search), probe_(probe), scratch_(scratch) {
  const int64_t limit = lesser(2 * search.k + 64, table.rows.rows + 1), room = limit + kMaxTileRows;
  rows_.reset(new int64_t[room]);
  bounds_.reset(new float[2 * room]);
  hits_.reserve(lesser(search.k + room, table.rows.rows));
  scratch.hits.reserve(hits_.capacity());
  scratch.decoded.resize(table.rows.dim + kPartialSums);
  probe = search.query.probe();
  probe.found = {rows_.get(), bounds_.get(), bounds_.get() + room, 0, limit};
}

void Selector::add_unscreened(int64_t row) {
  Candidates& found = probe_.found;
  found.rows[found.count] = row;
  found.lower[found.count] = -kInfinity;
  found.upper[found.count++] = kInfinity;
  make_room();
}

void Selector::make_room() {
  const Candidates& found = probe_.found;
  if (found.count < found.limit) return;
  drop_overtaken();
  if (found.count < (search_.k + found.limit) / 2) return;
  // The bounds cannot tell these rows apart.
  score_candidates();
  if (hits_.size() < size_t(search_.k) + is_full_) return;
  std::nth_element(hits_.begin(), hits_.begin() + (search_.k - 1), hits_.end(), better);
  hits_.resize(search_.k);
  is_full_ = true;
  raise_threshold(hits_.back().score);
}

void Selector::finish() {
  drop_overtaken();
  score_candidates();
  sort_hits(hits_, scratch_.hits);
  hits_.resize(lesser<size_t>(hits_.size(), search_.k));
}

template <class Keeps>
void Selector::keep_candidates(int64_t first, const Keeps& keeps) {
  const Candidates found = probe_.found;
  int64_t kept = first;
  for (int64_t i = first; i < found.count; ++i) {
    const int64_t row = found.rows[kept] = found.rows[i];
    const float upper = found.upper[kept] = found.upper[i];
    found.lower[kept] = found.lower[i];
    kept += keeps(row, upper);
  }
  checked_ = probe_.found.count = kept;
}

void Selector::drop_overtaken() {
  if (!search_.allowed->is_all() || !search_.excluded.empty()) {
    keep_candidates(checked_, [&](int64_t row, float) { return search_.may_return(row); });
  }
  const Candidates& found = probe_.found;
  if (found.count <= search_.k) return;
  raise_threshold(search_.query.least_score(reached_by(found.lower, found.count, search_.k)));
  keep_candidates(0, [threshold = probe_.threshold](int64_t, float upper) { return upper >= threshold; });
}

void Selector::score_candidates() {
  const Candidates found = probe_.found;
  const TableView& table = table_.rows;
  const Query& query = search_.query;
  const uint8_t* last = nullptr;
  ExactSums sums{};
  for (int64_t i = 0; i < found.count; ++i) {
    const int64_t later = found.rows[lesser(i + kRowsPrefetched, found.count - 1)];
    prefetch_row(reinterpret_cast<uintptr_t>(table.data + later * table.stride), table.stride);
    const int64_t row = found.rows[i];
    const uint8_t* stored = table.data + row * table.stride;
    // Rows that were never trained are often all the same.
    if (!last || std::memcmp(last, stored, table.stride) != 0) {
      sums = table_.kernels.exact_sums(table, row, query.values(), query.cosine(), scratch_.decoded.data());
      last = stored;
    }
    const Hit hit{query.score(sums, table_.biases ? table_.kernels.bias_of(*table_.biases, row) : 0), row};
    if (!is_full_ || better(hit, hits_[search_.k - 1])) hits_.push_back(hit);
  }
  checked_ = probe_.found.count = 0;
}

void Selector::raise_threshold(float score) {
  probe_.threshold = larger(search_.query.threshold_for(score), probe_.threshold);
}

}  // namespace rb
