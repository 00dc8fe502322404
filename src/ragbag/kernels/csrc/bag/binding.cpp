#include "base/binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bag/batch.h"
#include "bag/results.h"

namespace rb {
namespace {

using Weights = std::optional<Array<const float, nb::ndim<1>>>;
using Rate = std::pair<double, double>;
// table, pooling, padding id, weighted, (compute, memory) seconds an id, and a bag
using FeatureFields = std::tuple<const Table*, int, int64_t, bool, Rate, Rate>;

struct Plan {
  std::vector<Table> tables;  // keeps their storage alive
  BagPlan plan;
};

struct Job {
  nb::object plan;
  IntArray ids, lengths;
  Weights weights;
  BagRequest request;
};

void init_plan(Plan* self, const std::vector<FeatureFields>& features, bool skip_out_of_range) {
  require(!features.empty(), "a plan needs a feature");
  Plan built{{}, {{}, skip_out_of_range}};
  for (const auto& [table, pooling, padding_id, weighted, per_id, per_bag] : features) {
    require(table && pooling >= 0 && pooling <= static_cast<int>(Pooling::kNone), "bad feature");
    built.tables.push_back(*table);
    built.plan.features.push_back({table->view,
                                   static_cast<Pooling>(pooling),
                                   padding_id,
                                   weighted,
                                   {per_id.first, per_id.second},
                                   {per_bag.first, per_bag.second}});
  }
  new (self) Plan(std::move(built));
}

void init_job(Job* self, const Plan& plan, IntArray ids, IntArray lengths, Weights weights) {
  require(lengths.size() % plan.plan.features.size() == 0, "lengths do not divide among the features");
  require(!weights || weights->size() == ids.size(), "weights do not match the ids");
  new (self) Job{nb::find(plan), ids, lengths, weights,
                 BagRequest(plan.plan, int_view(ids), ids.size(), int_view(lengths), lengths.size(),
                            weights ? weights->data() : nullptr)};
}

// One flat result a job, or None for a job with an id out of range.
nb::list run_bags(const std::vector<const Job*>& jobs, int threads) {
  std::vector<const BagRequest*> requests;
  std::vector<float*> outs(jobs.size());
  nb::list results;
  for (size_t j = 0; j < jobs.size(); ++j) {
    require(jobs[j] && jobs[j]->request.valid(), "the job is not valid");
    requests.push_back(&jobs[j]->request);
    results.append(new_result(requests[j]->out_size(), &outs[j]));
  }
  std::vector<size_t> refused;
  {
    Interruptible released;
    refused = BagRequest::run(requests, outs, threads);
  }
  for (size_t j : refused) results[j] = nb::none();
  return results;
}

const Binding binding([](nb::module_& m) {
  nb::class_<Plan>(m, "BagPlan").def("__init__", init_plan);
  nb::class_<Job>(m, "BagJob")
      .def("__init__", init_job, nb::arg(), nb::arg().noconvert(), nb::arg().noconvert(),
           nb::arg().noconvert().none())
      .def_prop_ro("valid", [](const Job& job) { return job.request.valid(); })
      .def_prop_ro("out_size", [](const Job& job) { return job.request.out_size(); })
      .def_prop_ro(
          "seconds",
          [](const Job& job) { return Rate{job.request.seconds().compute, job.request.seconds().memory}; })
      .def("ids_in_range", [](const Job& job) { return job.request.ids_in_range(); })
      .def("unpooled_rows", [](const Job& job) { return job.request.unpooled_rows(); });
  m.def("run_bags", run_bags);
});

}  // namespace
}  // namespace rb
