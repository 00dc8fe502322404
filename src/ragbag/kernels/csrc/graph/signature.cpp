// Reads a request's arrays, and says only whether they are what a graph takes. Python finds the fault.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "bag/kernels.h"
#include "base/isa.h"
#include "graph/held_call.h"

namespace rb {

RB_DISPATCH_SIMD(BagKernels, bag_kernels)

namespace {

// A size is a number, or -1 - i for symbol i. Symbol 0 is the number of rows, if they are independent.
struct InputSpec {
  nb::object name, group;
  char format;  // 'f', 'q' or '?'
  std::vector<int64_t> sizes;
  bool ragged, weighted;
  int64_t id_limit;    // that every value must be below, or -1
  int64_t count_size;  // the symbol that counts a ragged input's ids, or 0
};

class Signature {
 public:
  using Fields = std::tuple<nb::object, nb::object, int, std::vector<int64_t>, bool, bool, int64_t, int64_t>;

  Signature(const std::vector<Fields>& inputs, int64_t symbols, bool by_rows, nb::object ragged,
            nb::object keyed)
      : symbols_(symbols), by_rows_(by_rows), ragged_type_(ragged), keyed_type_(keyed) {
    for (const auto& [name, group, format, sizes, is_ragged, weighted, id_limit, count_size] : inputs) {
      for (int64_t size : sizes) require(size >= -symbols, "no such symbol");
      require(count_size >= -symbols && !(sizes.empty() && (by_rows || is_ragged)), "not an input");
      positions_[name] = inputs_.size();
      inputs_.push_back({name, group, char(format), sizes, is_ragged, weighted, id_limit, count_size});
    }
  }

  std::unique_ptr<HeldCall> read(nb::dict inputs, nb::dict shared) const {
    Reading reading{std::make_unique<HeldCall>(), std::vector<int64_t>(symbols_, -1),
                    std::string(inputs_.size(), kMissing)};
    reading.held->call.arguments.resize(inputs_.size());
    reading.held->arrays.reserve(inputs_.size());
    if (!read_all(inputs, false, reading) || !read_all(shared, true, reading)) return nullptr;
    if (reading.key.find(kMissing) != std::string::npos || (by_rows_ && reading.symbols[0] < 0))
      return nullptr;
    reading.held->call.rows = by_rows_ ? reading.symbols[0] : 1;
    reading.key.append(reinterpret_cast<const char*>(reading.symbols.data() + by_rows_),
                       8 * (symbols_ - by_rows_));
    reading.held->key = nb::bytes(reading.key.data(), reading.key.size());
    return std::move(reading.held);
  }

 private:
  static constexpr char kMissing = 2;

  struct Reading {
    std::unique_ptr<HeldCall> held;
    std::vector<int64_t> symbols;
    std::string key;

    bool fits(int64_t size, int64_t given) {
      if (size >= 0) return size == given;
      int64_t& known = symbols[-1 - size];
      if (known < 0) known = given;
      return known == given;
    }
    // Null unless it is an array of that format.
    const NumpyArray* hold(nb::handle object, char format) {
      const NumpyArray* array = NumpyArray::of(object);
      if (!array || array->format() != format) return nullptr;
      held->arrays.push_back(nb::borrow(object));
      return array;
    }
  };

  // Null if the name is unknown, or already given.
  const InputSpec* claim(nb::handle name, bool is_shared, Reading& reading) const {
    PyObject* position = PyDict_GetItem(positions_.ptr(), name.ptr());
    if (!position || (is_shared && !by_rows_)) return nullptr;
    const size_t i = PyLong_AsSize_t(position);
    return std::exchange(reading.key[i], char(is_shared)) == kMissing ? &inputs_[i] : nullptr;
  }

  Argument& argument_of(const InputSpec& input, Reading& reading) const {
    return reading.held->call.arguments[&input - inputs_.data()];
  }

  bool read_all(nb::dict values, bool is_shared, Reading& reading) const {
    for (auto [name, value] : values) {
      if (value.type().is(keyed_type_)) {
        std::vector<const InputSpec*> inputs;
        for (nb::handle key : value.attr(keys_)) {
          inputs.push_back(claim(key, is_shared, reading));
          if (!inputs.back() || !name.equal(inputs.back()->group)) return false;
        }
        if (!read_ragged(inputs.data(), inputs.size(), value, is_shared, reading)) return false;
        continue;
      }
      const InputSpec* input = claim(name, is_shared, reading);
      if (!input || !(value.type().is(ragged_type_) ? read_ragged(&input, 1, value, is_shared, reading)
                                                    : read_array(*input, value, is_shared, reading)))
        return false;
    }
    return true;
  }

  bool read_array(const InputSpec& input, nb::handle value, bool is_shared, Reading& reading) const {
    const NumpyArray* array = reading.hold(value, input.format);
    if (!array) return false;
    Argument& argument = argument_of(input, reading);
    argument = {array->data, array->size(), array->item_bytes(), nullptr, {}, 0, nullptr};
    const Py_ssize_t* shape = array->shape;
    const int64_t rank = array->rank + is_shared;
    if (input.ragged) {
      // Bags of one size.
      if (input.weighted || rank < 1 || rank > 2) return false;
      const int64_t bags = is_shared ? 1 : shape[0], size = rank == 2 ? shape[1 - is_shared] : 1;
      if (size == 0 && !is_shared) return false;  // nothing would bound the number of bags
      const IntView lengths{reading.held->numbers.emplace_back(bags, size).data(), true};
      return take_bags(input, argument, lengths, bags, is_shared, reading) && argument.count == array->size();
    }
    if (rank != int64_t(input.sizes.size())) return false;
    for (int64_t axis = is_shared; axis < rank; ++axis) {
      if (!reading.fits(input.sizes[axis], shape[axis - is_shared])) return false;
    }
    return values_fit(input, argument);
  }

  // A Ragged, or a KeyedRagged with the bags of `count` inputs.
  bool read_ragged(const InputSpec* const* inputs, int64_t count, nb::handle value, bool is_shared,
                   Reading& reading) const {
    const NumpyArray *ids = reading.hold(value.attr(values_), 'q'),
                     *lengths = reading.hold(value.attr(lengths_), 'q');
    if (!ids || !lengths || count == 0 || lengths->size() % count) return false;
    const float* weights = nullptr;
    const nb::object given = value.attr(weights_);
    if (!given.is_none()) {
      const NumpyArray* array = reading.hold(given, 'f');
      if (!array || array->size() != ids->size()) return false;
      weights = reinterpret_cast<const float*>(array->data);
      if (!kernels_.all_finite(weights, ids->size())) return false;
    }
    const int64_t bags = lengths->size() / count;
    int64_t start = 0;
    for (int64_t i = 0; i < count; ++i) {
      const InputSpec& input = *inputs[i];
      Argument& argument = argument_of(input, reading);
      argument = {ids->ints().from(start).data,       ids->size() - start, ids->item_bytes(), nullptr, {}, 0,
                  weights ? weights + start : nullptr};
      if (!input.ragged || input.weighted == given.is_none() ||
          !take_bags(input, argument, lengths->ints().from(i * bags), bags, is_shared, reading))
        return false;
      start += argument.count;
    }
    return start == ids->size();
  }

  // Cuts the argument down to the ids of these bags. Each length is read once, as a caller may change them.
  bool take_bags(const InputSpec& input, Argument& argument, IntView lengths, int64_t bags, bool is_shared,
                 Reading& reading) const {
    if (is_shared ? bags != 1 : !reading.fits(input.sizes[0], bags)) return false;
    int64_t* offsets = reading.held->numbers.emplace_back(bags + 1).data();
    bool all_ones = true;
    for (int64_t i = 0, end = 0; i < bags; ++i) {
      const int64_t length = lengths[i];
      if (uint64_t(length) > uint64_t(argument.count - end)) return false;
      all_ones &= length == 1;
      offsets[i + 1] = end += length;
    }
    argument.offsets = offsets, argument.bags = bags, argument.count = offsets[bags];
    if (!all_ones) argument.lengths = lengths;
    reading.held->ragged_ids += argument.count;
    return (!input.count_size || reading.fits(input.count_size, argument.count)) &&
           values_fit(input, argument);
  }

  bool values_fit(const InputSpec& input, const Argument& argument) const {
    if (input.format == 'f')
      return kernels_.all_finite(static_cast<const float*>(argument.data), argument.count);
    return input.id_limit < 0 ||
           kernels_.all_below({argument.data, argument.item_bytes == 8}, argument.count, input.id_limit);
  }

  static nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

  const BagKernels& kernels_ = bag_kernels_for(active_isa());
  std::vector<InputSpec> inputs_;
  nb::dict positions_;
  int64_t symbols_;
  bool by_rows_;
  nb::object ragged_type_, keyed_type_;
  nb::object keys_ = interned("keys"), values_ = interned("values"), lengths_ = interned("lengths"),
             weights_ = interned("weights");
};

const Binding binding([](nb::module_& m) {
  nb::class_<HeldCall>(m, "Call")
      .def_ro("key", &HeldCall::key)
      .def_ro("ragged_ids", &HeldCall::ragged_ids)
      .def_prop_ro("rows", [](const HeldCall& held) { return held.call.rows; });
  nb::class_<Signature>(m, "Signature")
      .def(nb::init<const std::vector<Signature::Fields>&, int64_t, bool, nb::object, nb::object>())
      .def("read", &Signature::read);
});

}  // namespace
}  // namespace rb
