#include "wire/scan.h"

#include <algorithm>

namespace rb::wire {
namespace {

// Protobuf's own limit.
constexpr int kMaxDepth = 100;

bool read_varint(std::string_view& data, uint64_t& value) {
  value = 0;
  for (size_t i = 0; i < 10 && i < data.size(); ++i) {
    const uint8_t digit = data[i];
    value |= uint64_t(digit & 127) << 7 * i;
    if (digit < 128) {
      data.remove_prefix(i + 1);
      return true;
    }
  }
  return false;
}

// Takes the value of any field but a group off `data`. A varint leaves `value` empty.
bool read_value(std::string_view& data, int wire_type, std::string_view& value) {
  uint64_t size = wire_type == kFixed32 ? 4 : 8;
  if (wire_type == kVarint) return read_varint(data, size);
  if (wire_type == kSized ? !read_varint(data, size) : wire_type != kFixed32 && wire_type != kFixed64)
    return false;
  if (size > data.size()) return false;
  value = {data.data(), size_t(size)};
  data.remove_prefix(size);
  return true;
}

int64_t count_varints(std::string_view run) {
  return std::count_if(run.begin(), run.end(), [](uint8_t digit) { return digit < 128; });
}

struct Scanner {
  const Schema& schema;
  const Bounds& bounds;
  const bool refuse_unknown;
  int64_t* const counts;
  Finding finding;

  bool fail(Fault fault, int64_t which = 0, int message = 0, std::string_view name = {}) {
    finding = {fault, which, message, name};
    return false;
  }

  bool add(int tally, int64_t count) {
    const int64_t bound = tally == kNumbers ? bounds.numbers : tally == kKeys ? bounds.keys : bounds.repeats;
    return (counts[tally] += count) <= bound || fail(kTooMany, tally);
  }

  // Reads to the end of `data`, or of a group, whose fields are all unknown. `group` is its number + 1, or 0.
  bool read_fields(std::string_view& data, int message, uint64_t group, int depth, std::string_view name) {
    if (depth > kMaxDepth) return fail(kMalformed);
    const std::vector<Field>& fields = schema.messages[message];
    int unopened = 0;
    while (!data.empty()) {
      uint64_t tag;
      if (!read_varint(data, tag) || tag >> 32) return fail(kMalformed);
      const uint64_t number = tag >> 3;
      const int wire_type = tag & 7;
      if (wire_type == kEndGroup) return (group && number == group - 1) || fail(kMalformed);
      std::string_view value;
      if (wire_type != kGroup && !read_value(data, wire_type, value)) return fail(kMalformed);

      const Field field = !group && number < fields.size() ? fields[number] : Field{};
      const bool is_list = field.role == kNumberList || field.role == kCompactList;
      if (wire_type == field.wire_type) {
        if (!add(is_list ? kNumbers : field.tally, 1)) return false;
        if (field.role == kName) name = value;
        if (field.role == kUnopened && unopened++) finding.fault = kUnmerged;
        if (field.message >= 0 && !read_fields(value, field.message, 0, depth + 1, name)) return false;
      } else if (is_list && wire_type == kSized) {
        if (!add(field.tally, 1)) return false;
        if (field.role == kNumberList && !add(kNumbers, count_varints(value))) return false;
      } else {  // protobuf also takes a known number with the wrong wire type for an unknown field
        if (!number && !group) return fail(kMalformed);
        if (refuse_unknown) return fail(kUnknownField, number, message, name);
        if (!add(kUnknown, 1)) return false;
        if (wire_type == kGroup && !read_fields(data, message, number + 1, depth + 1, name)) return false;
      }
    }
    return !group || fail(kMalformed);
  }
};

}  // namespace

Finding scan(const Schema& schema, int message, std::string_view data, const Bounds& bounds,
             bool refuse_unknown, int64_t* counts) {
  Scanner scanner{schema, bounds, refuse_unknown, counts, {}};
  scanner.read_fields(data, message, 0, 0, {});
  return scanner.finding;
}

}  // namespace rb::wire
