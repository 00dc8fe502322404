// Lets a small buffer stand in for a table that is larger than the caches, when measuring memory.
#include "base/binding.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace rb {
namespace {

void evict_from_caches(const Table& table) {
  const uint8_t* data = table.view.data;
  for (int64_t at = 0; at < table.view.rows * table.view.stride; at += kCacheLine) {
#if defined(__x86_64__)
    _mm_clflush(data + at);
#elif defined(__aarch64__)
    __asm__ volatile("dc civac, %0" : : "r"(data + at) : "memory");
#else
    (void)data;
#endif
  }
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

const Binding binding([](nb::module_& m) { m.def("evict_from_caches", evict_from_caches); });

}  // namespace
}  // namespace rb
