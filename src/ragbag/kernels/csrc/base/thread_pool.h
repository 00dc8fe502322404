// One pool for the process, unless a thread asks for another. Its threads start on first use, and again after
// a fork.
#pragma once

#include <cstdint>

namespace rb {

// This thread's calls take helpers from that pool, of 16 that wrap around. The default is 0.
// The system shares the cores among pools that are busy at once.
void use_pool(int number);

void run_tasks(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context);

// Calls task(0) to task(count - 1), in any order, on up to `threads` threads including the caller's.
// Tasks must not wait for each other: if another call has the pool, the caller runs them all.
// If one throws, or the caller's watch stops the call, no more begin, and this throws once the rest have
// ended. They run under the default floating-point mode, whatever the caller has set.
template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
  run_tasks(
      count, threads, [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); }, &task);
}

}  // namespace rb
