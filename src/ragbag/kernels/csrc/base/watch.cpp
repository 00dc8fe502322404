#include "base/watch.h"

#include <time.h>

namespace rb {
namespace {

thread_local Watch::Role role{nullptr, false};
std::atomic<int64_t> interval{kMillisecondsBetweenAsks};

int64_t milliseconds_now() {
  timespec now;
#if defined(CLOCK_MONOTONIC_COARSE)
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return int64_t{now.tv_sec} * 1000 + now.tv_nsec / 1000000;
}

}  // namespace

void set_milliseconds_between_asks(int64_t milliseconds) { interval = milliseconds; }

Watch::Watch(void (*ask)()) : ask_(ask), role_(role), outer_(role_) { role_ = {this, true}; }

Watch::~Watch() { role_ = outer_; }

Watch* Watch::current() { return role.watch; }

void Watch::follow(Watch* watch) { role = {watch, false}; }

// The time starts at the first check, so a call that makes none never reads the clock.
void Watch::ask_if_due() noexcept {
  if (milliseconds_now() < next_ask_ || stopped_.load(std::memory_order_relaxed)) return;
  try {
    if (next_ask_) ask_();
  } catch (...) {
    reason_ = std::current_exception();
    stopped_.store(true, std::memory_order_release);
  }
  next_ask_ = milliseconds_now() + interval.load(std::memory_order_relaxed);
}

bool should_stop() noexcept {
  const auto [watch, asks] = role;
  if (asks) watch->ask_if_due();
  return watch && watch->stopped_.load(std::memory_order_acquire);
}

void check_stop() {
  if (should_stop()) std::rethrow_exception(role.watch->reason_);
}

}  // namespace rb
