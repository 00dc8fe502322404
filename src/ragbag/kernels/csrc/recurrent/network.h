// A recurrent network packed for one ISA, and the requests that it runs.
#pragma once

#include <atomic>
#include <vector>

#include "matmul/matrix.h"
#include "recurrent/kernels.h"

namespace rb {

struct Cell {
  Matrix input, recurrent, projection;
  const float *bias,
      *recurrent_bias;  // both of torch's are added into the first, unless the products are split
};

struct Network {
  const RecurrentKernels* kernels;
  CellKind kind;
  int64_t input_size, hidden_size, output_size, layers, directions;
  bool projects;
  float input_limit;
  std::vector<Cell> cells;  // by layer, then direction

  int64_t units() const { return round_up(hidden_size, kernels->lanes); }
  int64_t gate_width() const { return kind.gates * units(); }
  // The width of a step's output from one layer.
  int64_t layer_width() const { return directions * output_size; }
  // A layer that reads in both directions cannot start until the one below has seen every step.
  bool keeps_every_step() const { return directions == 2 && layers > 1; }
};

// One request, in its caller's buffers. States are (cells, batch, size).
struct EncodeJob {
  IntView lengths;
  int64_t batch, steps;
  TableView table;  // without ids, the vectors themselves
  IntView ids;
  const float *initial_h, *initial_c;  // null for zeros
  float *h, *c, *output;               // null where not wanted
  std::atomic<bool> refused{false};
};

inline TableView float_rows(const float* data, int64_t rows, int64_t width) {
  return {reinterpret_cast<const uint8_t*>(data), rows, width, 4 * width, Format::kFp32};
}

struct Sequence {
  EncodeJob* job;
  int64_t index;  // in the job's batch
  int64_t first_step, length;
};

// Sequences that one thread runs in step, longest first, so those still running are always a prefix.
using Group = std::vector<Sequence>;

// Fills each job's results, or marks it refused for bad lengths, ids or values. May throw std::bad_alloc,
// or what check_stop does.
void encode(const Network& network, std::vector<EncodeJob>& jobs, int threads);
// Whether the job's own lengths, ids and values are good. The rows of a table are not read.
bool accepts(const Network& network, EncodeJob& job);

}  // namespace rb
