// A probe misses the cache and the TLB, and a CPU overlaps the most such misses in a short loop with no
// branch. So keys go through in blocks, in separate passes: hash them, sweep their buckets, and search for
// the rest.
#include "keys/find.h"

#include <algorithm>
#include <charconv>

#include "base/thread_pool.h"
#include "base/watch.h"

namespace rb::keys {
namespace {

constexpr int kBlock = 512;
constexpr int kAhead = 64;  // how many keys early a bucket is requested
constexpr int64_t kKeysATask = 8192;
constexpr int kLongestDecimal = 20;

// Only the one way in which Python prints an integer: no plus, no space and no leading zero.
bool parse_decimal(std::string_view text, uint64_t* bits, int32_t* form) {
  if (text.empty() || text.size() > kLongestDecimal) return false;
  const bool negative = text[0] == '-';
  const char *start = text.data() + negative, *end = text.data() + text.size();
  uint64_t size;
  const auto [stop, error] = std::from_chars(start, end, size);
  if (error != std::errc() || stop != end || (*start == '0' && text.size() > 1)) return false;
  *bits = negative ? 0 - size : size;
  *form = negative ? kSigned : kUnsigned;
  return !negative || size <= uint64_t{1} << 63;
}

std::string_view print_decimal(uint64_t bits, int32_t form, char* room) {
  const auto written = form == kSigned
                           ? std::to_chars(room, room + kLongestDecimal, static_cast<int64_t>(bits))
                           : std::to_chars(room, room + kLongestDecimal, bits);
  return {room, static_cast<size_t>(written.ptr - room)};
}

// Where a key lies in the request, in its numbers and in its text.
struct Cursor {
  int64_t position, number, text;
};

// The bucket of a key that no map can hold.
constexpr Bucket kNowhere{};

// Another thread can change the caller's arrays, so each value is read once and checked where it is used.
class Finder {
  static_assert(kKeysATask % kBlock == 0);

 public:
  Finder(const Keys& keys, Cursor start, int64_t* rows) : keys_(keys), at_(start), rows_(rows) {}

  Found run(const std::vector<Reading>& readings, const std::vector<int64_t>& ends, int64_t stop) {
    size_t feature = std::upper_bound(ends.begin(), ends.end(), at_.position) - ends.begin();
    while (at_.position < stop) {
      const int size = lesser<int64_t>(kBlock, stop - at_.position);
      int run_count = 0;
      for (int start = 0; start < size; start = runs_[run_count++].stop) {
        while (ends[feature] <= at_.position + start) ++feature;
        runs_[run_count] = {&readings[feature], start,
                            int(lesser<int64_t>(size, ends[feature] - at_.position))};
        if (!hash(runs_[run_count])) return {false};
      }
      std::fill_n(buckets_ + size, kAhead, &kNowhere);
      for (int i = 0; i < kAhead; ++i) request(i);
      search_stragglers();
      compare(run_count);
      at_.position += size;
      if (at_.position % kKeysATask == 0) check_stop();
    }
    search_stragglers();
    return found_;
  }

 private:
  // The keys of one feature within the block.
  struct Run {
    const Reading* reading;
    int start, stop;
  };

  // An integer that is not in its own bucket. It waits a block, until the next buckets have arrived.
  struct Straggler {
    const Reading* reading;
    const Bucket* next;
    uint64_t key;
    int64_t position;
  };

  static bool holds_text(const Run& run) {
    return run.reading->map && run.reading->map->kind == Kind::kString;
  }

  // Finds each key's bucket. False if the request's arrays do not fit together.
  bool hash(const Run run) {
    const Map* map = run.reading->map;
    const int32_t own_form = map && map->kind == Kind::kUint64 ? kUnsigned : kSigned;
    if (!keys_.forms && map && map->kind != Kind::kString) {
      hash_numbers(*map, run, keys_.form != own_form);
      return true;
    }
    for (int i = run.start; i < run.stop; ++i) {
      int32_t form = keys_.forms ? keys_.forms[at_.position + i] : keys_.form;
      uint64_t bits = 0;
      std::string_view text;
      if (form >= 0) {
        if (form > keys_.text_size - at_.text) return false;
        text = {keys_.text + at_.text, static_cast<size_t>(form)};
        at_.text += form;
      } else {
        if (form < kUnsigned || at_.number >= keys_.number_count) return false;
        bits = keys_.numbers[at_.number++];
      }
      if (!map) {
        buckets_[i] = &kNowhere;
        rows_[at_.position + i] = bits;
        if (form >= 0 || (form == kUnsigned && bits >> 63)) refuse(at_.position + i);
      } else if (map->kind == Kind::kString) {
        if (form < 0) text = print_decimal(bits, form, decimals_[i]);
        texts_[i] = {text.data(), text.size()};
        buckets_[i] = map->home(words_[i] = hash_text(text, map->seed));
      } else {
        const bool fits =
            (form < 0 || parse_decimal(text, &bits, &form)) && (form == own_form || !(bits >> 63));
        buckets_[i] = fits ? map->home(hash_number(bits, map->seed)) : &kNowhere;
        words_[i] = bits;
      }
    }
    return true;
  }

  // With the top bit set, a signed and an unsigned integer of the same bits are different keys.
  void hash_numbers(const Map map, const Run run, bool other_sign) {
    const IntView numbers = keys_.numbers.from(at_.position);
    for (int64_t i = run.start; i < run.stop; ++i) {
      const uint64_t bits = words_[i] = numbers[i];
      buckets_[i] = map.home(hash_number(bits, map.seed));
    }
    for (int64_t i = run.start; other_sign && i < run.stop; ++i) {
      if (words_[i] >> 63) buckets_[i] = &kNowhere;
    }
    at_.number += run.stop - run.start;
  }

  // Into the second-level cache, which can wait for more lines at once than the first.
  void request(int64_t i) const { __builtin_prefetch(buckets_[i], 0, 2); }

  void compare(int run_count) {
    for (int r = 0; r < run_count; ++r) {
      if (holds_text(runs_[r])) {
        request_texts(runs_[r]);
      } else if (runs_[r].reading->map) {
        compare_numbers(runs_[r]);
      } else {
        for (int i = larger(runs_[r].start + kAhead, runs_[r].stop); i < runs_[r].stop + kAhead; ++i)
          request(i);
      }
    }
    for (int r = 0; r < run_count; ++r) {
      if (holds_text(runs_[r])) compare_texts(runs_[r]);
    }
  }

  // Its own function, so that its loop keeps everything in registers.
  __attribute__((noinline)) void compare_numbers(const Run run) {
    const Map& map = *run.reading->map;
    const uint64_t table_rows = map.table_rows;
    int64_t* rows = rows_ + at_.position;
    int64_t miss_count = 0;
    for (int64_t i = run.start; i < run.stop; ++i) {
      request(i + kAhead);
      const uint64_t row = rows[i] = buckets_[i]->row_of(words_[i]);
      misses_[miss_count] = i;
      miss_count += row >= table_rows;
    }
    for (int64_t m = 0; m < miss_count; ++m) {
      const int i = misses_[m];
      if (!buckets_[i]->spilled) {
        settle(*run.reading, at_.position + i, -1);
        continue;
      }
      const Bucket* next = map.after(buckets_[i]);
      __builtin_prefetch(next);
      __builtin_prefetch(map.after(next));
      stragglers_[straggler_count_++] = {run.reading, next, words_[i], at_.position + i};
    }
  }

  void search_stragglers() {
    for (int s = 0; s < straggler_count_; ++s) {
      const auto& [reading, next, key, position] = stragglers_[s];
      const int64_t row = next->row_of(key);
      settle(*reading, position, reading->map->is_row(row) ? row : reading->map->row_of_number(key));
    }
    straggler_count_ = 0;
  }

  // Takes the first slot with a string's fingerprint to be its own, and requests that slot's text.
  void request_texts(const Run run) {
    const Map map = *run.reading->map;
    for (int i = run.start; i < run.stop; ++i) {
      request(i + kAhead);
      const Bucket& bucket = *buckets_[i];
      const auto fits = [mark = fingerprint(words_[i])](uint64_t word) {
        return (word & ~kOffsetMask) == mark;
      };
      const size_t slot = bucket.first_slot(fits);
      offsets_[i] =
          fits(bucket.keys[slot]) ? lesser<int64_t>(bucket.keys[slot] & kOffsetMask, map.text_size) : 0;
      rows_[at_.position + i] = fits(bucket.keys[slot]) ? bucket.row(slot) : -1;
    }
    for (int i = run.start; i < run.stop; ++i) {
      if (rows_[at_.position + i] < 0) __builtin_prefetch(map.after(buckets_[i]));
      __builtin_prefetch(map.text + offsets_[i]);
      __builtin_prefetch(map.text + lesser<int64_t>(offsets_[i] + 1 + texts_[i].size, map.text_size));
    }
  }

  void compare_texts(const Run run) {
    const Map map = *run.reading->map;
    for (int i = run.start; i < run.stop; ++i) {
      if (map.is_row(rows_[at_.position + i]) && map.string_at(offsets_[i]) == text(i)) continue;
      settle(*run.reading, at_.position + i, map.row_of_text(text(i), words_[i]));
    }
  }

  // `row` is -1 for an unknown key.
  void settle(const Reading& reading, int64_t position, int64_t row) {
    rows_[position] = row < 0 ? reading.unknown_row : row;
    found_.unknown += row < 0;
    if (row < 0 && reading.refuses_unknown) refuse(position);
  }

  void refuse(int64_t position) { found_.refused = lesser(found_.refused, position); }

  std::string_view text(int i) const { return {texts_[i].data, texts_[i].size}; }

  const Keys keys_;
  Cursor at_;  // its position is the block's first
  int64_t* const rows_;
  Found found_;

  // These are left uninitialized, which a small request would pay for.
  Run runs_[kBlock];
  const Bucket* buckets_[kBlock + kAhead];
  uint64_t words_[kBlock];  // an integer, or a string's hash
  struct {
    const char* data;
    size_t size;
  } texts_[kBlock];
  int64_t offsets_[kBlock];
  char decimals_[kBlock][kLongestDecimal];
  Straggler stragglers_[kBlock];
  int straggler_count_ = 0;
  int misses_[kBlock];
};

}  // namespace

Found find_rows(const std::vector<Reading>& readings, const std::vector<int64_t>& ends, const Keys& keys,
                int64_t* rows, int threads) {
  const int64_t tasks = keys.count / kKeysATask;
  if (threads < 2 || tasks < 2) return Finder(keys, {0, 0, 0}, rows).run(readings, ends, keys.count);
  std::vector<Cursor> starts(tasks, {0, 0, 0});
  for (int64_t t = 1; t < tasks; ++t) {
    Cursor at = starts[t - 1];
    if (!keys.forms) at.position = at.number = t * kKeysATask;
    for (; at.position < t * kKeysATask; ++at.position) {
      const int32_t form = keys.forms[at.position];
      at.number += form < 0;
      at.text += larger(form, 0);
    }
    starts[t] = at;
  }
  std::vector<Found> parts(tasks);
  parallel_for(tasks, threads, [&](int64_t t) {
    const int64_t stop = t + 1 < tasks ? starts[t + 1].position : keys.count;
    parts[t] = Finder(keys, starts[t], rows).run(readings, ends, stop);
  });
  Found all;
  for (const Found& part : parts) {
    all = {all.valid && part.valid, all.unknown + part.unknown, lesser(all.refused, part.refused)};
  }
  return all;
}

}  // namespace rb::keys
