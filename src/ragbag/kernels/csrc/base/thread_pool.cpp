#include "base/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "base/watch.h"

namespace rb {
namespace {

// torch.set_flush_denormal and fast-math libraries change a thread's mode, which would change our bits.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : saved_(read()) {
    if (saved_ & kModeBits) write(saved_ & ~kModeBits);
  }
  ~DefaultFloatMode() {
    if (saved_ & kModeBits) write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kModeBits = 0xe040;  // flush to zero, rounding, denormals are zero
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kModeBits = 0x1c00000;  // flush to zero, rounding
  static uint64_t read() {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kModeBits = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t) {}
#endif
  uint64_t saved_;
};

// About what waking a sleeping thread costs, so spinning at most doubles the waste of either choice.
constexpr std::chrono::microseconds kSpinTime{60};
constexpr std::chrono::milliseconds kWaitTime{kMillisecondsBetweenAsks / 4};

template <class Condition>
bool spin_until(const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
#if defined(__x86_64__)
    _mm_pause();
#endif
  }
  return true;
}

struct Work {
  void (*task)(const void*, int64_t);
  const void* context;
  int64_t count;
  Watch* watch = nullptr;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  void drain() {
    DefaultFloatMode mode;
    try {
      for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
        if (i > 0) check_stop();
        task(context, i);
      }
    } catch (...) {
      next.store(count, std::memory_order_relaxed);
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

thread_local unsigned own_pool = 0;

// The caller offers seats and starts at once. It waits only for helpers that took one, never for a wake-up.
class Pool {
 public:
  bool try_run(Work& work, int helpers) {
    std::unique_lock<std::mutex> owner(in_use_, std::try_to_lock);
    if (!owner) return false;
    grow_to(helpers);
    work.watch = Watch::current();
    work_ = &work;
    finished_ = 0;
    seats_ = helpers;
    if (sleeping_ > 0) wake(offered_, helpers);
    work.drain();
    const int seated = helpers - seats_.exchange(0);
    const auto all_finished = [&] { return finished_ == seated; };
    if (!spin_until(all_finished)) {
      std::unique_lock<std::mutex> lock(mutex_);
      while (!done_.wait_for(lock, kWaitTime, all_finished)) {
        lock.unlock();
        should_stop();  // only this thread can ask, and the helpers' tasks may be long
        lock.lock();
      }
    }
    return true;
  }

 private:
  void grow_to(int helpers) {
    if (started_ >= helpers) return;
    // Signals belong to Python's main thread.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; started_ < helpers; ++started_)
        std::thread([this, number = own_pool] { help(number); }).detach();
    } catch (const std::system_error&) {
      // At the thread limit, those that we have do the work.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void wake(std::condition_variable& waiters, int count) {
    mutex_.lock();  // a thread that has tested its condition is now waiting, and will hear us
    mutex_.unlock();
    while (count-- > 0) waiters.notify_one();
  }

  void help(unsigned number) {
#if defined(__linux__)
    pthread_setname_np(pthread_self(), "ragbag-pool");
#endif
    own_pool = number;  // so that a task's own calls take no other pool
    const auto offered = [&] { return seats_ > 0; };
    for (;;) {
      if (!spin_until(offered)) {
        std::unique_lock<std::mutex> lock(mutex_);
        ++sleeping_;
        offered_.wait(lock, offered);
        --sleeping_;
      }
      int seats = seats_;
      if (seats > 0 && seats_.compare_exchange_strong(seats, seats - 1)) {
        Watch::follow(work_->watch);
        work_->drain();
        ++finished_;
        wake(done_, 1);
      }
    }
  }

  std::mutex in_use_, mutex_;
  std::condition_variable offered_, done_;
  std::atomic<int> seats_{0}, finished_{0}, sleeping_{0};
  Work* work_ = nullptr;
  int started_ = 0;
};

constexpr unsigned kPools = 16;

// Never freed: their threads outlive static destructors, and a fork's child must not touch their locks.
Pool* pools = [] {
  pthread_atfork(nullptr, nullptr, [] { pools = new Pool[kPools]; });
  return new Pool[kPools];
}();

}  // namespace

void use_pool(int number) { own_pool = static_cast<unsigned>(number) % kPools; }

void run_tasks(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context) {
  Work work{task, context, count};
  const int helpers = static_cast<int>(std::min<int64_t>(threads, count)) - 1;
  if (helpers < 1 || !pools[own_pool].try_run(work, helpers)) work.drain();
  if (work.error) std::rethrow_exception(work.error);
  // The caller may have been told to stop as it waited for helpers, who then finished.
  if (helpers > 0) check_stop();
}

}  // namespace rb
