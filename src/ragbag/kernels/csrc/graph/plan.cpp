#include "graph/plan.h"

#include <algorithm>
#include <map>

#include "base/scratch.h"
#include "base/thread_pool.h"
#include "base/watch.h"

namespace rb {
namespace {

// A thread keeps this much working memory between calls, and frees a larger block.
constexpr int64_t kKeptBytes = 64 << 20;
// A tile with less working memory is soon over, so its steps do not check whether to stop.
constexpr int64_t kLargeTileBytes = 2 << 20;
// Rows that fill whole tiles of the products, whichever kernel runs.
constexpr int64_t kRowMultiple = 6;

void check_bounds(const View& view, const Buffer& buffer) {
  if (std::count(view.sizes.begin(), view.sizes.end(), 0)) return;
  __int128 low = view.offset, high = view.offset;
  for (size_t axis = 1; axis < view.sizes.size(); ++axis) {
    expect(view.sizes[axis] > 0, "a size is negative");
    (view.strides[axis] < 0 ? low : high) += __int128(view.sizes[axis] - 1) * view.strides[axis];
  }
  expect(low >= 0 && high < buffer.size, "a view leaves its buffer");
}

class Workspace {
 public:
  Workspace(Scratch& kept, int64_t bytes)
      : kept_(kept),
        data(static_cast<char*>((bytes > kKeptBytes ? own_ : kept_).reserve(bytes + kOverread))) {
    if (!data) throw std::bad_alloc();
  }

 private:
  Borrowed<Scratch> kept_;
  Scratch own_;

 public:
  char* const data;
};

}  // namespace

Plan::Plan(std::vector<Buffer> buffers, const std::vector<PlannedStep>& steps, bool merges)
    : buffers_(std::move(buffers)), offsets_(buffers_.size()), merges_(merges) {
  for (size_t number = 0; number < steps.size(); ++number) {
    const PlannedStep& step = steps[number];
    for (const View& view : step.spec.views) {
      expect(buffers_[view.buffer].stage <= step.stage, "a step reads what is not yet there");
      check_bounds(view, buffers_[view.buffer]);
    }
    steps_[int(step.stage)].emplace_back(number, StepKind::find(step.kind)(step.spec));
  }
  place_buffers(steps);
}

// Each buffer takes the first gap that is free from its first use to its last.
void Plan::place_buffers(const std::vector<PlannedStep>& steps) {
  constexpr size_t kForEver = SIZE_MAX;
  std::vector<size_t> last_use(buffers_.size());
  for (size_t number = 0; number < steps.size(); ++number) {
    for (const View& view : steps[number].spec.views) {
      const bool is_own = buffers_[view.buffer].stage == steps[number].stage;
      last_use[view.buffer] = std::max(last_use[view.buffer], is_own ? number : kForEver);
    }
  }
  std::vector<bool> placed(buffers_.size());
  std::map<int64_t, int64_t> taken[3];  // start to end
  for (size_t number = 0; number < steps.size(); ++number) {
    const Stage stage = steps[number].stage;
    std::vector<int64_t> ending;
    for (const View& view : steps[number].spec.views) {
      const Buffer& buffer = buffers_[view.buffer];
      if (buffer.stage != stage) continue;
      if (last_use[view.buffer] == number) ending.push_back(view.buffer);
      if (placed[view.buffer]) continue;
      const int64_t bytes = round_up(std::max<int64_t>(buffer.size, 1) * buffer.item_bytes, kCacheLine);
      int64_t offset = 0;
      for (const auto& [start, end] : taken[int(stage)]) {
        if (start - offset >= bytes) break;
        offset = end;
      }
      taken[int(stage)][offset] = offset + bytes;
      bytes_[int(stage)] = std::max(bytes_[int(stage)], offset + bytes);
      offsets_[view.buffer] = offset;
      placed[view.buffer] = true;
    }
    for (int64_t buffer : ending) taken[int(stage)].erase(offsets_[buffer]);
  }
}

// Runs jobs that have the same shared inputs, or none.
class Plan::Runner {
 public:
  Runner(const Plan& plan, int threads, const Fetch* fetch) : plan_(plan), threads_(threads), fetch_(fetch) {}

  void run(Job* jobs, int64_t count, int64_t tile_rows) {
    int64_t rows = 0;
    for (int64_t j = 0; j < count; ++j) rows += jobs[j].call->rows;
    if (rows == 0) return;
    thread_local Scratch kept;
    const Workspace once(kept, plan_.bytes(Stage::kOnce));
    once_ = once.data;
    const Piece whole{jobs, 0, 1};
    if (const Fault fault = run_steps(Stage::kOnce, once_, &whole, 1, 1, threads_); fault.step >= 0) {
      for (int64_t j = 0; j < count; ++j) jobs[j].fault = fault;
      return;
    }
    int64_t tiles = (rows + tile_rows - 1) / tile_rows;
    if (tiles > 1) tiles = round_up(tiles, threads_);
    int64_t size = (rows + tiles - 1) / tiles;
    if (tiles > 1 && size > 2 * kRowMultiple) size = std::min(round_up(size, kRowMultiple), tile_rows);

    std::vector<Piece> pieces;
    std::vector<size_t> starts;
    for (int64_t j = 0, room = 0; j < count; ++j) {
      for (int64_t first = 0; first < jobs[j].call->rows; first += pieces.back().count) {
        if (room == 0) starts.push_back(pieces.size()), room = size;
        pieces.push_back({jobs + j, first, std::min(room, jobs[j].call->rows - first)});
        room -= pieces.back().count;
      }
    }
    starts.push_back(pieces.size());
    std::vector<Fault> faults(pieces.size());
    // A lone tile has the threads to itself, for the columns of its products.
    const int threads_inside = starts.size() == 2 ? threads_ : 1;
    parallel_for(starts.size() - 1, threads_, [&](int64_t t) {
      run_tile(&pieces[starts[t]], starts[t + 1] - starts[t], &faults[starts[t]], threads_inside);
    });
    for (size_t p = pieces.size(); p-- > 0;) {
      if (faults[p].step >= 0) pieces[p].job->fault = faults[p];
    }
  }

 private:
  void run_tile(const Piece* pieces, int64_t count, Fault* faults, int threads) const {
    int64_t rows = 0;
    for (int64_t p = 0; p < count; ++p) rows += pieces[p].count;
    {
      thread_local Scratch kept;
      const Workspace memory(kept, rows * plan_.bytes(Stage::kRow));
      faults[0] = run_steps(Stage::kRow, memory.data, pieces, count, rows, threads);
    }
    // Steps do not say whose row failed, so each job's rows run again alone.
    if (faults[0].step >= 0 && count > 1) {
      for (int64_t p = 0; p < count; ++p) run_tile(pieces + p, 1, faults + p, threads);
    }
  }

  Fault run_steps(Stage stage, char* memory, const Piece* pieces, int64_t count, int64_t rows,
                  int threads) const {
    if (plan_.steps_[int(stage)].empty()) return {};
    std::vector<char*> buffers(plan_.buffers_.size());
    for (size_t b = 0; b < buffers.size(); ++b) {
      const Buffer& buffer = plan_.buffers_[b];
      if (buffer.stage == stage) buffers[b] = memory + rows * plan_.offsets_[b];
      if (buffer.stage < stage)
        buffers[b] = buffer.constant ? const_cast<char*>(buffer.constant) : once_ + plan_.offsets_[b];
    }
    const bool is_large = rows * plan_.bytes(stage) >= kLargeTileBytes;
    Tile tile{buffers.data(), rows, pieces, count, threads, fetch_, is_large};
    for (const auto& [number, step] : plan_.steps_[int(stage)]) {
      if (is_large) check_stop();
      step->run(tile);
      if (tile.failed) return {number, tile.fault.part, tile.fault.value};
    }
    return {};
  }

  const Plan& plan_;
  const int threads_;
  const Fetch* const fetch_;
  char* once_ = nullptr;
};

void Plan::run(std::vector<Job>& jobs, int64_t tile_rows, int threads, const Fetch* fetch) const {
  const int64_t count = jobs.size(), groups = merges_ ? 1 : count;
  // Threads take whole jobs if there are enough to go round, and else share each in turn.
  const bool by_job = groups >= 2 * threads;
  parallel_for(groups, by_job ? threads : 1, [&](int64_t group) {
    Runner(*this, by_job ? 1 : threads, fetch).run(jobs.data() + group, merges_ ? count : 1, tile_rows);
  });
}

}  // namespace rb
