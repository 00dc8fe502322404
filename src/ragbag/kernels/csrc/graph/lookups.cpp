// All the lookups that are ready at one point of a graph, as one call of the bag kernel.
#include <algorithm>

#include "bag/pooling.h"
#include "base/isa.h"
#include "base/scratch.h"
#include "graph/nest.h"

namespace rb {

RB_DISPATCH_SIMD(BagKernels, bag_kernels)

namespace {

// Bags of equal size go this many to a segment, so that one short array gives the lengths of all.
constexpr int64_t kEqualBags = 256;

struct Lookup {
  TableView table;
  int64_t table_number;
  Pooling pooling;
  int64_t padding_id;
  int64_t argument;  // the ragged input that it reads in place, or -1
  bool weighted, ragged;
  View out;  // (bags, dim)
  View ids, weights, lengths;
  int64_t bags, id_count;  // in one row
  std::vector<int64_t> equal_lengths;
  bool spans_rows;  // whether its views go on evenly from one row to the next
};

class Lookups : public Step {
 public:
  explicit Lookups(const StepSpec& spec) {
    size_t views = 0, numbers = 0;
    const auto number = [&] { return spec.numbers.at(numbers++); };
    const auto flat = [&](int64_t item_bytes) {
      const View& view = spec.views.at(views++);
      expect(view.item_bytes == item_bytes && view.is_dense(), "a lookup's operand is not flat");
      return view;
    };
    for (const TableView& table : spec.tables) {
      Lookup each{table,
                  number(),
                  Pooling(number()),
                  number(),
                  number(),
                  number() != 0,
                  number() != 0,
                  spec.views.at(views++),
                  {},
                  {},
                  {},
                  0,
                  0,
                  {},
                  false};
      const Line bags(each.out, 1), dim(each.out);
      expect(each.out.sizes.size() == 3 && dim.size == table.dim && dim.stride == 1,
             "a lookup's result does not fit");
      each.bags = bags.size;
      if (each.bags == 1) each.out.strides[1] = each.out.strides[0];
      each.spans_rows = each.out.strides[0] == each.bags * each.out.strides[1];
      if (each.argument < 0) {
        each.ids = flat(8);
        each.id_count = each.ids.values_in_row();
        each.spans_rows &= each.ids.strides[0] == each.id_count && !each.ragged;
        if (each.weighted)
          each.weights = flat(4), each.spans_rows &= each.weights.strides[0] == each.id_count;
        if (each.ragged) each.lengths = flat(8);
        expect((!each.weighted || each.weights.values_in_row() == each.id_count) &&
                   (each.ragged ? each.lengths.values_in_row() == each.bags
                                : !each.bags || each.id_count % each.bags == 0),
               "a lookup's operands do not fit together");
        if (!each.ragged && each.bags && each.id_count != each.bags)
          each.equal_lengths.assign(kEqualBags, each.id_count / each.bags);
      }
      lookups_.push_back(std::move(each));
    }
  }

  void run(Tile& tile) const override {
    // Kept, because allocating would take as long as a few lookups.
    thread_local Segments kept;
    Borrowed<Segments> segments(kept);
    segments.list.clear();
    segments.parts.clear();
    for (size_t part = 0; part < lookups_.size(); ++part) {
      const Lookup& lookup = lookups_[part];
      if (lookup.bags == 0) continue;
      if (lookup.argument >= 0) {
        add_from_arguments(lookup, tile, segments.list);
      } else if (!add_from_views(lookup, tile, segments.list)) {
        return tile.fail(-1, 0);
      }
      segments.parts.resize(segments.list.size(), part);
    }
    if (!tile.fetch) pool_segments(kernels_, segments.list.data(), segments.list.size());
    for (size_t s = 0; s < segments.list.size(); ++s) {
      const Segment& segment = segments.list[s];
      if (!segment.met_bad_id && !tile.fetch) continue;
      for (int64_t i = 0; i < segment.id_count; ++i) {
        if (uint64_t(segment.ids[i]) >= uint64_t(segment.table.rows))
          return tile.fail(segments.parts[s], segment.ids[i]);
      }
      if (segment.met_bad_id) return tile.fail(segments.parts[s], -1);  // another thread is changing the ids
    }
    if (!tile.fetch) return;
    for (int64_t& part : segments.parts) part = lookups_[part].table_number;
    (*tile.fetch)(segments.list, segments.parts);
  }

 private:
  struct Segments {
    std::vector<Segment> list;
    std::vector<int64_t> parts;  // the lookup of each

    void swap(Segments& other) { list.swap(other.list), parts.swap(other.parts); }
  };

  static Segment segment(const Lookup& lookup, const Tile& tile, int64_t row, int64_t bags) {
    float* out = lookup.out.data<float>(tile) + row * lookup.out.strides[0];
    return {lookup.table,          lookup.pooling, lookup.padding_id, {}, 0, {}, bags, nullptr, out,
            lookup.out.strides[1], false};
  }

  static void add_from_arguments(const Lookup& lookup, const Tile& tile, std::vector<Segment>& segments) {
    int64_t row = 0;
    for (const Piece* piece = tile.pieces; piece < tile.pieces + tile.piece_count; row += piece++->count) {
      const Argument& argument = piece->job->call->arguments.at(lookup.argument);
      const int64_t first = piece->first * lookup.bags, bags = piece->count * lookup.bags;
      expect(argument.offsets && first + bags <= argument.bags && (lookup.spans_rows || piece->count == 1),
             "the call does not fit the plan");
      Segment each = segment(lookup, tile, row, bags);
      const int64_t start = argument.offsets[first];
      each.ids = IntView{argument.data, argument.item_bytes == 8}.from(start);
      each.id_count = argument.offsets[first + bags] - start;
      if (argument.lengths.data) each.lengths = argument.lengths.from(first);
      if (lookup.weighted && argument.weights) each.weights = argument.weights + start;
      segments.push_back(each);
    }
  }

  // Returns false if computed lengths do not add up to the ids.
  bool add_from_views(const Lookup& lookup, const Tile& tile, std::vector<Segment>& segments) const {
    const int64_t rows = lookup.spans_rows ? tile.rows : 1, bags = rows * lookup.bags;
    const int64_t size = lookup.id_count / lookup.bags,
                  most = lookup.equal_lengths.empty() ? bags : kEqualBags;
    for (int64_t row = 0; row < tile.rows; row += rows) {
      for (int64_t first = 0; first < bags; first += most) {
        Segment each = segment(lookup, tile, row, std::min(most, bags - first));
        each.out += first * each.out_stride;
        each.ids = {lookup.ids.data<int64_t>(tile) + row * lookup.ids.strides[0] + first * size, true};
        each.id_count = lookup.ragged ? lookup.id_count : each.bag_count * size;
        if (lookup.weighted)
          each.weights = lookup.weights.data<float>(tile) + row * lookup.weights.strides[0] + first * size;
        if (!lookup.equal_lengths.empty()) each.lengths = {lookup.equal_lengths.data(), true};
        if (lookup.ragged) {
          each.lengths = {lookup.lengths.data<int64_t>(tile) + row * lookup.lengths.strides[0], true};
          bool all_ones;
          if (kernels_.sum_lengths(each.lengths, bags, each.id_count, &all_ones) != each.id_count)
            return false;
        }
        segments.push_back(each);
      }
    }
    return true;
  }

  std::vector<Lookup> lookups_;
  const BagKernels& kernels_ = bag_kernels_for(active_isa());
};

const StepKind lookups_kind("lookups", make_step<Lookups>);

}  // namespace
}  // namespace rb
