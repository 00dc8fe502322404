#include "topk/search.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>

#include "base/thread_pool.h"

namespace rb {
namespace {

// Enough that unpacking a tile costs little beside screening it, and few enough that the probes stay in
// cache.
constexpr int64_t kQueriesPerScan = 64;
// Long enough for prefetching to pay, and short enough that threads finish together.
constexpr int64_t kBlockBytes = 256 << 10;

struct Hit {
  float score;
  int64_t row;
};

constexpr auto better = [](const Hit& a, const Hit& b) {
  return a.score > b.score || (a.score == b.score && a.row < b.row);
};

// The best hits of one search so far. Once full, they form a heap with the worst on top.
class Best {
 public:
  explicit Best(int64_t capacity) : capacity_(capacity) { hits_.reserve(capacity); }

  // Says whether the score to beat has changed.
  bool offer(const Hit& hit) {
    if (hits_.size() < capacity_) {
      hits_.push_back(hit);
      if (hits_.size() < capacity_) return false;
      std::make_heap(hits_.begin(), hits_.end(), better);
      return true;
    }
    if (!better(hit, hits_.front())) return false;
    size_t hole = 0;
    for (size_t child; (child = 2 * hole + 1) < capacity_; hole = child) {
      if (child + 1 < capacity_) child += better(hits_[child], hits_[child + 1]);
      if (!better(hit, hits_[child])) break;
      hits_[hole] = hits_[child];
    }
    hits_[hole] = hit;
    return true;
  }

  float worst_score() const { return hits_.front().score; }
  std::vector<Hit>& hits() { return hits_; }

 private:
  size_t capacity_;
  std::vector<Hit> hits_;
};

// One thread's part of a scan. It must see rows in rising order: the screen drops rows that could only tie.
class Scanner {
 public:
  Scanner(const TopKKernels& kernels, const TableView& table, const Search* searches, int64_t count)
      : kernels_(kernels), table_(table), searches_(searches), decoded_(table.dim + kPartialSums) {
    bool needs_norms = false;
    best_.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      best_.emplace_back(searches[i].count);
      probes_.push_back(searches[i].query.probe());
      needs_norms |= searches[i].query.cosine();
    }
    if (table.dim > kMaxScreenedDim) return;
    size_t floats = 2 * kernels.tile_rows * (table.dim + 32), space = 4 * floats + kCacheLine;
    scratch_.resize(space / 4);
    last_tile_.resize(kernels.tile_rows * table.stride + kChunkBytes);
    void* aligned = scratch_.data();
    std::align(kCacheLine, 4 * floats, aligned, space);
    screen_ = {table.format, table.dim, probes_.data(), count, needs_norms, static_cast<float*>(aligned)};
  }

  void scan(int64_t first, int64_t stop) {
    for (; first < stop; first += kernels_.tile_rows) {
      if (screen_.probes && !kernels_.screen(screen_, readable_tile(first))) continue;
      const uint64_t present = ~uint64_t{0} >> (64 - lesser<int64_t>(kernels_.tile_rows, stop - first));
      for (size_t i = 0; i < probes_.size(); ++i) {
        uint64_t rows = screen_.probes ? probes_[i].survivors & present : present;
        for (; rows; rows &= rows - 1) consider(i, first + __builtin_ctzll(rows));
      }
    }
  }

  Best& best(int64_t search) { return best_[search]; }

 private:
  // The screen reads whole tiles and a little more, so the table's end is screened from a copy.
  const uint8_t* readable_tile(int64_t first) {
    const uint8_t* tile = table_.data + first * table_.stride;
    const size_t left = (table_.rows - first) * table_.stride;
    if (left >= last_tile_.size()) return tile;
    std::memcpy(last_tile_.data(), tile, left);
    return last_tile_.data();
  }

  void consider(size_t i, int64_t row) {
    const Search& search = searches_[i];
    if (std::binary_search(search.excluded.begin(), search.excluded.end(), row)) return;
    const Query& query = search.query;
    const ExactSums sums = kernels_.exact_sums(table_, row, query.values(), query.cosine(), decoded_.data());
    if (best_[i].offer({query.score(sums), row})) {
      probes_[i].threshold = query.threshold_for(best_[i].worst_score());
    }
  }

  const TopKKernels& kernels_;
  const TableView& table_;
  const Search* searches_;
  std::vector<Best> best_;
  std::vector<Probe> probes_;
  std::vector<float> decoded_, scratch_;
  std::vector<uint8_t> last_tile_;
  Screen screen_{};
};

void write_merged(std::vector<Scanner>& scanners, int64_t index, const Search& search) {
  Best& best = scanners.front().best(index);
  for (size_t other = 1; other < scanners.size(); ++other) {
    for (const Hit& hit : scanners[other].best(index).hits()) best.offer(hit);
  }
  std::vector<Hit>& hits = best.hits();
  std::sort(hits.begin(), hits.end(), better);
  for (size_t rank = 0; rank < hits.size(); ++rank) {
    search.ids[rank] = hits[rank].row;
    search.scores[rank] = hits[rank].score;
  }
}

void scan_together(const TopKKernels& kernels, const TableView& table, const Search* searches, int64_t count,
                   int threads) {
  int64_t most = 1;
  for (int64_t i = 0; i < count; ++i) most = larger(most, searches[i].count);
  const int64_t block_rows = larger<int64_t>(kBlockBytes / table.stride / 64, 1) * 64;
  // Each scanner collects a full answer, which is a waste unless its share of the rows is far larger.
  const int64_t worthwhile = table.rows / larger(block_rows, 16 * most);
  const int64_t scanner_count = larger<int64_t>(lesser<int64_t>(threads, worthwhile), 1);
  std::vector<Scanner> scanners;
  scanners.reserve(scanner_count);
  for (int64_t i = 0; i < scanner_count; ++i) scanners.emplace_back(kernels, table, searches, count);
  std::atomic<int64_t> next_row{0};
  parallel_for(scanner_count, threads, [&](int64_t i) {
    for (int64_t first; (first = next_row.fetch_add(block_rows)) < table.rows;) {
      scanners[i].scan(first, lesser(first + block_rows, table.rows));
    }
  });
  parallel_for(count, threads, [&](int64_t i) { write_merged(scanners, i, searches[i]); });
}

}  // namespace

void run_searches(const TopKKernels& kernels, const TableView& table, std::vector<Search>& searches,
                  int threads) {
  const int64_t count = searches.size(), scans = (count + kQueriesPerScan - 1) / kQueriesPerScan;
  // With several scans for each thread, a thread takes whole scans and nothing needs merging.
  const bool scan_a_thread = scans >= 4 * threads;
  std::atomic<bool> out_of_memory{false};
  const auto run_scan = [&](int64_t scan) {
    const int64_t first = count * scan / scans, stop = count * (scan + 1) / scans;
    for (int64_t i = first; i < stop; ++i) searches[i].query.prepare();
    try {
      scan_together(kernels, table, &searches[first], stop - first, scan_a_thread ? 1 : threads);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  };
  parallel_for(scans, scan_a_thread ? threads : 1, run_scan);
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace rb
