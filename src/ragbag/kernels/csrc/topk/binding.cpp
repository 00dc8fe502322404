#include "base/binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "base/isa.h"
#include "topk/search.h"

namespace rb {

RB_DISPATCH_DOT(TopKKernels, top_k_kernels)

namespace {

// Flat ids, and one length a query.
using Exclusions = std::optional<std::pair<IntArray, IntArray>>;
// One bit a row, and how many are set.
using Mask = std::optional<std::pair<Array<const uint8_t, nb::ndim<1>>, int64_t>>;
// Queries, k, cosine, exclusions, padding id or -1, allowed ids, a mask; then the ids, scores and lengths to
// fill, with room for k a query.
using Request =
    std::tuple<Array<const float, nb::ndim<2>>, int64_t, bool, Exclusions, int64_t, std::optional<IntArray>,
               Mask, Array<int64_t, nb::ndim<1>>, Array<float, nb::ndim<1>>, Array<int64_t, nb::ndim<1>>>;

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

RowSet allowed_rows(const std::optional<IntArray>& ids, const Mask& mask, int64_t rows) {
  if (ids) return RowSet::of_ids(int_view(*ids), ids->shape(0), rows);
  if (!mask) return RowSet::all(rows);
  require(mask->first.shape(0) == size_t(rows + 7) / 8, "expected one bit a row");
  return RowSet::of_bits(mask->first.data(), rows, std::clamp<int64_t>(mask->second, 0, rows));
}

void add_searches(const TableView& table, const Request& request, bool has_biases, std::deque<RowSet>& sets,
                  std::vector<Search>& searches) {
  const auto& [queries, k, cosine, exclusions, padding_id, allowed, mask, ids, scores, lengths] = request;
  const int64_t count = queries.shape(0), room = lesser(ids.shape(0), scores.shape(0));
  require(lengths.shape(0) == size_t(count) && (!count || queries.shape(1) == size_t(table.dim)),
          "wrong shape");
  require(k >= 0 && k <= table.rows && (!count || k <= room / count), "no room for the result");
  require(!(cosine && has_biases), "a cosine takes no bias");
  if (!k || !count) return;
  sets.push_back(allowed_rows(allowed, mask, table.rows));
  ExclusionReader reader(exclusions, count, padding_id, table.rows);
  for (int64_t i = 0; i < count; ++i) {
    searches.push_back({Query(table, queries.data() + i * table.dim, cosine), &sets.back(), reader.read(i), k,
                        ids.data() + i * k, scores.data() + i * k});
  }
}

// Closes the gaps after answers shorter than k. Returns how many ids the request gets in all.
int64_t pack_answers(const Request& request, const Search*& search) {
  const auto& [queries, k, cosine, exclusions, padding_id, allowed, mask, ids, scores, lengths] = request;
  int64_t total = 0;
  std::fill_n(lengths.data(), lengths.shape(0), 0);
  for (size_t i = 0; k && i < lengths.shape(0); ++i, ++search) {
    std::memmove(ids.data() + total, search->ids, search->length * sizeof(int64_t));
    std::memmove(scores.data() + total, search->scores, search->length * sizeof(float));
    lengths.data()[i] = search->length;
    total += search->length;
  }
  return total;
}

std::vector<int64_t> top_k(const Table& table, const Table* biases, const std::vector<Request>& requests,
                           int threads) {
  require(!biases || (biases->view.dim == 1 && biases->view.rows == table.view.rows), "wrong biases");
  const SearchedTable searched{top_k_kernels_for(active_isa()), table.view, biases ? &biases->view : nullptr};
  Interruptible released;
  std::deque<RowSet> sets;
  std::vector<Search> searches;
  for (const Request& request : requests) add_searches(table.view, request, biases, sets, searches);
  run_searches(searched, searches, threads);
  std::vector<int64_t> totals;
  const Search* search = searches.data();
  for (const Request& request : requests) totals.push_back(pack_answers(request, search));
  return totals;
}

const Binding binding([](nb::module_& m) {
  m.def("top_k", top_k, nb::arg(), nb::arg().none(), nb::arg().noconvert(), nb::arg());
});

}  // namespace
}  // namespace rb
