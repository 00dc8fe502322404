#include "base/binding.h"

#include <nanobind/stl/vector.h>

#include "base/isa.h"
#include "recurrent/network.h"

namespace rb {

RB_DISPATCH_SIMD(RecurrentKernels, recurrent_kernels)

namespace {

// Keeps every array that it reads alive, and checks its size.
class Holder {
 public:
  template <class T>
  T* data(nb::handle object, int64_t size) {
    const auto array = nb::cast<Array<T>>(object, false);
    require(static_cast<int64_t>(array.size()) == size, "a recurrent layer's array has the wrong size");
    held_.emplace_back(array);
    return array.data();
  }

  template <class T>
  T* optional_data(nb::handle object, int64_t size) {
    return object.is_none() ? nullptr : data<T>(object, size);
  }

  IntView ints(nb::handle object, int64_t& count) {
    const auto array = nb::cast<IntArray>(object, false);
    held_.emplace_back(array);
    count = array.size();
    return int_view(array);
  }

 private:
  std::vector<nb::ndarray<nb::ro>> held_;
};

class Recurrent {
 public:
  // Each of `cells` is (bias, recurrent bias, input, recurrent, projection), with every gate padded to whole
  // vectors.
  Recurrent(bool is_gru, int64_t input_size, int64_t hidden_size, int64_t proj_size, int64_t directions,
            float input_limit, nb::list cells)
      : cells_(cells) {
    const int64_t count = cells.size();
    require(input_size > 0 && hidden_size > 0 && proj_size >= 0 && !(is_gru && proj_size) &&
                (directions == 1 || directions == 2) && count > 0 && count % directions == 0,
            "not the sizes of a recurrent layer");
    const RecurrentKernels& kernels = recurrent_kernels_for(active_isa());
    network_ = {&kernels,
                is_gru ? kernels.gru : kernels.lstm,
                input_size,
                hidden_size,
                proj_size ? proj_size : hidden_size,
                count / directions,
                directions,
                proj_size > 0,
                input_limit,
                {}};
    const int64_t gates = network_.gate_width();
    for (int64_t i = 0; i < count; ++i) {
      const nb::object cell = cells[i];
      network_.cells.push_back({matrix(cell[2], gates, i < directions ? input_size : network_.layer_width()),
                                matrix(cell[3], gates, network_.output_size),
                                proj_size ? matrix(cell[4], proj_size, hidden_size) : Matrix{},
                                weights_.data<const float>(cell[0], gates),
                                is_gru ? weights_.data<const float>(cell[1], gates) : nullptr});
    }
  }

  const Network& network() const { return network_; }

  bool accepts(nb::tuple inputs) const {
    Holder holder;
    EncodeJob job;
    read_inputs(inputs, holder, job);
    return rb::accepts(network_, job);
  }

  // Each of `results` is (h, c or None, output or None). Returns the positions of the refused jobs.
  std::vector<int64_t> run(nb::list inputs, nb::list results, int threads) const {
    require(inputs.size() == results.size() && threads > 0, "expected a result for each input, and a thread");
    Holder holder;
    std::vector<EncodeJob> jobs(inputs.size());
    for (size_t i = 0; i < jobs.size(); ++i) {
      EncodeJob& job = jobs[i];
      read_inputs(nb::cast<nb::tuple>(inputs[i]), holder, job);
      const nb::object result = results[i];
      job.h = holder.data<float>(result[0], states(job) * network_.output_size);
      job.c = holder.optional_data<float>(result[1], states(job) * network_.hidden_size);
      job.output = holder.optional_data<float>(result[2], job.steps * network_.layer_width());
    }
    Interruptible released;
    encode(network_, jobs, threads);
    std::vector<int64_t> refused;
    for (size_t i = 0; i < jobs.size(); ++i) {
      if (jobs[i].refused) refused.push_back(i);
    }
    return refused;
  }

 private:
  static Matrix matrix(nb::object object, int64_t outputs, int64_t depth) {
    const Matrix& matrix = nb::cast<const Matrix&>(object);
    require(matrix.outputs() == outputs && matrix.depth() == depth,
            "a recurrent layer's matrix has the wrong shape");
    return matrix;
  }

  int64_t states(const EncodeJob& job) const { return network_.cells.size() * job.batch; }

  // `inputs` is (lengths, table or None, ids or vectors, h or None, c or None). The caller's list keeps the
  // table alive.
  void read_inputs(const nb::tuple& inputs, Holder& holder, EncodeJob& job) const {
    require(inputs.size() == 5, "expected five inputs");
    job.lengths = holder.ints(inputs[0], job.batch);
    if (inputs[1].is_none()) {
      job.steps = nb::len(nb::handle(inputs[2]));
      const float* vectors = holder.data<const float>(inputs[2], job.steps * network_.input_size);
      job.table = float_rows(vectors, job.steps, network_.input_size);
      job.ids = {};
    } else {
      job.table = nb::cast<const Table&>(inputs[1]).view;
      require(job.table.dim == network_.input_size, "the table's dim is not the layer's input size");
      job.ids = holder.ints(inputs[2], job.steps);
    }
    job.initial_h = holder.optional_data<const float>(inputs[3], states(job) * network_.output_size);
    job.initial_c = holder.optional_data<const float>(inputs[4], states(job) * network_.hidden_size);
  }

  nb::list cells_;  // keeps the matrices' storage alive
  Network network_;
  Holder weights_;
};

const Binding binding([](nb::module_& m) {
  m.def("lanes", [] { return recurrent_kernels_for(active_isa()).lanes; });
  nb::class_<Network>(m, "Network");
  nb::class_<Recurrent>(m, "Recurrent")
      .def(nb::init<bool, int64_t, int64_t, int64_t, int64_t, float, nb::list>())
      .def_prop_ro("network", &Recurrent::network)
      .def("accepts", &Recurrent::accepts)
      .def("run", &Recurrent::run);
});

}  // namespace
}  // namespace rb
