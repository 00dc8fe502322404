// The rows that a search may return, and the order in which a scan reads them.
#pragma once

#include <vector>

#include "topk/kernels.h"

namespace rb {

// It copies what it is given, which the caller may change meanwhile.
class RowSet {
 public:
  static RowSet all(int64_t rows);
  // One bit a row, lowest first. `count` is about how many are set.
  static RowSet of_bits(const uint8_t* bits, int64_t rows, int64_t count);
  // In any order, with any repeats. Ids that are no row are left out.
  static RowSet of_ids(IntView ids, int64_t count, int64_t rows);

  bool is_all() const { return form_ == Form::kAll; }
  // Estimates, for planning only: its rows, and those of them that follow a row which it lacks.
  int64_t size() const { return size_; }
  int64_t gaps() const { return gaps_; }
  bool contains(int64_t row) const;
  // The set's first row from this one on, or else a number past the last row.
  int64_t next(int64_t row) const;

 private:
  friend class RowCursor;
  enum class Form { kAll, kBits, kList };

  RowSet(Form form, int64_t size) : form_(form), size_(size) {}
  void count_gaps();

  Form form_;
  int64_t size_, gaps_ = 0;
  std::vector<uint64_t> bits_;
  // Rising.
  std::vector<int64_t> list_;
};

// Lists a set's rows from `start`, a multiple of 64, to `stop`, in the order that reads them fastest.
class RowCursor {
 public:
  // fill() may write this many rows past those it was asked for.
  static constexpr int64_t kSpareRows = 64;

  RowCursor(const RowSet& set, int64_t start, int64_t stop);
  // Returns how many it listed: at least `wanted`, unless there are no more.
  int64_t fill(int64_t* rows, int64_t wanted);

 private:
  // Rows, or for a list, positions in it. For a mask, `bits` are those left of the word before `next`.
  struct Stream {
    int64_t next, stop;
    uint64_t bits;
  };

  int64_t fill_in_order(int64_t* rows, int64_t wanted);
  // Writes up to `wanted` of the stream's rows to every kStreams-th place, and returns how many.
  int64_t take(Stream& stream, int64_t* rows, int64_t wanted) const;
  uint64_t word_at(int64_t first, int64_t stop) const;

  const RowSet& set_;
  // Only a dense mask is read in streams. Other sets are listed in order, through the first.
  bool has_streams_;
  Stream streams_[kStreams];
};

// Whether a rising list holds `row`. It takes no branch on the data.
bool holds(const std::vector<int64_t>& rising, int64_t row);

}  // namespace rb
