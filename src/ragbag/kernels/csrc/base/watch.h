// Lets a long call stop early. Long loops check now and then, and the calling thread asks whether to go on.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>

namespace rb {

// Asking takes the GIL, for which a thread may wait 5 ms. A shorter call is never asked.
constexpr int64_t kMillisecondsBetweenAsks = 100;
// For tests, which would otherwise need calls that take so long.
void set_milliseconds_between_asks(int64_t milliseconds);

// Covers what its thread runs during its life, with the pool's help or without.
class Watch {
 public:
  // `ask` throws to stop the call. It runs on this thread, and may make calls of its own.
  explicit Watch(void (*ask)());
  Watch(const Watch&) = delete;
  ~Watch();

  struct Role {
    Watch* watch;
    bool asks;
  };
  // The watch over this thread's work, or null.
  static Watch* current();
  // Puts one of the pool's threads under a caller's watch, or under none.
  static void follow(Watch* watch);

 private:
  friend bool should_stop() noexcept;
  friend void check_stop();

  void ask_if_due() noexcept;

  void (*const ask_)();
  Role& role_;
  const Role outer_;
  int64_t next_ask_ = 0;
  std::exception_ptr reason_;
  std::atomic<bool> stopped_{false};
};

// Throws what `ask` threw, if it has. It costs a few nanoseconds.
void check_stop();
// For kernels, which cannot throw. Their caller must then call check_stop.
bool should_stop() noexcept;

}  // namespace rb
