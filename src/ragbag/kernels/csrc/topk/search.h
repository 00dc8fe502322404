// Answers many queries with as few scans of a table as pay.
#pragma once

#include "topk/query.h"
#include "topk/row_set.h"

namespace rb {

struct SearchedTable {
  const TopKKernels& kernels;
  TableView rows;
  // One for each row, or null.
  const TableView* biases;
};

struct Search {
  Query query;
  const RowSet* allowed;
  // Sorted rows that may not be returned.
  std::vector<int64_t> excluded;
  // At least 1. There is room for so many ids and scores.
  int64_t k;
  int64_t* ids;
  float* scores;
  // How many were found.
  int64_t length = 0;

  bool may_return(int64_t row) const { return allowed->contains(row) && !holds(excluded, row); }
};

// Fills each search's ids and scores, best first, with ties to the lower row. Searches with the same
// `allowed` must be adjacent.
void run_searches(const SearchedTable& table, std::vector<Search>& searches, int threads);

}  // namespace rb
