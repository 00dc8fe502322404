#include "topk/search.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>

#include "base/thread_pool.h"
#include "base/watch.h"
#include "topk/selector.h"

namespace rb {
namespace {

// Enough that unpacking a tile costs little beside screening it, and few enough that the probes stay in
// cache.
constexpr int64_t kQueriesPerScan = 64;
// A scan takes fewer queries if they ask for more rows than this in all, which bounds its memory.
constexpr int64_t kHitsPerScan = 1 << 20;
// A thread is worth waking for this much of the table.
constexpr int64_t kBytesPerThread = 256 << 10;
// Few enough for long streams, and enough that threads finish together.
constexpr int64_t kBlocksPerThread = 16;
// Rows are listed this many at a time, so that the list stays in the first cache.
constexpr int64_t kListedRows = 512;
constexpr int64_t kRowsBetweenChecks = 128 * kMaxTileRows;
// Reading a row takes about as long as screening it against this many probes.
constexpr double kReadingCost = 4;
// Jumping over rows takes about as long as reading so many bytes of a stream.
constexpr double kBytesPerGap = 400;

// Searches that read some rows together. Those rows include all that any of them allows.
struct Scan {
  const RowSet* rows;
  std::vector<Search*> searches;
};

// One thread's part of a scan.
class Scanner {
 public:
  Scanner(const SearchedTable& table, const Scan& scan)
      : kernels_(table.kernels), set_(*scan.rows), probes_(scan.searches.size()) {
    const TableView& rows = table.rows;
    bool needs_norms = false;
    selectors_.reserve(probes_.size());
    for (size_t i = 0; i < probes_.size(); ++i) {
      selectors_.emplace_back(table, *scan.searches[i], probes_[i], scratch_);
      needs_norms |= probes_[i].cosine;
    }
    if (rows.dim > kMaxScreenedDim) return;
    // The screen would read past the end of the table from its last rows.
    screened_rows_ = larger<int64_t>(rows.rows - (kOverreadBytes + rows.stride - 1) / rows.stride, 0);
    size_t floats = 2 * kernels_.tile_rows * (rows.dim + 32), space = 4 * floats + kCacheLine;
    panel_.reset(new float[space / 4]);
    void* aligned = panel_.get();
    std::align(kCacheLine, 4 * floats, aligned, space);
    screen_ = {rows,           table.biases,
               probes_.data(), int64_t(probes_.size()),
               needs_norms,    static_cast<float*>(aligned)};
  }

  void scan(int64_t start, int64_t stop) {
    const int64_t end = std::clamp(screened_rows_, start, stop);
    // A run of all rows needs no list, but for its last few.
    const int64_t run = set_.is_all() ? (end - start) / kMaxTileRows * kMaxTileRows : 0;
    screen({nullptr, start, run / kStreams}, run);
    RowCursor cursor(set_, start + run, end);
    while ((listed_ += cursor.fill(list_ + listed_, kListedRows - listed_)) >= kListedRows) {
      screen_listed((listed_ - kLookaheadRows) / kMaxTileRows * kMaxTileRows);
    }
    for (int64_t row = larger(screened_rows_, start); row < stop; ++row) {
      if (!set_.contains(row)) continue;
      check_stop();
      for (Selector& selector : selectors_) selector.add_unscreened(row);
    }
  }

  void finish() {
    std::fill_n(list_ + listed_, kMaxTileRows + kLookaheadRows, 0);
    screen_listed(listed_);
    for (Selector& selector : selectors_) {
      check_stop();
      selector.finish();
    }
  }

  const std::vector<Hit>& hits(size_t search) const { return selectors_[search].hits(); }

 private:
  void screen(const RowOrder& order, int64_t count) {
    for (int64_t done = 0; done < count;) {
      check_stop();
      done = kernels_.screen(screen_, order, done, lesser(done + kRowsBetweenChecks, count));
      for (size_t i = 0; i < probes_.size(); ++i) {
        if (probes_[i].found.count >= probes_[i].found.limit) selectors_[i].make_room();
      }
    }
  }

  // Takes the first `count` rows off the list.
  void screen_listed(int64_t count) {
    screen({list_, 0, 0}, count);
    if (count) listed_ = std::copy(list_ + count, list_ + listed_, list_) - list_;
  }

  const TopKKernels& kernels_;
  const RowSet& set_;
  std::vector<Probe> probes_;
  SelectorScratch scratch_;
  std::vector<Selector> selectors_;
  std::unique_ptr<float[]> panel_;
  Screen screen_{};
  int64_t screened_rows_ = 0, listed_ = 0;
  int64_t list_[kListedRows + RowCursor::kSpareRows + kMaxTileRows + kLookaheadRows];
};

// Merges each scanner's hits, from the back, into those that the search has so far.
void write_merged(const std::deque<Scanner>& scanners, size_t index, Search& search) {
  for (const Scanner& scanner : scanners) {
    const std::vector<Hit>& hits = scanner.hits(index);
    int64_t old = search.length, fresh = hits.size();
    search.length = lesser(old + fresh, search.k);
    while (fresh > 0) {
      const int64_t rank = old + fresh - 1;
      const bool is_old = old > 0 && better(hits[fresh - 1], {search.scores[old - 1], search.ids[old - 1]});
      const Hit hit = is_old ? Hit{search.scores[old - 1], search.ids[old - 1]} : hits[fresh - 1];
      --(is_old ? old : fresh);
      if (rank >= search.k) continue;
      search.ids[rank] = hit.row;
      search.scores[rank] = hit.score;
    }
  }
}

// All rows tie at zero, so the first ones win.
void answer_zero_query(int64_t rows, Search& search) {
  const RowSet& allowed = *search.allowed;
  for (int64_t row = allowed.next(0); row < rows && search.length < search.k; row = allowed.next(row + 1)) {
    if (holds(search.excluded, row)) continue;
    search.ids[search.length] = row;
    search.scores[search.length++] = 0;
  }
}

void run_scan(const SearchedTable& table, Scan& scan, int threads) {
  const int64_t rows = table.rows.rows;
  int64_t most = 1;
  std::vector<Search*> searches;
  for (Search* search : scan.searches) {
    search->query.prepare();
    if (search->query.is_zero() && !table.biases) {
      answer_zero_query(rows, *search);
    } else {
      searches.push_back(search);
      most = larger(most, search->k);
    }
  }
  if (searches.empty()) return;
  scan.searches = searches;
  // Each scanner collects a full answer, which is a waste unless its share of the rows is far larger.
  const int64_t worthwhile = scan.rows->size() / larger(kBytesPerThread / table.rows.stride, 16 * most);
  const int64_t count = std::clamp<int64_t>(worthwhile, 1, threads);
  const int64_t block_rows = round_up(rows / (count == 1 ? 1 : count * kBlocksPerThread) + 1, 64);
  std::deque<Scanner> scanners;
  for (int64_t i = 0; i < count; ++i) scanners.emplace_back(table, scan);
  std::atomic<int64_t> next_row{0};
  parallel_for(count, threads, [&](int64_t i) {
    for (int64_t first; (first = next_row.fetch_add(block_rows)) < rows;) {
      scanners[i].scan(first, lesser(first + block_rows, rows));
    }
    scanners[i].finish();
  });
  parallel_for(searches.size(), count, [&](int64_t i) { write_merged(scanners, i, *searches[i]); });
}

// Cuts a scan into equal ones of a size that suits the cache.
void add_scans(const Scan& whole, std::vector<Scan>& scans) {
  int64_t most = 1;
  for (const Search* search : whole.searches) most = larger(most, search->k);
  const int64_t count = whole.searches.size(),
                size = std::clamp<int64_t>(kHitsPerScan / most, 1, kQueriesPerScan);
  const int64_t parts = (count + size - 1) / size;
  const auto first = whole.searches.begin();
  for (int64_t i = 0; i < parts; ++i) {
    scans.push_back({whole.rows, {first + count * i / parts, first + count * (i + 1) / parts}});
  }
}

// Searches share a scan of all rows if that costs less than reading only their own. Even one search may gain,
// if its rows are short and scattered.
std::vector<Scan> plan_scans(std::vector<Search>& searches, const RowSet& all, int64_t stride) {
  std::vector<Scan> groups, scans;
  for (Search& search : searches) {
    if (groups.empty() || groups.back().rows != search.allowed) groups.push_back({search.allowed, {}});
    groups.back().searches.push_back(&search);
  }
  const auto saving = [&](const Scan& group) {
    const double queries = group.searches.size();
    const double share = double(group.rows->size()) / all.size();
    const double reading = share + group.rows->gaps() * kBytesPerGap / stride / all.size();
    return reading * kReadingCost + share * queries - queries;
  };
  double saved = 0;
  for (const Scan& group : groups) saved += larger(saving(group), 0.0);
  Scan shared{&all, {}};
  for (const Scan& group : groups) {
    if (saved >= kReadingCost && saving(group) > 0) {
      shared.searches.insert(shared.searches.end(), group.searches.begin(), group.searches.end());
    } else {
      add_scans(group, scans);
    }
  }
  add_scans(shared, scans);
  return scans;
}

}  // namespace

void run_searches(const SearchedTable& table, std::vector<Search>& searches, int threads) {
  const RowSet all = RowSet::all(table.rows.rows);
  std::vector<Scan> scans = plan_scans(searches, all, table.rows.stride);
  threads = larger(threads, 1);
  // With several scans for each thread, a thread takes whole scans and nothing needs merging.
  const bool scan_a_thread = int64_t(scans.size()) >= 4 * int64_t{threads};
  parallel_for(scans.size(), scan_a_thread ? threads : 1,
               [&](int64_t i) { run_scan(table, scans[i], scan_a_thread ? 1 : threads); });
}

}  // namespace rb
