#include "base/binding.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "wire/scan.h"

namespace rb::wire {
namespace {

// The tallies of messages that share their bounds.
struct Counts {
  std::vector<int64_t> tallies;
};

// Each field is its number, and then the members of Field.
Schema make_schema(const std::vector<std::vector<std::array<int, 5>>>& messages) {
  Schema schema{{}, kUnknown + 1};
  for (const auto& given : messages) {
    std::vector<Field>& fields = schema.messages.emplace_back();
    for (const auto& [number, wire_type, role, tally, message] : given) {
      require(number > 0 && tally >= 0 && message < int(messages.size()), "a field is outside its schema");
      fields.resize(std::max(fields.size(), size_t(number) + 1));
      fields[number] = {wire_type, role, tally, message};
      schema.tallies = std::max(schema.tallies, tally + 1);
    }
  }
  return schema;
}

// None, or the members of Finding. A message with a fault adds nothing to `shared`.
nb::object scan_fields(const Schema& schema, int message, nb::bytes data, int64_t numbers, int64_t keys,
                       int64_t repeats, bool refuse_unknown, Counts* shared) {
  require(size_t(message) < schema.messages.size(), "the schema has no such message");
  std::vector<int64_t> counts = shared ? shared->tallies : std::vector<int64_t>();
  counts.resize(schema.tallies);
  const Finding found = scan(schema, message, {data.c_str(), data.size()}, {numbers, keys, repeats},
                             refuse_unknown, counts.data());
  if (found.fault != kNone) {
    const nb::bytes name(found.name.empty() ? "" : found.name.data(), found.name.size());
    return nb::make_tuple(int(found.fault), found.which, found.message, name);
  }
  if (shared) shared->tallies.swap(counts);
  return nb::none();
}

const Binding binding([](nb::module_& m) {
  nb::class_<Schema>(m, "WireSchema");
  nb::class_<Counts>(m, "FieldCounts").def(nb::init<>()).def_ro("tallies", &Counts::tallies);
  m.def("wire_schema", make_schema);
  m.def("scan_fields", scan_fields, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
        nb::arg(), nb::arg().none());
});

}  // namespace
}  // namespace rb::wire
