// Measures JSON text before Python parses it, since three bytes of it can take sixty once parsed.
#include "base/binding.h"

#include <algorithm>

namespace rb::wire {
namespace {

struct Extent {
  int64_t values = 0, members = 0, depth = 0, longest_number = 0;
  bool has_negative_zero = false;
};

// What opens a value ends a word too, since a byte order mark may come before it.
bool ends_word(char c) {
  return c == ',' || c == ':' || c == '"' || c == '[' || c == ']' || c == '{' || c == '}' ||
         uint8_t(c) <= ' ';
}

// Checks no syntax. The counts hold for as much of the text as a parser would accept.
Extent measure(const char* at, const char* end, int64_t most_values, int64_t most_depth) {
  Extent found;
  int64_t depth = 0;
  while (at < end && found.values - found.members <= most_values && found.depth <= most_depth) {
    const char* start = at++;
    if (*start == '[' || *start == '{') {
      ++found.values;
      found.depth = std::max(found.depth, ++depth);
    } else if (*start == ']' || *start == '}') {
      --depth;
    } else if (*start == ':') {
      ++found.members;
    } else if (*start == '"') {
      ++found.values;
      while (at < end && *at != '"') at += *at == '\\' && at + 1 < end ? 2 : 1;
      at += at < end;
    } else if (!ends_word(*start)) {
      ++found.values;
      while (at < end && !ends_word(*at)) ++at;
      found.longest_number = std::max<int64_t>(found.longest_number, at - start);
      found.has_negative_zero |= at - start == 2 && start[0] == '-' && start[1] == '0';
    }
  }
  found.values -= found.members;  // each name was counted as a string
  return found;
}

// The members of Extent, for the first `size` bytes. It stops once it is past either bound.
nb::tuple measure_json(nb::bytes data, size_t size, int64_t most_values, int64_t most_depth) {
  require(size <= data.size(), "the text is longer than its bytes");
  const char* text = data.c_str();
  Extent found;
  if (size < (1 << 16)) {
    found = measure(text, text + size, most_values, most_depth);
  } else {
    const nb::gil_scoped_release released;
    found = measure(text, text + size, most_values, most_depth);
  }
  return nb::make_tuple(found.values, found.members, found.depth, found.longest_number,
                        found.has_negative_zero);
}

const Binding binding([](nb::module_& m) { m.def("measure_json", measure_json); });

}  // namespace
}  // namespace rb::wire
