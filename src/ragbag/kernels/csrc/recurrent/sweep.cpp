#include "recurrent/sweep.h"

#include <algorithm>

#include "base/scratch.h"
#include "base/watch.h"

namespace rb {
namespace {

// Steps are taken in chunks of this many rows. A chunk's inputs go through one product, which reads the
// input weights once, and its gates are still in cache when each step adds its recurrent part.
constexpr int64_t kChunkRows = kMaxGroup;

struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row) const { return {(*this)[row], stride}; }
};

class Sweeper {
 public:
  Sweeper(const Network& network, const Group& group, const Sweep& sweep)
      : network_(network), group_(group), sweep_(sweep), size_(group.size()) {
    for (int64_t i = 1; i < size_; ++i) starts_[i] = starts_[i - 1] + group[i - 1].length;
    for (const Sequence& sequence : group) starts_from_zero_ &= !sequence.job->initial_h;
  }

  bool run() {
    thread_local Scratch kept;
    Borrowed<Scratch> scratch(kept);
    if (!lay_out_scratch(scratch)) return false;
    for_each_state(
        [&](const Sequence& sequence, int64_t row, float* h, float* c) { load(sequence, row, h, c); });
    int64_t running = size_;
    for (int64_t step = 0; step < group_[0].length;) {
      if (step > 0) check_stop();
      Chunk chunk{step, 0, 0, {}};
      for (;; ++step) {
        while (running > 0 && group_[running - 1].length <= step) --running;
        if (running == 0 || chunk.rows + running > kChunkRows) break;
        for (int64_t i = 0; i < running; ++i) read_input(i, step, inputs_[chunk.rows++]);
        chunk.running[chunk.steps++] = running;
      }
      for (int64_t layer = sweep_.first_layer; layer < sweep_.end_layer; ++layer) run_layer(layer, chunk);
    }
    for_each_state([&](const Sequence& sequence, int64_t row, const float* h, const float* c) {
      const EncodeJob& job = *sequence.job;
      if (job.h) std::copy_n(h, network_.output_size, job.h + row * network_.output_size);
      if (job.c) std::copy_n(c, network_.hidden_size, job.c + row * network_.hidden_size);
    });
    return true;
  }

 private:
  struct Chunk {
    int64_t first_step, steps, rows;
    int64_t running[kChunkRows];
  };

  bool lay_out_scratch(Scratch& scratch) {
    const int64_t units = network_.units(), states = (sweep_.end_layer - sweep_.first_layer) * size_;
    const int64_t widest = std::max({network_.input_size, network_.layer_width(), units});
    const struct {
      Rows* rows;
      int64_t count, width;
    } parts[] = {
        {&h_, states, network_.output_size},
        {&c_, states, units},
        {&unprojected_, size_, units},
        {&zeros_, 1, network_.output_size},
        {&inputs_, kChunkRows, widest},
        {&gates_, kChunkRows, network_.gate_width()},
        {&recurrent_, network_.kind.splits_products ? size_ : 0, network_.gate_width()},
        {&coded_, kChunkRows, coded_row_words(widest)},
    };
    int64_t words = 0;
    for (const auto& part : parts) {
      // An odd number of cache lines spreads a column over the cache's sets.
      part.rows->stride = round_up(part.width, kMaxLanes) | kMaxLanes;
      words += part.count * part.rows->stride;
    }
    float* next = static_cast<float*>(scratch.reserve(4 * words));
    if (!next) return false;
    for (const auto& part : parts) {
      part.rows->data = next;
      next += part.count * part.rows->stride;
    }
    std::fill_n(zeros_.data, zeros_.stride, 0.0f);
    return true;
  }

  // Calls visit(sequence, its row in the job's states, h, c) for each layer.
  template <class Visit>
  void for_each_state(const Visit& visit) {
    for (int64_t layer = sweep_.first_layer, state = 0; layer < sweep_.end_layer; ++layer) {
      for (const Sequence& sequence : group_) {
        visit(sequence, cell_index(layer) * sequence.job->batch + sequence.index, h_[state], c_[state]);
        ++state;
      }
    }
  }

  void load(const Sequence& sequence, int64_t row, float* h, float* c) {
    std::fill_n(h, round_up(network_.output_size, kMaxLanes), 0.0f);
    std::fill_n(c, network_.units(), 0.0f);
    EncodeJob& job = *sequence.job;
    if (job.initial_h) read_row(job, float_rows(job.initial_h, row + 1, network_.output_size), row, h);
    if (job.initial_c) read_row(job, float_rows(job.initial_c, row + 1, network_.hidden_size), row, c);
  }

  void read_row(EncodeJob& job, const TableView& table, int64_t row, float* out) {
    if (row < 0 || row >= table.rows) {
      std::fill_n(out, table.dim, 0.0f);
    } else if (network_.kernels->read_row(table, row, network_.input_limit, out)) {
      return;
    }
    job.refused.store(true, std::memory_order_relaxed);
  }

  void read_input(int64_t i, int64_t step, float* out) {
    if (sweep_.below) {
      const int64_t width = network_.layer_width();
      std::copy_n(sweep_.below + (starts_[i] + position(i, step)) * width, width, out);
      return;
    }
    EncodeJob& job = *group_[i].job;
    if (step + 1 < group_[i].length) prefetch(job.table, input_row(i, step + 1));
    read_row(job, job.table, input_row(i, step), out);
  }

  static void prefetch(const TableView& table, int64_t row) {
    if (row < 0 || row >= table.rows) return;
    for (int64_t byte = 0; byte < table.stride; byte += kCacheLine) {
      __builtin_prefetch(table.data + row * table.stride + byte);
    }
  }

  void run_layer(int64_t layer, const Chunk& chunk) {
    const Cell& cell = network_.cells[cell_index(layer)];
    const int64_t first_state = (layer - sweep_.first_layer) * size_;
    const Rows h = h_.from(first_state), c = c_.from(first_state);
    const Rows hidden = network_.projects ? unprojected_ : h;
    multiply(cell.input, inputs_, chunk.rows, {const_cast<float*>(cell.bias), 0}, gates_, false);
    for (int64_t k = 0, row = 0; k < chunk.steps; row += chunk.running[k++]) {
      const int64_t step = chunk.first_step + k, running = chunk.running[k];
      const Rows gates = gates_.from(row);
      Rows recurrent{const_cast<float*>(cell.recurrent_bias), 0};
      // Going back and forth starts each step on the weights that the last one left in cache.
      if (step > 0 || !starts_from_zero_) {
        const bool splits = network_.kind.splits_products;
        multiply(cell.recurrent, h, running, splits ? recurrent : gates, splits ? recurrent_ : gates,
                 step & 1);
        recurrent = recurrent_;
      }
      for (int64_t i = 0; i < running; ++i) {
        network_.kind.update(gates[i], recurrent[i], network_.units(), c[i], hidden[i]);
      }
      if (network_.projects) multiply(cell.projection, hidden, running, {zeros_.data, 0}, h, false);
      for (int64_t i = 0; i < running; ++i) {
        float* out = layer + 1 < sweep_.end_layer ? inputs_[row + i] : output_row(i, step);
        if (out) std::copy_n(h[i], network_.output_size, out);
      }
    }
  }

  void multiply(const Matrix& matrix, Rows rows, int64_t count, Rows base, Rows out, bool backward) {
    if (matrix.is_int8()) {
      const Rows coded{coded_.data, coded_row_words(matrix.depth())};
      matrix.quantize(rows.data, rows.stride, count, coded.data, coded.stride);
      rows = coded;
    }
    matrix.multiply(
        {rows.data, rows.stride, count, base.data, base.stride, out.data, out.stride, backward, false},
        sweep_.threads);
  }

  int64_t cell_index(int64_t layer) const { return layer * network_.directions + sweep_.direction; }

  int64_t position(int64_t i, int64_t step) const {
    return sweep_.direction ? group_[i].length - 1 - step : step;
  }

  int64_t input_row(int64_t i, int64_t step) const {
    const int64_t index = group_[i].first_step + position(i, step);
    return group_[i].job->ids.data ? group_[i].job->ids[index] : index;
  }

  float* output_row(int64_t i, int64_t step) const {
    float* steps = sweep_.above ? sweep_.above : group_[i].job->output;
    if (!steps) return nullptr;
    const int64_t row = (sweep_.above ? starts_[i] : group_[i].first_step) + position(i, step);
    return steps + row * network_.layer_width() + sweep_.direction * network_.output_size;
  }

  const Network& network_;
  const Group& group_;
  const Sweep& sweep_;
  const int64_t size_;
  int64_t starts_[kMaxGroup] = {};  // of each sequence in `below` and `above`
  // Then the first recurrent product is zero. Leaving it out changes no bit: the gates treat -0 as 0.
  bool starts_from_zero_ = true;
  Rows h_, c_, unprojected_, zeros_, inputs_, gates_, recurrent_, coded_;
};

}  // namespace

bool run_sweep(const Network& network, const Group& group, const Sweep& sweep) {
  return Sweeper(network, group, sweep).run();
}

}  // namespace rb
