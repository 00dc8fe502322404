// gather and scatter. The compiler has made the indexed axis the last of each view.
#include "graph/nest.h"

namespace rb {
namespace {

// Where an index points, or -1 after telling the tile that it is out of range.
RB_INLINE int64_t position_of(int64_t index, int64_t size, bool wraps, Tile& tile) {
  if (RB_UNLIKELY(uint64_t(index) >= uint64_t(size))) {
    if (wraps && index < 0 && index >= -size) return index + size;
    tile.fail(0, index);
    return -1;
  }
  return index;
}

// Views: the result, the source and the indices.
template <class T>
class Gather : public Step {
 public:
  explicit Gather(const StepSpec& spec)
      : nest_(spec.views, 1),
        out_(spec.views[0]),
        in_(spec.views[1]),
        index_(spec.views[2]),
        wraps_(spec.numbers.at(0)) {
    expect(out_.size == index_.size && spec.views[1].item_bytes == sizeof(T) && spec.views[2].item_bytes == 8,
           "a gather's views do not fit together");
  }

  void run(Tile& tile) const override {
    const Line out = out_, in = in_, index = index_;
    nest_.each_run(tile, [&](const Run<3>& run) {
      if (run.strides[2] == 0 && run.strides[0] == 1 && run.strides[1] == 1) {
        // Each index takes a whole row.
        for (int64_t j = 0; j < out.size; ++j) {
          const int64_t from = position_of(run.at<int64_t>(2)[j * index.stride], in.size, wraps_, tile);
          if (from >= 0)
            std::copy_n(run.at<T>(1) + from * in.stride, run.count, run.at<T>(0) + j * out.stride);
        }
        return;
      }
      for (int64_t i = 0; i < run.count; ++i) {
        T* to = run.at<T>(0, i);
        const T* source = run.at<T>(1, i);
        const int64_t* indices = run.at<int64_t>(2, i);
        for (int64_t j = 0; j < out.size; ++j) {
          const int64_t from = position_of(indices[j * index.stride], in.size, wraps_, tile);
          if (from >= 0) to[j * out.stride] = source[from * in.stride];
        }
      }
    });
  }

 private:
  Nest<3> nest_;
  Line out_, in_, index_;
  bool wraps_;
};

// Views: the result, which already holds a copy, the values to write, and the indices.
template <class T>
class Scatter : public Step {
 public:
  explicit Scatter(const StepSpec& spec)
      : nest_(spec.views, 1),
        out_(spec.views[0]),
        in_(spec.views[1]),
        index_(spec.views[2]),
        wraps_(spec.numbers.at(0)),
        adds_(spec.numbers.at(1)) {
    expect(in_.size == index_.size && spec.views[1].item_bytes == sizeof(T) && spec.views[2].item_bytes == 8,
           "a scatter's views do not fit together");
  }

  void run(Tile& tile) const override {
    nest_.each_run(tile, [&](const Run<3>& run) {
      for (int64_t i = 0; i < run.count; ++i) {
        for (int64_t j = 0; j < in_.size; ++j) {
          const int64_t to = position_of(run.at<int64_t>(2, i)[j * index_.stride], out_.size, wraps_, tile);
          if (to < 0) continue;
          T &target = run.at<T>(0, i)[to * out_.stride], value = run.at<T>(1, i)[j * in_.stride];
          target = adds_ ? target + value : value;
        }
      }
    });
  }

 private:
  Nest<3> nest_;
  Line out_, in_, index_;
  bool wraps_, adds_;
};

template <template <class> class Class>
std::unique_ptr<Step> by_type(const StepSpec& spec) {
  return spec.views.at(0).item_bytes == 8 ? make_step<Class<uint64_t>>(spec) : make_step<Class<float>>(spec);
}

const StepKind gather_kind("gather", by_type<Gather>), scatter_kind("scatter", by_type<Scatter>);

}  // namespace
}  // namespace rb
