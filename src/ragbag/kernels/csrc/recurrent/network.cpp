// Shares the sequences of all jobs among threads.
#include "recurrent/network.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <new>

#include "base/thread_pool.h"
#include "recurrent/sweep.h"

namespace rb {
namespace {

// What a group may keep between layers, unless one sequence alone needs more.
constexpr int64_t kKeptFloats = 1 << 22;

// Reads each length once, so a caller who changes them meanwhile cannot move a step out of bounds.
bool append_sequences(EncodeJob& job, std::vector<Sequence>& sequences) {
  const size_t before = sequences.size();
  int64_t step = 0, index = 0;
  for (; index < job.batch; ++index) {
    const int64_t length = job.lengths[index];
    if (length < 0 || length > job.steps - step) break;
    sequences.push_back({&job, index, step, length});
    step += length;
  }
  if (index == job.batch && step == job.steps) return true;
  sequences.resize(before);
  return false;
}

bool ids_in_range(const EncodeJob& job) {
  bool good = true;
  for (int64_t i = 0; job.ids.data && i < job.steps; ++i)
    good &= uint64_t(job.ids[i]) < uint64_t(job.table.rows);
  return good;
}

bool within(const void* values, int64_t count, float limit) {
  int outside = 0;
  for (int64_t i = 0; i < count; ++i) outside |= !(std::fabs(static_cast<const float*>(values)[i]) <= limit);
  return !outside;
}

// Takes sequences of similar length, a group's worth for each thread, and assigns them back and forth.
std::vector<Group> partition(const Network& network, std::vector<Sequence>& sequences, int threads) {
  std::sort(sequences.begin(), sequences.end(), [](auto& a, auto& b) { return a.length > b.length; });
  std::vector<Group> groups;
  for (int64_t next = 0, total = sequences.size(); next < total;) {
    int64_t size = kMaxGroup;
    if (network.keeps_every_step()) {
      const int64_t kept = (sequences[next].length + 1) * network.layer_width();
      size = std::clamp<int64_t>(kKeptFloats / kept, 1, kMaxGroup);
    }
    const int64_t count = std::min(size * threads, total - next), parts = std::min<int64_t>(threads, count);
    const auto first = groups.insert(groups.end(), parts, Group());
    for (int64_t i = 0; i < count; ++i) {
      first[i / parts % 2 ? parts - 1 - i % parts : i % parts].push_back(sequences[next++]);
    }
  }
  return groups;
}

// Returns false if memory ran out.
bool run_group(const Network& network, const Group& group, int threads) {
  if (network.directions == 1)
    return run_sweep(network, group, {0, network.layers, 0, nullptr, nullptr, threads});
  int64_t steps = 0;
  for (const Sequence& sequence : group) steps += sequence.length;
  std::unique_ptr<float[]> kept[2];
  for (int64_t layer = 0; layer < network.layers; ++layer) {
    auto &above = kept[layer % 2], &below = kept[1 - layer % 2];
    const bool last = layer + 1 == network.layers;
    if (!last && !above) above.reset(new (std::nothrow) float[steps * network.layer_width()]);
    if (!last && !above) return false;
    bool done[2];
    parallel_for(2, threads, [&](int64_t direction) {
      const Sweep sweep{layer, layer + 1, direction, below.get(), last ? nullptr : above.get(), 1};
      done[direction] = run_sweep(network, group, sweep);
    });
    if (!done[0] || !done[1]) return false;
  }
  return true;
}

}  // namespace

bool accepts(const Network& network, EncodeJob& job) {
  std::vector<Sequence> sequences;
  const int64_t states = job.initial_h ? network.cells.size() * job.batch : 0;
  return append_sequences(job, sequences) && ids_in_range(job) &&
         within(job.table.data, job.ids.data ? 0 : job.steps * network.input_size, network.input_limit) &&
         within(job.initial_h, states * network.output_size, network.input_limit) &&
         within(job.initial_c, job.initial_c ? states * network.hidden_size : 0, network.input_limit);
}

void encode(const Network& network, std::vector<EncodeJob>& jobs, int threads) {
  std::vector<Sequence> sequences;
  for (EncodeJob& job : jobs) job.refused = !ids_in_range(job) || !append_sequences(job, sequences);
  const std::vector<Group> groups = partition(network, sequences, threads);
  std::atomic<bool> out_of_memory{false};
  // A lone group has the threads to itself, for its directions or the columns of its products.
  const int threads_inside = groups.size() == 1 ? threads : 1;
  parallel_for(groups.size(), threads, [&](int64_t i) {
    if (!run_group(network, groups[i], threads_inside)) out_of_memory = true;
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace rb
