// Finds one search's best rows among those that pass the screen.
//
// The k-th greatest lower bound is a score that k rows reach, so it can serve as the screen's threshold. Most
// candidates are then overtaken before the scan ends, and never need an exact score.
#pragma once

#include <memory>

#include "topk/search.h"

namespace rb {

struct Hit {
  float score;
  int64_t row;
};

constexpr auto better = [](const Hit& a, const Hit& b) {
  return a.score > b.score || (a.score == b.score && a.row < b.row);
};

// What the selectors of one thread share.
struct SelectorScratch {
  std::vector<float> decoded;
  std::vector<Hit> hits;
};

// Only the constructor allocates.
class Selector {
 public:
  // Sets up `probe`, whose candidates it keeps.
  Selector(const SearchedTable& table, const Search& search, Probe& probe, SelectorScratch& scratch);

  // Takes a row that the screen cannot read.
  void add_unscreened(int64_t row);
  // If the probe is full, raises its threshold and drops candidates.
  void make_room();
  // After this, hits() are the best rows, in order.
  void finish();
  const std::vector<Hit>& hits() const { return hits_; }

 private:
  template <class Keeps>
  void keep_candidates(int64_t first, const Keeps& keeps);
  void drop_overtaken();
  void score_candidates();
  void raise_threshold(float score);

  const SearchedTable& table_;
  const Search& search_;
  Probe& probe_;
  SelectorScratch& scratch_;
  std::unique_ptr<int64_t[]> rows_;
  std::unique_ptr<float[]> bounds_;
  // The first so many candidates are known to be allowed.
  int64_t checked_ = 0;
  // Rows with exact scores. Once is_full_, the first k are the best so far, and the worst of them is last.
  std::vector<Hit> hits_;
  bool is_full_ = false;
};

}  // namespace rb
