// Counts the fields of a serialized protobuf message without parsing it, so that it takes no memory for them.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace rb::wire {

enum WireType { kVarint = 0, kFixed64 = 1, kSized = 2, kGroup = 3, kEndGroup = 4, kFixed32 = 5, kNever = 8 };

// Each field of a schema has a tally of its own, after these three.
enum Tally { kNumbers = 0, kKeys = 1, kUnknown = 2 };

enum Role {
  kPlain = 0,
  // Repeated numbers, packed or not, which count as kNumbers. A packed run also counts once as the field.
  kNumberList = 1,
  // The same, but a packed run takes no more memory than its bytes, so its numbers are not counted.
  kCompactList = 2,
  // A string that names its message in an error.
  kName = 3,
  // A message in a oneof that is declared as bytes, so that protobuf will not merge its pieces.
  kUnopened = 4,
};

struct Field {
  int wire_type = kNever;
  int role = kPlain;
  int tally = kUnknown;
  // The type of a field that is a message, or -1.
  int message = -1;
};

struct Schema {
  // Each message type's fields, by number.
  std::vector<std::vector<Field>> messages;
  int tallies = 0;
};

struct Bounds {
  int64_t numbers, keys, repeats;
};

enum Fault { kNone = 0, kMalformed = 1, kTooMany = 2, kUnknownField = 3, kUnmerged = 4 };

struct Finding {
  Fault fault = kNone;
  // The tally that passed its bound, or the number of the unknown field.
  int64_t which = 0;
  // The type that lacks that field, and the last name given in it or around it.
  int message = 0;
  std::string_view name;
};

// Adds the message's fields to `counts`, which has one entry a tally, and stops at the first fault.
// kUnmerged, for two kUnopened fields in one message, does not stop it, and yields to any other fault.
// It finds no fault in the framing of a message that protobuf accepts.
Finding scan(const Schema& schema, int message, std::string_view data, const Bounds& bounds,
             bool refuse_unknown, int64_t* counts);

}  // namespace rb::wire
