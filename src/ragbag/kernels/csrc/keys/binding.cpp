#include "base/binding.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "keys/build.h"
#include "keys/find.h"

namespace rb::keys {
namespace {

template <class T>
using Flat = Array<T, nb::ndim<1>>;
using Bytes = Flat<const uint8_t>;

// Releasing the GIL costs more than mapping fewer keys than this.
constexpr int64_t kWorthReleasing = 512;

// _native.KeyMap, which keeps its arrays alive.
struct HeldMap {
  Bytes buckets, names, text;
  Map view;
};

struct Plan {
  std::vector<nb::object> maps;  // keeps them alive
  std::vector<Reading> readings;
};

Map view_of(int kind, uint64_t seed, int64_t table_rows, const uint8_t* buckets, size_t bucket_bytes,
            const Bytes& text) {
  require(kind >= 0 && kind <= static_cast<int>(Kind::kString), "unknown kind of key");
  require(table_rows >= 0 && table_rows < UINT32_MAX, "too many rows for a key map");
  const int64_t count = bucket_bytes / sizeof(Bucket);
  require(count > 0 && count * kSlots < UINT32_MAX && bucket_bytes % sizeof(Bucket) == 0, "bad buckets");
  return {static_cast<Kind>(kind),
          seed,
          table_rows,
          reinterpret_cast<const Bucket*>(buckets),
          count,
          nullptr,
          0,
          text.data(),
          static_cast<int64_t>(text.size())};
}

void init_map(HeldMap* self, int kind, uint64_t seed, int64_t table_rows, Bytes buckets, Bytes names,
              Bytes text) {
  Map view = view_of(kind, seed, table_rows, buckets.data(), buckets.size(), text);
  view.names = names.data();
  view.named_rows = names.size() / sizeof(uint32_t);
  require(view.named_rows <= table_rows, "more names than rows");
  new (self) HeldMap{buckets, names, text, view};
}

void store_key_strings(Flat<const int32_t> sizes, Bytes strings, Flat<uint8_t> text, Flat<uint64_t> words) {
  size_t total = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    require(sizes(i) >= 0 && sizes(i) <= UINT16_MAX, "a key is too long");
    total += sizes(i);
  }
  require(total == strings.size() && text.size() == total + sizeof(uint16_t) * sizes.size() &&
              text.size() <= kOffsetMask && words.size() == sizes.size(),
          "the sizes do not match the text");
  store_strings(sizes.data(), sizes.size(), strings.data(), text.data(), words.data());
}

// False unless `data` is exactly one string for each of `sizes`, each after its size as a uint32.
bool split_key_strings(Bytes data, Flat<int32_t> sizes, Flat<uint8_t> text) {
  require(data.size() == text.size() + sizeof(uint32_t) * sizes.size(), "the sizes do not match the text");
  size_t copied = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const uint8_t* next = data.data() + copied + sizeof(uint32_t) * i;
    const uint32_t size = read_unaligned<uint32_t>(next);
    if (size > text.size() - copied || size > INT32_MAX) return false;
    std::copy_n(next + sizeof(uint32_t), size, text.data() + copied);
    sizes(i) = size;
    copied += size;
  }
  return copied == text.size();
}

nb::tuple build_key_map(int kind, Flat<const uint64_t> words, std::optional<IntArray> rows, Bytes text,
                        Flat<uint8_t> buckets, Flat<uint32_t> names) {
  const Map map = view_of(kind, 0, names.size(), buckets.data(), buckets.size(), text);
  require(!rows || rows->size() == words.size(), "the rows do not match the keys");
  if (map.kind == Kind::kString) {
    for (size_t i = 0; i < words.size(); ++i) require(map.string_at(words(i)).has_value(), "bad offset");
  }
  const IntView given = rows ? int_view(*rows) : IntView{nullptr, false};
  Built built;
  {
    Interruptible released;
    built = build(map, reinterpret_cast<Bucket*>(buckets.data()), names.data(), words.data(), given,
                  words.size());
  }
  return nb::make_tuple(built.seed, built.named_rows, built.first, built.second);
}

// Writes each row's first key's slot. False if a row has none.
bool slots_of_rows(const HeldMap& map, IntArray rows, Flat<int64_t> slots) {
  require(rows.size() == slots.size(), "the slots do not match the rows");
  const IntView given = int_view(rows);
  for (size_t i = 0; i < rows.size(); ++i) {
    if ((slots(i) = map.view.slot_of_row(given[i])) < 0) return false;
  }
  return true;
}

// Sets the bit of each row that has a key.
void mark_rows(const HeldMap& map, Flat<uint8_t> bits) {
  require(static_cast<int64_t>(bits.size()) * 8 >= map.view.table_rows, "the mask is too short");
  nb::gil_scoped_release released;
  for (int64_t slot = 0; slot < map.view.bucket_count * kSlots; ++slot) {
    const int64_t row = map.view.row_of_slot(slot);
    if (row >= 0) bits(row / 8) |= 1 << row % 8;
  }
}

// None if a string lies outside the text, is longer than `longest` or is not UTF-8.
nb::object strings_at(const HeldMap& map, Flat<const uint64_t> words, size_t longest) {
  nb::list strings;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto text = map.view.string_at(words(i));
    if (!text || text->size() > longest) return nb::none();
    PyObject* string = PyUnicode_DecodeUTF8(text->data(), text->size(), nullptr);
    if (!string) {
      PyErr_Clear();
      return nb::none();
    }
    strings.append(nb::steal(string));
  }
  return strings;
}

void init_plan(Plan* self, const std::vector<std::tuple<nb::object, int64_t, bool>>& features) {
  require(!features.empty(), "a plan needs a feature");
  Plan built;
  for (const auto& [map, unknown_row, refuses_unknown] : features) {
    built.maps.push_back(map);
    const Map* view = map.is_none() ? nullptr : &nb::cast<const HeldMap&>(map).view;
    built.readings.push_back({view, unknown_row, refuses_unknown});
  }
  new (self) Plan(std::move(built));
}

// Where each feature's keys end. It is empty unless the lengths cover the keys exactly.
std::vector<int64_t> feature_ends(const Plan& plan, const std::optional<IntArray>& lengths, int64_t count) {
  const size_t features = plan.readings.size();
  require(lengths ? lengths->size() % features == 0 : features == 1, "lengths do not match the features");
  if (!lengths) return {count};
  const IntView given = int_view(*lengths);
  const size_t batch = lengths->size() / features;
  std::vector<int64_t> ends(features);
  int64_t end = 0;
  for (size_t f = 0; f < features; ends[f++] = end) {
    for (size_t b = 0; b < batch; ++b) {
      const int64_t length = given[f * batch + b];
      if (length < 0 || length > count - end) return {};
      end += length;
    }
  }
  return end == count ? ends : std::vector<int64_t>();
}

// The number of unknown keys, or -2 minus the first refused position, or -1 if the arrays do not fit.
int64_t find(const Plan& plan, const Keys& keys, const std::optional<IntArray>& lengths, Flat<int64_t>& rows,
             int threads) {
  require(static_cast<int64_t>(rows.size()) == keys.count, "the rows do not match the keys");
  const std::vector<int64_t> ends = feature_ends(plan, lengths, keys.count);
  if (ends.empty()) return -1;
  std::optional<Interruptible> released;
  if (keys.count + keys.text_size / 64 >= kWorthReleasing) released.emplace();
  const Found found = find_rows(plan.readings, ends, keys, rows.data(), threads);
  return !found.valid ? -1 : found.refused == Found::kNone ? found.unknown : -2 - found.refused;
}

int64_t find_numbers(const Plan& plan, IntArray numbers, bool is_unsigned, std::optional<IntArray> lengths,
                     Flat<int64_t> rows, int threads) {
  const int64_t count = numbers.size();
  const Keys keys{count, nullptr, is_unsigned ? kUnsigned : kSigned, int_view(numbers), count, nullptr, 0};
  return find(plan, keys, lengths, rows, threads);
}

int64_t find_mixed(const Plan& plan, Flat<const int32_t> forms, IntArray numbers, Bytes text,
                   std::optional<IntArray> lengths, Flat<int64_t> rows, int threads) {
  const Keys keys{static_cast<int64_t>(forms.size()),
                  forms.data(),
                  kSigned,
                  int_view(numbers),
                  static_cast<int64_t>(numbers.size()),
                  reinterpret_cast<const char*>(text.data()),
                  static_cast<int64_t>(text.size())};
  return find(plan, keys, lengths, rows, threads);
}

const Binding binding([](nb::module_& m) {
  const auto exact = nb::arg().noconvert();
  const auto optional = nb::arg().noconvert().none();
  const auto any = nb::arg();
  nb::class_<HeldMap>(m, "KeyMap")
      .def("__init__", init_map, any, any, any, exact, exact, exact)
      .def("slots_of_rows", slots_of_rows, exact, exact)
      .def("mark_rows", mark_rows, exact)
      .def("strings_at", strings_at, exact, any);
  nb::class_<Plan>(m, "KeyPlan")
      .def("__init__", init_plan)
      .def("find_numbers", find_numbers, exact, any, optional, exact, any)
      .def("find_mixed", find_mixed, exact, exact, exact, optional, exact, any);
  m.def("store_key_strings", store_key_strings, exact, exact, exact, exact);
  m.def("split_key_strings", split_key_strings, exact, exact, exact);
  m.def("build_key_map", build_key_map, any, exact, optional, exact, exact, exact);
});

}  // namespace
}  // namespace rb::keys
