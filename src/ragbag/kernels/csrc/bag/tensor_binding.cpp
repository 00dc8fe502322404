// A drop-in module's whole lookup, from tensors to a tensor. Anything unusual or wrong gets None, and Python
// then converts the arguments or words the refusal.
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "bag/batch.h"
#include "bag/results.h"
#include "gather/machine.h"
#include "gather/operand.h"

namespace rb {
namespace {

using Kind = ArrayType::Kind;
using Rate = std::pair<double, double>;

// An expanded tensor may claim any size. One past this fits no memory, and its bytes could overflow.
constexpr int64_t kMaxValues = int64_t{1} << 48;

// A tensor's values in row-major order: where they lie if they are contiguous, else in a copy.
class FlatTensor : public Operand {
 public:
  using Operand::Operand;

  bool holds_ids() const { return is_tensor && is_index() && item_bytes <= 8; }
  bool holds_floats() const { return is_tensor && kind == Kind::Float && item_bytes == 4; }
  bool has_shape_of(const Operand& other) const {
    return std::equal(shape, shape + ndim, other.shape, other.shape + other.ndim);
  }

  int64_t size() const {
    if (std::count(shape, shape + ndim, 0)) return 0;
    int64_t size = 1;
    for (int axis = 0; axis < ndim; ++axis) {
      if (__builtin_mul_overflow(size, shape[axis], &size) || size > kMaxValues) throw std::bad_alloc();
    }
    return size;
  }

  IntView ids() { return {values(), item_bytes == 8}; }
  const float* floats() { return static_cast<const float*>(values()); }

 private:
  const void* values() {
    const int64_t count = size();
    if (count == 0 || is_contiguous()) return data;
    copy_.resize(count * item_bytes);
    item_bytes == 8 ? copy_axis<8>(0, data, copy_.data()) : copy_axis<4>(0, data, copy_.data());
    return copy_.data();
  }

  bool is_contiguous() const {
    int64_t step = item_bytes;
    for (int axis = ndim; axis-- > 0; step *= shape[axis]) {
      if (shape[axis] > 1 && strides[axis] != step) return false;
    }
    return true;
  }

  // Returns the end of what it wrote.
  template <int kBytes>
  uint8_t* copy_axis(int axis, const uint8_t* from, uint8_t* to) const {
    const int64_t count = shape[axis], stride = strides[axis];
    if (axis + 1 < ndim) {
      for (int64_t i = 0; i < count; ++i) to = copy_axis<kBytes>(axis + 1, from + i * stride, to);
    } else {
      for (int64_t i = 0; i < count; ++i, to += kBytes) __builtin_memcpy(to, from + i * stride, kBytes);
    }
    return to;
  }

  std::vector<uint8_t> copy_;
};

// Keeps no pointer to the rows. torch may move or replace a buffer unannounced, so each call brings it.
class TensorLookup {
 public:
  TensorLookup(int format_index, int64_t rows, int64_t dim, int pooling, int64_t padding_id, Rate per_id,
               Rate per_bag, const Machine& machine, int threads)
      : machine_(machine), threads_(threads) {
    require(format_index >= 0 && format_index <= static_cast<int>(Format::kInt4) && pooling >= 0 &&
                pooling <= static_cast<int>(Pooling::kNone) && dim > 0 && dim < kMaxValues,
            "not a table's format, pooling and dim");
    const Format format = static_cast<Format>(format_index);
    feature_ = {{nullptr, rows, dim, row_bytes(format, dim), format},
                static_cast<Pooling>(pooling),
                padding_id,
                true,
                {per_id.first, per_id.second},
                {per_bag.first, per_bag.second}};
  }

  // nn.Embedding: a row for each id.
  nb::object rows(nb::handle storage, nb::handle input) const {
    FlatTensor ids(input);
    if (!ids.holds_ids() || ids.ndim == kMaxAxes || feature_.pooling != Pooling::kNone) return nb::none();
    const int64_t count = ids.size();
    int64_t shape[kMaxAxes];
    *std::copy_n(ids.shape, ids.ndim, shape) = feature_.table.dim;
    return run(storage, ids, &count, 1, nullptr, ids.ndim + 1, shape);
  }

  // nn.EmbeddingBag: 1-D ids with offsets, or 2-D ids without.
  nb::object bags(nb::handle storage, nb::handle input, nb::handle starts, bool includes_last,
                  nb::handle per_sample_weights) const {
    FlatTensor ids(input);
    if (!ids.holds_ids() || ids.ndim != (starts.is_none() ? 2 : 1) || feature_.pooling == Pooling::kNone)
      return nb::none();
    const std::vector<int64_t> lengths =
        starts.is_none() ? std::vector<int64_t>(ids.size() ? ids.shape[0] : 0, ids.shape[1])
                         : lengths_between(starts, ids.size(), includes_last);
    if (lengths.empty()) return nb::none();
    const int64_t shape[] = {static_cast<int64_t>(lengths.size()), feature_.table.dim};
    if (per_sample_weights.is_none()) return run(storage, ids, lengths.data(), shape[0], nullptr, 2, shape);
    FlatTensor weights(per_sample_weights);
    if (!weights.holds_floats() || !weights.has_shape_of(ids) || feature_.pooling != Pooling::kSum)
      return nb::none();
    return run(storage, ids, lengths.data(), shape[0], weights.floats(), 2, shape);
  }

 private:
  // Empty unless the offsets rise from 0. BagRequest checks that they end with the ids.
  static std::vector<int64_t> lengths_between(nb::handle starts, int64_t id_count, bool includes_last) {
    FlatTensor tensor(starts);
    if (!tensor.holds_ids() || tensor.ndim != 1 || tensor.size() == 0) return {};
    const IntView offsets = tensor.ids();
    if (offsets[0] != 0) return {};
    std::vector<int64_t> lengths(tensor.shape[0] - includes_last);
    for (int64_t bag = 0, start = 0; bag < static_cast<int64_t>(lengths.size()); ++bag) {
      const int64_t end = bag + 1 < tensor.shape[0] ? offsets[bag + 1] : id_count;
      if (end < start) return {};
      lengths[bag] = end - start;
      start = end;
    }
    return lengths;
  }

  // Null unless `storage` is the whole table, as contiguous bytes.
  const uint8_t* table_data(nb::handle storage) const {
    const Operand bytes(storage);
    const TableView& table = feature_.table;
    const bool fits = bytes.item_bytes == 1 && bytes.kind == Kind::UInt && bytes.ndim == 2 &&
                      bytes.shape[0] == table.rows && bytes.shape[1] == table.stride &&
                      bytes.strides[0] == table.stride && bytes.strides[1] == 1;
    return fits ? bytes.data : nullptr;
  }

  nb::object run(nb::handle storage, FlatTensor& ids, const int64_t* lengths, int64_t bags,
                 const float* weights, int axes, const int64_t* shape) const {
    const int64_t id_count = ids.size(), rows = feature_.pooling == Pooling::kNone ? id_count : bags;
    if (double(rows) * double(feature_.table.dim) > double(kMaxValues)) throw std::bad_alloc();
    BagPlan plan{{feature_}, false};
    plan.features[0].table.data = table_data(storage);
    if (!plan.features[0].table.data) return nb::none();
    const BagRequest request(plan, ids.ids(), id_count, {lengths, true}, bags, weights);
    if (!request.valid()) return nb::none();
    const int threads =
        machine_.threads(std::hypot(request.seconds().compute, request.seconds().memory), threads_);
    float* out;
    const nb::object owner = new_floats(request.out_size(), &out);
    bool in_range;
    {
      Interruptible released;
      in_range = BagRequest::run({&request}, {out}, threads).empty();
    }
    if (!in_range) return nb::none();
    return ArrayType{{}, true, Kind::Float, 4}.wrap(owner, reinterpret_cast<uint8_t*>(out), axes, shape);
  }

  PlannedFeature feature_;
  Machine machine_;
  nb::int_ threads_;
};

const Binding binding([](nb::module_& m) {
  const auto any = nb::arg().none();
  nb::class_<TensorLookup>(m, "TensorLookup")
      .def(nb::init<int, int64_t, int64_t, int, int64_t, Rate, Rate, const Machine&, int>())
      .def("rows", &TensorLookup::rows, any, any)
      .def("bags", &TensorLookup::bags, any, any, any, nb::arg(), any);
});

}  // namespace
}  // namespace rb
