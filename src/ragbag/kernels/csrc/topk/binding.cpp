#include "base/binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/isa.h"
#include "topk/search.h"

namespace rb {

RB_DISPATCH_SIMD(TopKKernels, top_k_kernels)

namespace {

// Flat ids, and one length a query.
using Exclusions = std::optional<std::pair<IntArray, IntArray>>;
// Queries, k, cosine, exclusions, padding id or -1; then the ids, scores and lengths to fill.
using Request =
    std::tuple<Array<const float, nb::ndim<2>>, int64_t, bool, Exclusions, int64_t,
               Array<int64_t, nb::ndim<1>>, Array<float, nb::ndim<1>>, Array<int64_t, nb::ndim<1>>>;

// Reads each query's excluded rows in turn, from arrays that may change meanwhile.
class ExclusionReader {
 public:
  ExclusionReader(const Exclusions& exclusions, int64_t queries, int64_t padding_id, int64_t rows)
      : padding_id_(padding_id), rows_(rows) {
    if (!exclusions) return;
    ids_ = int_view(exclusions->first);
    lengths_ = int_view(exclusions->second);
    id_count_ = exclusions->first.shape(0);
    require(exclusions->second.shape(0) == size_t(queries), "expected one list of exclusions a query");
  }

  std::vector<int64_t> read(int64_t query) {
    const int64_t length = id_count_ ? lengths_[query] : 0;
    if (length < 0 || length > id_count_ - position_) throw Refusal("exclude changed while it was in use.");
    std::vector<int64_t> rows;
    rows.reserve(length);
    const auto add = [&](int64_t id) {
      if (id >= 0 && id < rows_) rows.push_back(id);
    };
    for (int64_t i = 0; i < length; ++i) add(ids_[position_++]);
    add(padding_id_);
    std::sort(rows.begin(), rows.end());
    rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
    return rows;
  }

 private:
  int64_t padding_id_, rows_, id_count_ = 0, position_ = 0;
  IntView ids_{}, lengths_{};
};

// Returns how many ids the request gets in all.
int64_t add_searches(const TableView& table, const Request& request, std::vector<Search>& searches) {
  const auto& [queries, k, cosine, exclusions, padding_id, ids, scores, lengths] = request;
  const int64_t count = queries.shape(0), room = lesser(ids.shape(0), scores.shape(0));
  require(k > 0 && lengths.shape(0) == size_t(count) && (!count || queries.shape(1) == size_t(table.dim)),
          "wrong shape");
  ExclusionReader reader(exclusions, count, padding_id, table.rows);
  int64_t total = 0;
  for (int64_t i = 0; i < count; ++i) {
    std::vector<int64_t> excluded = reader.read(i);
    const int64_t length = lesser<int64_t>(k, table.rows - excluded.size());
    require(length <= room - total, "no room for the result");
    if (length > 0) {
      searches.push_back({Query(table, queries.data() + i * table.dim, cosine), std::move(excluded), length,
                          ids.data() + total, scores.data() + total});
    }
    lengths.data()[i] = length;
    total += length;
  }
  return total;
}

std::vector<int64_t> top_k(const Table& table, const std::vector<Request>& requests, int threads) {
  const TopKKernels& kernels = top_k_kernels_for(active_isa());
  nb::gil_scoped_release released;
  std::vector<Search> searches;
  std::vector<int64_t> totals;
  for (const Request& request : requests) totals.push_back(add_searches(table.view, request, searches));
  run_searches(kernels, table.view, searches, threads);
  return totals;
}

const Binding binding([](nb::module_& m) {
  m.def("top_k", top_k, nb::arg(), nb::arg().noconvert(), nb::arg());
});

}  // namespace
}  // namespace rb
