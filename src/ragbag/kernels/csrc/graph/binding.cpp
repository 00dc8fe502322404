// Builds a plan from what graph/program.py writes, and runs it.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "graph/held_call.h"
#include "graph/plan.h"
#include "matmul/matrix.h"
#include "recurrent/network.h"

namespace rb {
namespace {

struct OutputSpec {
  nb::object name, dtype;
  std::vector<int64_t> shape;  // in which -1 is the number of rows
};

struct HeldPlan {
  nb::object buffers, steps;  // these keep the constants, tables and weights alive
  Plan plan;
  std::vector<OutputSpec> outputs;
  nb::object empty = nb::module_::import_("numpy").attr("empty");
};

class Words {
 public:
  explicit Words(const Array<const int64_t, nb::ndim<1>>& words)
      : next_(words.data()), end_(next_ + words.size()) {}

  int64_t one() {
    require(next_ < end_, "the plan ends early");
    return *next_++;
  }
  void append(int64_t count, std::vector<int64_t>& to) {
    while (count-- > 0) to.push_back(one());
  }

 private:
  const int64_t *next_, *end_;
};

Buffer read_buffer(nb::handle fields, Words& words) {
  Buffer buffer{Stage(nb::cast<int>(fields[0])), nb::cast<int64_t>(fields[1]), words.one(), nullptr};
  require(buffer.size >= 0 && buffer.size < int64_t{1} << 40, "a buffer's size is not valid");
  if (buffer.stage == Stage::kConstant) {
    const auto bytes = nb::cast<Array<const uint8_t, nb::ndim<1>>>(fields[2], false);
    require(int64_t(bytes.size()) >= buffer.size * buffer.item_bytes + kOverread, "a constant is too short");
    buffer.constant = reinterpret_cast<const char*>(bytes.data());
  }
  return buffer;
}

View read_view(const std::vector<Buffer>& buffers, Words& words) {
  const int64_t number = words.one();
  const Buffer& buffer = buffers.at(number);
  View view{number, buffer.item_bytes, words.one(), {1}, {buffer.stage == Stage::kRow ? buffer.size : 0}};
  const int64_t rank = words.one();
  words.append(rank, view.sizes);
  words.append(rank, view.strides);
  if (view.values_in_row() == 0) view.offset = 0;
  return view;
}

PlannedStep read_step(nb::handle fields, const std::vector<Buffer>& buffers, Words& words) {
  PlannedStep step{nb::cast<std::string>(fields[0]), Stage(nb::cast<int>(fields[1])), {}};
  StepSpec& spec = step.spec;
  for (int64_t count = words.one(); count > 0; --count) spec.views.push_back(read_view(buffers, words));
  words.append(words.one(), spec.numbers);
  for (nb::handle object : nb::cast<nb::tuple>(fields[2])) {
    if (nb::isinstance<nb::str>(object)) {
      spec.names.push_back(nb::cast<std::string>(object));
    } else if (nb::isinstance<Matrix>(object)) {
      spec.matrix = nb::cast<const Matrix*>(object);
    } else if (nb::isinstance<Network>(object)) {
      spec.network = nb::cast<const Network*>(object);
    } else if (nb::isinstance<Table>(object)) {
      spec.tables.push_back(nb::cast<const Table&>(object).view);
    } else {  // the rows and dim of a table that is held elsewhere
      spec.tables.push_back(
          {nullptr, nb::cast<int64_t>(object[0]), nb::cast<int64_t>(object[1]), 0, Format::kFp32});
    }
  }
  return step;
}

void init_plan(HeldPlan* self, nb::tuple buffer_fields, nb::tuple step_fields,
               Array<const int64_t, nb::ndim<1>> numbers, bool merges, nb::list output_fields) {
  Words words(numbers);
  std::vector<Buffer> buffers;
  for (nb::handle fields : buffer_fields) buffers.push_back(read_buffer(fields, words));
  std::vector<PlannedStep> steps;
  for (nb::handle fields : step_fields) steps.push_back(read_step(fields, buffers, words));
  std::vector<OutputSpec> outputs;
  for (nb::handle fields : output_fields)
    outputs.push_back({fields[0], fields[1], nb::cast<std::vector<int64_t>>(fields[2])});
  new (self) HeldPlan{buffer_fields, step_fields, Plan(std::move(buffers), steps, merges), outputs};
}

template <class T>
nb::bytes copied(int64_t count, const std::function<T(int64_t)>& value) {
  std::vector<T> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = value(i);
  return nb::bytes(values.data(), count * sizeof(T));
}

// `callback` takes (table, pooling, padding id, ids, lengths, weights or None) for each segment, with the
// arrays as bytes, and returns the rows of each.
void fetch_rows(nb::handle callback, const std::vector<Segment>& segments,
                const std::vector<int64_t>& tables) {
  nb::gil_scoped_acquire acquired;
  nb::list asked;
  for (size_t s = 0; s < segments.size(); ++s) {
    const Segment& each = segments[s];
    asked.append(nb::make_tuple(
        tables[s], int(each.pooling), each.padding_id,
        copied<int64_t>(each.id_count, [&](int64_t i) { return each.ids[i]; }),
        copied<int64_t>(each.bag_count, [&](int64_t i) { return each.lengths.data ? each.lengths[i] : 1; }),
        each.weights ? nb::object(nb::bytes(each.weights, 4 * each.id_count)) : nb::none()));
  }
  const nb::object answers = callback(asked);
  for (size_t s = 0; s < segments.size(); ++s) {
    const Segment& each = segments[s];
    const auto rows = nb::cast<Array<const float>>(answers[s], false);
    const int64_t dim = each.table.dim;
    require(int64_t(rows.size()) == each.bag_count * dim, "the fetched rows have the wrong shape");
    for (int64_t bag = 0; bag < each.bag_count; ++bag)
      std::copy_n(rows.data() + bag * dim, dim, each.out + bag * each.out_stride);
  }
}

nb::dict new_outputs(const HeldPlan& held, Job& job) {
  nb::dict outputs;
  for (const OutputSpec& output : held.outputs) {
    const nb::object shape = nb::steal(PyTuple_New(output.shape.size()));
    for (size_t axis = 0; axis < output.shape.size(); ++axis)
      PyTuple_SET_ITEM(
          shape.ptr(), axis,
          nb::int_(output.shape[axis] < 0 ? job.call->rows : output.shape[axis]).release().ptr());
    const nb::object result = held.empty(shape, output.dtype);
    const NumpyArray* array = NumpyArray::of(result);
    require(array && array->format(), "an output's type is not valid");
    job.results.push_back({array->data, array->size() * array->item_bytes()});
    outputs[output.name] = result;
  }
  return outputs;
}

// For each call, its outputs by name, or (step, part, value) if it failed.
nb::list run_plan(const HeldPlan& held, nb::list calls, int64_t tile_rows, int threads, nb::handle callback) {
  require(tile_rows > 0 && threads > 0, "expected a row in a tile, and a thread");
  std::vector<Job> jobs(calls.size());
  nb::list outcomes;
  for (size_t j = 0; j < jobs.size(); ++j) {
    jobs[j].call = &nb::cast<const HeldCall&>(calls[j]).call;
    outcomes.append(new_outputs(held, jobs[j]));
  }
  const Fetch fetch = [&](const auto& segments, const auto& tables) {
    fetch_rows(callback, segments, tables);
  };
  const bool fetches = !callback.is_none();
  {
    Interruptible released;
    held.plan.run(jobs, tile_rows, fetches ? 1 : threads, fetches ? &fetch : nullptr);
  }
  for (size_t j = 0; j < jobs.size(); ++j) {
    const Fault& fault = jobs[j].fault;
    if (fault.step >= 0) outcomes[j] = nb::make_tuple(fault.step, fault.part, fault.value);
  }
  return outcomes;
}

const Binding binding([](nb::module_& m) {
  m.attr("OVERREAD") = kOverread;
  m.def("coded_row_words", [](int64_t depth) { return coded_row_words(depth); });
  nb::class_<HeldPlan>(m, "GraphPlan")
      .def("__init__", init_plan)
      .def_prop_ro("once_bytes", [](const HeldPlan& held) { return held.plan.bytes(Stage::kOnce); })
      .def_prop_ro("row_bytes", [](const HeldPlan& held) { return held.plan.bytes(Stage::kRow); })
      .def("run", run_plan, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
});

}  // namespace
}  // namespace rb
