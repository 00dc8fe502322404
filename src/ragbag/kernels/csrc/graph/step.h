// A plan is a list of steps. Each does one thing to a tile of rows, reading and writing views of buffers.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bag/kernels.h"
#include "graph/call.h"
#include "graph/kernels.h"

namespace rb {

class Matrix;
struct Network;

// Fills the segments' results from tables that are held elsewhere. `tables` numbers the table of each.
using Fetch = std::function<void(const std::vector<Segment>& segments, const std::vector<int64_t>& tables)>;

struct Tile {
  char* const* buffers;
  int64_t rows;
  const Piece* pieces;
  int64_t piece_count;
  int threads;
  const Fetch* fetch;  // null where the tables are here
  bool is_large;       // then steps call check_stop as they go
  bool failed = false;
  Fault fault{};

  // A step that fails goes on safely, and the tile stops after it.
  void fail(int64_t part, int64_t value) {
    if (!failed) fault = {-1, part, value};
    failed = true;
  }
};

// Axis 0 runs over the tile's rows, and has size 1 here. Its stride is 0 unless the buffer differs by row.
struct View {
  int64_t buffer, item_bytes;
  int64_t offset;                       // in values
  std::vector<int64_t> sizes, strides;  // in values

  template <class T = char>
  T* data(const Tile& tile) const {
    return reinterpret_cast<T*>(tile.buffers[buffer] + offset * item_bytes);
  }
  int64_t values_in_row() const;
  // Whether one row's values lie side by side, in order.
  bool is_dense() const;
  // The same without its last axes.
  View outer(size_t dropped) const;
};

// What Python says about a step. graph/program.py lists each kind's fields. The first view is the result.
struct StepSpec {
  std::vector<View> views;
  std::vector<int64_t> numbers;
  std::vector<std::string> names;
  std::vector<TableView> tables;
  const Matrix* matrix = nullptr;
  const Network* network = nullptr;
};

class Step {
 public:
  virtual ~Step() = default;
  virtual void run(Tile& tile) const = 0;
};

using StepMaker = std::unique_ptr<Step> (*)(const StepSpec&);

// `const StepKind kind("name", make_step<Class>);` in a step's file makes it known to plans.
struct StepKind {
  StepKind(const char* name, StepMaker make);
  static StepMaker find(const std::string& name);
};

template <class Class>
std::unique_ptr<Step> make_step(const StepSpec& spec) {
  return std::make_unique<Class>(spec);
}

// For what the compiler has already ensured, and memory safety rests on.
void expect(bool holds, const char* what);

const RowKernels& active_row_kernels();

}  // namespace rb
