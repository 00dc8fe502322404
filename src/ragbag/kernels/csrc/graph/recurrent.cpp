// One recurrent layer over a tile's sequences.
#include "graph/nest.h"
#include "recurrent/network.h"

namespace rb {
namespace {

// Views: the result, the (sequences, steps, inputs) input, and any initial h and c.
class Recurrent : public Step {
 public:
  explicit Recurrent(const StepSpec& spec)
      : views_(spec.views),
        network_(spec.network),
        wants_cell_(spec.numbers.at(0)),
        sequences_(Line(spec.views.at(1), 2).size),
        steps_(Line(spec.views[1], 1).size) {
    expect(network_ && network_->cells.size() == 1 && views_.size() <= 4, "not one recurrent layer");
    const int64_t sizes[] = {wants_cell_ ? network_->hidden_size : steps_ * network_->output_size,
                             steps_ * network_->input_size, network_->output_size, network_->hidden_size};
    for (size_t v = 0; v < views_.size(); ++v) {
      const View& view = views_[v];
      expect(view.item_bytes == 4 && view.is_dense() && view.values_in_row() == sequences_ * sizes[v],
             "a recurrent layer's views do not fit it");
      is_packed_ &= view.strides[0] == view.values_in_row();
    }
  }

  void run(Tile& tile) const override {
    // Rows that do not lie back to back are a job each. All jobs still share their products.
    const int64_t rows = is_packed_ ? tile.rows : 1, batch = rows * sequences_;
    const std::vector<int64_t> lengths(batch, steps_);
    std::vector<EncodeJob> jobs(tile.rows / rows);
    for (size_t j = 0; j < jobs.size(); ++j) {
      const auto data = [&](size_t v) {
        return v < views_.size() ? views_[v].data<float>(tile) + j * views_[v].strides[0] : nullptr;
      };
      EncodeJob& job = jobs[j];
      job.lengths = {lengths.data(), true};
      job.batch = batch, job.steps = batch * steps_;
      job.table = float_rows(data(1), job.steps, network_->input_size), job.ids = {};
      job.initial_h = data(2), job.initial_c = data(3);
      job.h = job.c = job.output = nullptr;
      (wants_cell_ ? job.c : job.output) = data(0);
    }
    encode(*network_, jobs, tile.threads);
    for (const EncodeJob& job : jobs) {
      if (job.refused) tile.fail(0, 0);
    }
  }

 private:
  std::vector<View> views_;
  const Network* network_;
  bool wants_cell_, is_packed_ = true;
  int64_t sequences_, steps_;
};

const StepKind recurrent_kind("recurrent", make_step<Recurrent>);

}  // namespace
}  // namespace rb
