// Loops over the axes that several views share, with neighbouring axes merged wherever all of them allow.
#pragma once

#include <array>

#include "base/watch.h"
#include "graph/step.h"

namespace rb {

// The IR's eight, the tile's rows, and one to spare.
constexpr size_t kMaxAxes = 10;
// In a large tile. These fill whole tiles of the products.
constexpr int64_t kRowsBetweenChecks = 768;

template <size_t kViews>
struct Axis {
  int64_t size;
  std::array<int64_t, kViews> strides;
};

// The first axis is the tile's, whose size is for one row.
template <size_t kViews>
std::vector<Axis<kViews>> merged_axes(const std::array<View, kViews>& views) {
  std::vector<Axis<kViews>> axes;
  for (const View& view : views) expect(view.sizes == views[0].sizes, "a step's views differ in shape");
  expect(views[0].sizes.size() <= kMaxAxes, "a view has too many axes");
  for (size_t a = 0; a < views[0].sizes.size(); ++a) {
    Axis<kViews> axis{views[0].sizes[a], {}};
    if (a > 0 && axis.size == 1) continue;
    bool merges = a > 0;
    for (size_t v = 0; v < kViews; ++v) {
      axis.strides[v] = views[v].strides[a];
      merges = merges && axes.back().strides[v] == axis.size * axis.strides[v];
    }
    if (merges) {
      axis.size *= axes.back().size;
      axes.pop_back();
    }
    axes.push_back(axis);
  }
  return axes;
}

// `count` positions along one axis. Strides count values.
template <size_t kViews>
struct Run {
  int64_t count;
  std::array<char*, kViews> starts;
  std::array<int64_t, kViews> strides;

  template <class T = float>
  T* at(size_t view, int64_t i = 0) const {
    return reinterpret_cast<T*>(starts[view]) + i * strides[view];
  }
};

template <size_t kViews>
class Nest {
 public:
  // The step's own kernel covers the last `inner_axes` of each view.
  Nest(const std::vector<View>& views, size_t inner_axes) {
    expect(views.size() >= kViews, "a step has too few views");
    for (size_t v = 0; v < kViews; ++v) views_[v] = views[v].outer(inner_axes);
    axes_ = merged_axes(views_);
  }

  // Calls visit(run) for runs along the longest axis that together cover every position.
  template <class Visit>
  void each_run(const Tile& tile, const Visit& visit) const {
    int64_t sizes[kMaxAxes] = {}, position[kMaxAxes] = {};
    const size_t rank = axes_.size();
    size_t longest = 0;
    for (size_t a = 0; a < rank; ++a) {
      sizes[a] = axes_[a].size * (a == 0 ? tile.rows : 1);
      if (sizes[a] == 0) return;
      // Of axes that are long enough, the innermost lies closest together.
      if (sizes[a] >= lesser(sizes[longest], kLongRun)) longest = a;
    }
    Run<kViews> run{sizes[longest], {}, axes_[longest].strides};
    sizes[longest] = 1;
    for (int64_t unchecked = 0;;) {
      for (size_t v = 0; v < kViews; ++v) {
        int64_t offset = 0;
        for (size_t a = 0; a < rank; ++a) offset += position[a] * axes_[a].strides[v];
        run.starts[v] = views_[v].data(tile) + offset * views_[v].item_bytes;
      }
      if (RB_UNLIKELY(tile.is_large)) {
        visit_with_checks(run, unchecked, visit);
      } else {
        visit(run);
      }
      size_t a = rank;
      for (; a > 0 && ++position[a - 1] == sizes[a - 1]; --a) position[a - 1] = 0;
      if (a == 0) return;
    }
  }

 private:
  static constexpr int64_t kLongRun = 24;

  template <class Visit>
  void visit_with_checks(Run<kViews> run, int64_t& unchecked, const Visit& visit) const {
    for (int64_t left = run.count;;) {
      left -= run.count = lesser(left, kRowsBetweenChecks);
      visit(run);
      if ((unchecked += run.count) >= kRowsBetweenChecks) check_stop(), unchecked = 0;
      if (left == 0) return;
      for (size_t v = 0; v < kViews; ++v) run.starts[v] += run.count * run.strides[v] * views_[v].item_bytes;
    }
  }

  std::array<View, kViews> views_;
  std::vector<Axis<kViews>> axes_;
};

// The last axis of a view, which a step's kernel walks.
struct Line {
  int64_t size, stride;

  explicit Line(const View& view, size_t from_end = 0)
      : size(view.sizes.at(view.sizes.size() - 1 - from_end)),
        stride(size > 1 ? view.strides[view.sizes.size() - 1 - from_end] : 1) {}
};

}  // namespace rb
