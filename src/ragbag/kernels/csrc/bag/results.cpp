// malloc tends to hand a large block back to the system when it is freed, and faulting its pages in again can
// cost as much as the lookup that fills them. So the last few are kept. The GIL guards them.
#include "bag/results.h"

#include <cstdlib>
#include <new>
#include <utility>

namespace rb {
namespace {

constexpr size_t kSmallestKept = 128 << 10, kLargestKept = 8 << 20;
constexpr int kKept = 4;

// The floats follow, aligned, so that no vector store crosses a cache line and threads rarely share one.
struct alignas(kCacheLine) Block {
  void* allocation;
  size_t bytes;
};

Block* kept[kKept];
int next_to_replace;

Block* take(size_t bytes) {
  for (Block*& block : kept) {
    if (block && block->bytes >= bytes && block->bytes / 2 < bytes) return std::exchange(block, nullptr);
  }
  // Aligned by hand: aligned_alloc splits chunks, which fragments the heap.
  char* memory = static_cast<char*>(std::malloc(bytes + sizeof(Block) + kCacheLine));
  if (!memory) throw std::bad_alloc();
  return new (memory + (-reinterpret_cast<uintptr_t>(memory) & (kCacheLine - 1))) Block{memory, bytes};
}

void give_back(void* pointer) noexcept {
  Block* block = static_cast<Block*>(pointer);
  if (block->bytes >= kSmallestKept && block->bytes <= kLargestKept) {
    std::swap(block, kept[next_to_replace]);
    next_to_replace = (next_to_replace + 1) % kKept;
  }
  if (block) std::free(block->allocation);
}

}  // namespace

nb::object new_floats(int64_t size, float** data) {
  Block* block = take(size * sizeof(float));
  *data = reinterpret_cast<float*>(block + 1);
  return nb::capsule(block, give_back);
}

nb::object new_result(int64_t size, float** data) {
  const nb::object owner = new_floats(size, data);
  return nb::ndarray<nb::numpy, float, nb::ndim<1>>(*data, {size_t(size)}, owner).cast();
}

}  // namespace rb
