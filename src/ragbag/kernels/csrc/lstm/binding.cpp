#include "base/binding.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "base/isa.h"
#include "lstm/network.h"

namespace rb {

RB_DISPATCH_SIMD(LstmFloatKernels, lstm_float_kernels)
RB_DISPATCH_DOT(LstmDotKernels, lstm_dot_kernels)

namespace {

// Keeps every array that it reads alive, and checks its size.
class Holder {
 public:
  template <class T>
  T* data(nb::handle object, int64_t size) {
    const auto array = nb::cast<Array<T>>(object, false);
    require(static_cast<int64_t>(array.size()) == size, "an LSTM array has the wrong size");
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

class Lstm {
 public:
  // Each of `cells` is (bias, input, recurrent, projection), and each matrix is (words, scales, sums).
  Lstm(int64_t input_size, int64_t hidden_size, int64_t proj_size, int64_t directions, bool int8,
       bool reduce_range, float input_limit, nb::list cells) {
    const int64_t count = cells.size();
    require(input_size > 0 && hidden_size > 0 && proj_size >= 0 && (directions == 1 || directions == 2) &&
                count > 0 && count % directions == 0,
            "not the sizes of an LSTM");
    const LstmDotKernels& dots = lstm_dot_kernels_for(active_isa());
    const Int8Kernels* kernels = !int8 ? nullptr : reduce_range ? &dots.reduced_range : &dots.full_range;
    network_ = {&lstm_float_kernels_for(active_isa()),
                kernels,
                input_size,
                hidden_size,
                proj_size ? proj_size : hidden_size,
                count / directions,
                directions,
                proj_size > 0,
                input_limit,
                {}};
    const int64_t gates = 4 * network_.units();
    for (int64_t i = 0; i < count; ++i) {
      const nb::object cell = cells[i];
      network_.cells.push_back({matrix(cell[1], gates, i < directions ? input_size : network_.layer_width()),
                                matrix(cell[2], gates, network_.output_size),
                                proj_size ? matrix(cell[3], proj_size, hidden_size) : MatrixView{},
                                weights_.data<const float>(cell[0], gates)});
    }
  }

  bool accepts(nb::tuple inputs) const {
    Holder holder;
    EncodeJob job;
    read_inputs(inputs, holder, job);
    return rb::accepts(network_, job);
  }

  // Each of `results` is (h, c, output or None). Returns the positions of the refused jobs.
  std::vector<int64_t> run(nb::list inputs, nb::list results, int threads) const {
    require(inputs.size() == results.size() && threads > 0, "expected a result for each input, and a thread");
    Holder holder;
    std::vector<EncodeJob> jobs(inputs.size());
    for (size_t i = 0; i < jobs.size(); ++i) {
      EncodeJob& job = jobs[i];
      read_inputs(nb::cast<nb::tuple>(inputs[i]), holder, job);
      const nb::object result = results[i];
      job.h = holder.data<float>(result[0], states(job) * network_.output_size);
      job.c = holder.data<float>(result[1], states(job) * network_.hidden_size);
      job.output = holder.optional_data<float>(result[2], job.steps * network_.layer_width());
    }
    nb::gil_scoped_release released;
    encode(network_, jobs, threads);
    std::vector<int64_t> refused;
    for (size_t i = 0; i < jobs.size(); ++i) {
      if (jobs[i].refused) refused.push_back(i);
    }
    return refused;
  }

 private:
  MatrixView matrix(nb::object parts, int64_t outputs, int64_t depth) {
    const int64_t width = kPanelVectors * network_.floats->lanes, columns = round_up(outputs, width);
    const int64_t words = columns * (network_.int8 ? code_words(depth) : depth);
    return {weights_.data<const int32_t>(parts[0], words),
            network_.int8 ? weights_.data<const float>(parts[1], columns) : nullptr,
            network_.int8 ? weights_.data<const float>(parts[2], columns) : nullptr, depth, columns / width};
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
      require(job.table.dim == network_.input_size, "the table's dim is not the LSTM's input size");
      job.ids = holder.ints(inputs[2], job.steps);
    }
    require(inputs[3].is_none() == inputs[4].is_none(), "expected both h and c, or neither");
    job.initial_h = holder.optional_data<const float>(inputs[3], states(job) * network_.output_size);
    job.initial_c = holder.optional_data<const float>(inputs[4], states(job) * network_.hidden_size);
  }

  Network network_;
  Holder weights_;
};

const Binding binding([](nb::module_& m) {
  // (lanes, the offset of int8 weights) for the active ISA.
  m.def("lstm_layout", [] {
    return std::pair(lstm_float_kernels_for(active_isa()).lanes,
                     lstm_dot_kernels_for(active_isa()).weight_offset);
  });
  nb::class_<Lstm>(m, "Lstm")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, bool, bool, float, nb::list>())
      .def("accepts", &Lstm::accepts)
      .def("run", &Lstm::run);
});

}  // namespace
}  // namespace rb
