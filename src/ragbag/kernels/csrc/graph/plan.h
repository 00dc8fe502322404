// A compiled graph at one set of lengths: its steps, and where its buffers lie. Any thread may run it.
#pragma once

#include "graph/step.h"

namespace rb {

// When a buffer is written or a step runs: before any request, once for rows that share inputs, or for each
// row.
enum class Stage { kConstant, kOnce, kRow };

struct Buffer {
  Stage stage;
  int64_t item_bytes, size;  // for one row
  const char* constant;
};

struct PlannedStep {
  std::string kind;
  Stage stage;
  StepSpec spec;
};

class Plan {
 public:
  // Refuses any view that leaves its buffer. With `merges`, a tile may hold rows of several jobs.
  Plan(std::vector<Buffer> buffers, const std::vector<PlannedStep>& steps, bool merges);

  Plan(Plan&&) = default;

  // The working memory of a stage. That of kRow is needed for each row of a tile, on each thread.
  int64_t bytes(Stage stage) const { return bytes_[int(stage)]; }
  // Fills each job's results or its fault. May throw std::bad_alloc, or what `fetch` or check_stop throws.
  void run(std::vector<Job>& jobs, int64_t tile_rows, int threads, const Fetch* fetch) const;

 private:
  class Runner;

  void place_buffers(const std::vector<PlannedStep>& steps);

  std::vector<Buffer> buffers_;
  std::vector<int64_t> offsets_;
  std::vector<std::pair<int64_t, std::unique_ptr<Step>>> steps_[3];  // by stage, each with its number
  int64_t bytes_[3] = {};
  bool merges_;
};

}  // namespace rb
