// Drives the thread pool hard, for ThreadSanitizer to watch: `make test-threads`.
// Tasks use plain memory, so that only the pool's own synchronization orders them with their caller.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "base/thread_pool.h"
#include "base/watch.h"

namespace {

// Far longer than the pool spins before it sleeps.
constexpr std::chrono::milliseconds kPause{1};

void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", fault);
  std::_Exit(1);
}

// Each task must run once, see what the caller wrote before the call, and be seen by the caller after it.
template <class Extra>
void run_checked(int64_t count, int threads, const Extra& extra) {
  std::vector<int64_t> values(count, count);
  rb::parallel_for(count, threads, [&](int64_t i) {
    extra(i);
    values[i] += i + 1;
  });
  for (int64_t i = 0; i < count; ++i) require(values[i] == count + i + 1, "a task did not run exactly once");
}

void run_checked(int64_t count, int threads) {
  run_checked(count, threads, [](int64_t) { std::this_thread::yield(); });
}

// No task ends until all have begun, so this returns only if every helper comes. They end after the caller.
void run_on_all(int threads) {
  std::atomic<int> begun{0};
  const auto caller = std::this_thread::get_id();
  run_checked(threads, threads, [&](int64_t) {
    begun.fetch_add(1, std::memory_order_relaxed);  // relaxed, or this would hide the pool's races
    while (begun.load(std::memory_order_relaxed) < threads) std::this_thread::yield();
    if (std::this_thread::get_id() != caller) std::this_thread::sleep_for(kPause);
  });
}

void test_the_pool_grows_between_calls() {
  for (int threads = 1; threads <= 6; ++threads) run_on_all(threads);
}

void test_sleeping_helpers_and_a_sleeping_caller_are_woken() {
  for (int round = 0; round < 100; ++round) {
    std::this_thread::sleep_for(kPause);
    run_on_all(2 + round % 5);
  }
}

void test_calls_may_come_just_as_helpers_fall_asleep() {
  for (int microseconds = 0; microseconds < 200; ++microseconds) {
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(microseconds);
    while (std::chrono::steady_clock::now() < until) continue;
    run_on_all(2);
  }
}

void test_late_helpers_do_not_touch_a_finished_call() {
  for (int round = 0; round < 20000; ++round) run_checked(round % 9, 1 + round % 4, [](int64_t) {});
}

void test_callers_may_overlap_while_the_pool_grows() {
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([caller] {
      for (int round = 0; round < 100; ++round) run_checked(12, 2 + (caller + round) % 9);
    });
  }
  for (auto& caller : callers) caller.join();
}

void test_a_task_may_call_the_pool() {
  for (int round = 0; round < 30; ++round) run_checked(6, 3, [](int64_t) { run_checked(4, 3); });
}

// The first call holds its pool until the second has had all of its helpers.
void test_with_two_pools_a_call_gets_helpers_beside_a_long_one() {
  std::atomic<bool> is_held{false}, may_end{false};
  std::thread first([&] {
    rb::use_pool(1);
    run_checked(3, 3, [&](int64_t) {
      run_checked(4, 3);  // which must leave the default pool free
      is_held = true;
      while (!may_end) std::this_thread::sleep_for(kPause);
    });
  });
  while (!is_held) std::this_thread::yield();
  for (int round = 0; round < 20; ++round) run_on_all(3);
  may_end = true;
  first.join();
}

struct Stopped {};

template <class Call>
void require_stopped(const Call& call) {
  try {
    call();
  } catch (const Stopped&) {
    return;
  }
  require(false, "the caller got no exception");
}

void test_an_exception_reaches_the_caller_after_all_tasks_have_ended() {
  for (int round = 0; round < 200; ++round) {
    require_stopped([round] {
      run_checked(16, 1 + round % 4, [round](int64_t i) {
        if (i == round % 16) throw Stopped();
        std::this_thread::yield();
      });
    });
  }
}

// The helpers' tasks end only when they are stopped. The caller's does too, or it ends first and then waits.
void test_a_watch_stops_helpers_whether_the_caller_works_or_waits() {
  const auto caller = std::this_thread::get_id();
  for (const bool caller_works : {true, false}) {
    const rb::Watch watch([] { throw Stopped(); });
    std::atomic<int> begun{0};
    require_stopped([&] {
      run_checked(3, 3, [&](int64_t) {
        begun.fetch_add(1, std::memory_order_relaxed);
        while (begun.load(std::memory_order_relaxed) < 3) std::this_thread::yield();
        while (caller_works || std::this_thread::get_id() != caller) {
          std::this_thread::sleep_for(kPause);
          rb::check_stop();
        }
      });
    });
  }
  run_on_all(3);
}

}  // namespace

#define RUN(test) (std::puts(#test), std::fflush(stdout), test())

int main() {
  alarm(300);  // a lost wake-up hangs
  RUN(test_the_pool_grows_between_calls);
  RUN(test_sleeping_helpers_and_a_sleeping_caller_are_woken);
  RUN(test_calls_may_come_just_as_helpers_fall_asleep);
  RUN(test_late_helpers_do_not_touch_a_finished_call);
  RUN(test_callers_may_overlap_while_the_pool_grows);
  RUN(test_a_task_may_call_the_pool);
  RUN(test_with_two_pools_a_call_gets_helpers_beside_a_long_one);
  RUN(test_an_exception_reaches_the_caller_after_all_tasks_have_ended);
  RUN(test_a_watch_stops_helpers_whether_the_caller_works_or_waits);
  std::puts("passed");
}
