// Answers many queries with one scan of a table.
#pragma once

#include "topk/query.h"

namespace rb {

struct Search {
  Query query;
  // Sorted rows that may not be returned.
  std::vector<int64_t> excluded;
  // How many rows to return, which is no more than there are to choose from.
  int64_t count;
  int64_t* ids;
  float* scores;
};

// Fills each search's ids and scores, best first, with ties to the lower row.
void run_searches(const TopKKernels& kernels, const TableView& table, std::vector<Search>& searches,
                  int threads);

}  // namespace rb
