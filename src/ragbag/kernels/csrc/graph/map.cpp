// Copies, and chains of elementwise functions. A chain runs on one chunk of values at a time, so that what
// passes between its functions stays in the nearest cache.
#include <cstring>

#include "base/isa.h"
#include "base/scratch.h"
#include "graph/nest.h"
#include "graph/scalar_pointwise.h"

namespace rb {

RB_DISPATCH_SIMD(PointwiseKernels, pointwise_kernels)

namespace {

constexpr int64_t kChunk = 512;
// Room for int64s. The odd cache line keeps registers out of each other's cache sets.
constexpr int64_t kRegisterBytes = 8 * kChunk + 5 * kCacheLine;
constexpr int64_t kMaxRegisters = 64;

struct Strided {
  char* data;
  int64_t stride, step;  // between rows, and within one
};

template <class T>
void copy_values(Strided to, Strided from, int64_t rows, int64_t width) {
  for (int64_t r = 0; r < rows; ++r) {
    T* out = reinterpret_cast<T*>(to.data) + r * to.stride;
    const T* in = reinterpret_cast<const T*>(from.data) + r * from.stride;
    for (int64_t i = 0; i < width; ++i) out[i * to.step] = in[i * from.step];
  }
}

void copy_block(const RowKernels& kernels, int64_t item_bytes, Strided to, Strided from, int64_t rows,
                int64_t width) {
  if (item_bytes == 8) return copy_values<int64_t>(to, from, rows, width);
  if (to.step != 1) return copy_values<float>(to, from, rows, width);
  kernels.copy({reinterpret_cast<float*>(to.data), to.stride, reinterpret_cast<float*>(from.data),
                from.stride, rows, width},
               from.step);
}

class Copy : public Step {
 public:
  explicit Copy(const StepSpec& spec)
      : nest_(spec.views, 1), out_(spec.views[0]), in_(spec.views[1]), item_bytes_(spec.views[0].item_bytes) {
    expect(out_.size == in_.size && item_bytes_ == spec.views[1].item_bytes, "a copy's views differ");
  }

  void run(Tile& tile) const override {
    nest_.each_run(tile, [&](const Run<2>& run) {
      copy_block(kernels_, item_bytes_, {run.starts[0], run.strides[0], out_.stride},
                 {run.starts[1], run.strides[1], in_.stride}, run.count, out_.size);
    });
  }

 private:
  Nest<2> nest_;
  Line out_, in_;
  int64_t item_bytes_;
  const RowKernels& kernels_ = active_row_kernels();
};

struct Operand {
  View view;
  std::vector<Axis<1>> axes;
  int64_t period = 0;  // after which its values repeat, or 0

  explicit Operand(const View& of) : view(of), axes(merged_axes<1>({of})) {
    if (axes[0].strides[0] != 0) return;
    period = 1;
    for (size_t a = 1; a < axes.size(); ++a) period *= axes[a].size;
  }
};

// Walks an operand's values in order. Its first axis has no end.
class Cursor {
 public:
  void start(const Operand& operand, const Tile& tile) {
    axes_ = operand.axes.data();
    last_ = operand.axes.size() - 1;
    item_bytes_ = operand.view.item_bytes;
    data_ = operand.view.data(tile);
    offset_ = 0;
    std::fill_n(position_, last_ + 1, 0);
  }

  // The next `count` values, if they lie side by side.
  char* take_in_place(int64_t count) {
    if (axes_[last_].strides[0] != 1 || left_on(last_, count) < count) return nullptr;
    char* values = data_ + offset_ * item_bytes_;
    advance(last_, count);
    return values;
  }

  template <bool kWrite>
  void transfer(const RowKernels& kernels, char* chunk, int64_t count) {
    while (count > 0) {
      const int64_t width = left_on(last_, count);
      const bool whole_rows = last_ > 0 && width == axes_[last_].size;
      const int64_t rows = whole_rows ? left_on(last_ - 1, count / width) : 1;
      const Strided own{data_ + offset_ * item_bytes_, whole_rows ? axes_[last_ - 1].strides[0] : 0,
                        axes_[last_].strides[0]};
      const Strided packed{chunk, width, 1};
      copy_block(kernels, item_bytes_, kWrite ? own : packed, kWrite ? packed : own, rows, width);
      advance(last_ - whole_rows, whole_rows ? rows : width);
      chunk += rows * width * item_bytes_;
      count -= rows * width;
    }
  }

 private:
  int64_t left_on(size_t a, int64_t wanted) const {
    return a == 0 ? wanted : lesser(wanted, axes_[a].size - position_[a]);
  }

  void advance(size_t a, int64_t by) {
    for (;; --a, by = 1) {
      position_[a] += by;
      offset_ += by * axes_[a].strides[0];
      if (a == 0 || position_[a] < axes_[a].size) return;
      offset_ -= position_[a] * axes_[a].strides[0];
      position_[a] = 0;
    }
  }

  const Axis<1>* axes_;
  size_t last_;
  char* data_;
  int64_t item_bytes_, offset_, position_[kMaxAxes];
};

Pointwise find_function(const std::string& name) {
  for (const NamedPointwise* entry : {pointwise_kernels_for(active_isa()).functions, +kScalarPointwise}) {
    for (; entry->name; ++entry) {
      if (name == entry->name) return entry->function;
    }
  }
  throw std::invalid_argument("no elementwise function " + name);
}

// Register i holds view i, and the later ones what passes between functions. The last function writes
// register 0.
class Map : public Step {
 public:
  explicit Map(const StepSpec& spec)
      : values_in_row_(spec.views.at(0).values_in_row()), registers_(spec.views.size()) {
    for (const View& view : spec.views) {
      expect(view.sizes == spec.views[0].sizes, "a map's views differ in shape");
      operands_.emplace_back(view);
    }
    expect(spec.numbers.size() == 4 * spec.names.size(), "a function needs four registers");
    for (size_t i = 0; i < spec.names.size(); ++i) {
      const int64_t* r = &spec.numbers[4 * i];
      functions_.push_back({find_function(spec.names[i]), r[0], r[1], r[2], r[3]});
    }
    for (int64_t number : spec.numbers) registers_ = larger(registers_, number < 0 ? INT64_MAX : number + 1);
    expect(registers_ <= kMaxRegisters, "a map has too many registers");
    // Chunks are cut where the operands' rows end. A long row is read in place, so it is a chunk of its own.
    int64_t width = 1;
    for (const Operand& operand : operands_) {
      if (operand.axes.size() > 1 && (width == 1 || operand.axes.back().size < width))
        width = operand.axes.back().size;
    }
    span_ = width >= kChunk / 2 ? width : kChunk / larger<int64_t>(width, 1) * width;
  }

  void run(Tile& tile) const override {
    thread_local Scratch kept;
    Borrowed<Scratch> scratch(kept);
    char* const memory = static_cast<char*>(scratch.reserve(registers_ * kRegisterBytes));
    if (!memory) throw std::bad_alloc();
    char* registers[kMaxRegisters];
    Cursor cursors[kMaxRegisters];
    for (int64_t r = 0; r < registers_; ++r) registers[r] = memory + r * kRegisterBytes;
    for (size_t i = 0; i < operands_.size(); ++i) cursors[i].start(operands_[i], tile);
    uint64_t loaded = 0;  // the operands that are the same in every chunk, once they have been read
    const int64_t total = tile.rows * values_in_row_;
    for (int64_t done = 0, chunks = 0, span_left = span_, count; done < total; done += count) {
      if (tile.is_large && ++chunks % kChunksBetweenChecks == 0) check_stop();
      count = lesser(lesser(kChunk, span_left), total - done);
      span_left = span_left == count ? span_ : span_left - count;
      for (size_t i = 1; i < operands_.size(); ++i) {
        if (loaded >> i & 1) continue;
        registers[i] = cursors[i].take_in_place(count);
        if (!registers[i])
          cursors[i].transfer<false>(kernels_, registers[i] = memory + i * kRegisterBytes, count);
        const int64_t period = operands_[i].period;
        if (done == 0 && period && count % period == 0 && span_ % period == 0) loaded |= uint64_t{1} << i;
      }
      char* const in_place = cursors[0].take_in_place(count);
      registers[0] = in_place ? in_place : memory;
      for (const Function& f : functions_) {
        if (!f.apply(registers[f.out], registers[f.a], registers[f.b], registers[f.c], count))
          tile.fail(0, 0);
      }
      if (!in_place) cursors[0].transfer<true>(kernels_, memory, count);
    }
  }

 private:
  static constexpr int64_t kChunksBetweenChecks = 256;

  struct Function {
    Pointwise apply;
    int64_t out, a, b, c;
  };

  int64_t values_in_row_, registers_, span_;
  std::vector<Operand> operands_;
  std::vector<Function> functions_;
  const RowKernels& kernels_ = active_row_kernels();
};

const StepKind copy_kind("copy", make_step<Copy>), map_kind("map", make_step<Map>);

}  // namespace
}  // namespace rb
