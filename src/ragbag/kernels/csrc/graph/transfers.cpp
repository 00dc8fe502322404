// How values enter and leave a tile's buffers. Within a row, each of these views is dense.
#include <cstring>
#include <limits>

#include "graph/step.h"

namespace rb {
namespace {

template <class To, class From, class Convert>
void convert_rows(void* to, int64_t to_stride, const void* from, int64_t from_stride, int64_t rows,
                  int64_t width, const Convert& convert) {
  if (to_stride == width && from_stride == width) width *= rows, rows = 1;
  for (int64_t r = 0; r < rows; ++r) {
    To* __restrict out = static_cast<To*>(to) + r * to_stride;
    const From* __restrict in = static_cast<const From*>(from) + r * from_stride;
    for (int64_t i = 0; i < width; ++i) out[i] = convert(in[i]);
  }
}

constexpr auto kSame = [](auto value) { return value; };

enum class Part { kValues, kLengths, kWeights };

class Input : public Step {
 public:
  explicit Input(const StepSpec& spec)
      : view_(spec.views.at(0)),
        width_(view_.values_in_row()),
        argument_(spec.numbers.at(0)),
        part_(Part(spec.numbers.at(1))) {
    expect(view_.is_dense(), "an input's view is not dense");
  }

  void run(Tile& tile) const override {
    char* out = view_.data(tile);
    const int64_t stride = view_.strides[0];
    for (const Piece* piece = tile.pieces; piece < tile.pieces + tile.piece_count; ++piece) {
      const Argument& argument = piece->job->call->arguments.at(argument_);
      const int64_t rows = piece->count, item_bytes = part_ == Part::kWeights ? 4 : argument.item_bytes;
      expect((piece->first + rows) * width_ <= (part_ == Part::kLengths ? argument.bags : argument.count),
             "the call does not fit the plan");
      const void* data = part_ == Part::kWeights ? argument.weights : argument.data;
      const char* in = static_cast<const char*>(data) + piece->first * width_ * item_bytes;
      if (part_ == Part::kLengths) {
        const int64_t* offsets = argument.offsets + piece->first * width_;
        for (int64_t i = 0; i < rows * width_; ++i)
          reinterpret_cast<int64_t*>(out)[i / width_ * stride + i % width_] = offsets[i + 1] - offsets[i];
      } else if (view_.item_bytes == 8) {
        item_bytes == 8 ? convert_rows<int64_t, int64_t>(out, stride, in, width_, rows, width_, kSame)
                        : convert_rows<int64_t, int32_t>(out, stride, in, width_, rows, width_, kSame);
      } else if (item_bytes == 1) {
        convert_rows<float, uint8_t>(out, stride, in, width_, rows, width_,
                                     [](uint8_t value) { return float(value != 0); });
      } else {
        convert_rows<float, float>(out, stride, in, width_, rows, width_, kSame);
      }
      out += rows * stride * view_.item_bytes;
    }
  }

 private:
  View view_;
  int64_t width_, argument_;
  Part part_;
};

class Output : public Step {
 public:
  explicit Output(const StepSpec& spec)
      : view_(spec.views.at(0)),
        width_(view_.values_in_row()),
        result_(spec.numbers.at(0)),
        is_bool_(spec.numbers.at(1)) {
    expect(view_.is_dense(), "an output's view is not dense");
  }

  void run(Tile& tile) const override {
    const char* in = view_.data(tile);
    const int64_t stride = view_.strides[0], row_bytes = width_ * (is_bool_ ? 1 : view_.item_bytes);
    for (const Piece* piece = tile.pieces; piece < tile.pieces + tile.piece_count; ++piece) {
      const Result& result = piece->job->results.at(result_);
      const int64_t rows = piece->count;
      expect((piece->first + rows) * row_bytes <= result.bytes, "the result does not fit the plan");
      char* out = result.data + piece->first * row_bytes;
      if (view_.item_bytes == 8) {
        convert_rows<int64_t, int64_t>(out, width_, in, stride, rows, width_, kSame);
      } else if (is_bool_) {
        convert_rows<uint8_t, float>(out, width_, in, stride, rows, width_,
                                     [](float value) { return value != 0; });
      } else {
        // CPUs differ in the bits of the NaNs that they make.
        convert_rows<float, float>(out, width_, in, stride, rows, width_, [](float value) {
          return value == value ? value : std::numeric_limits<float>::quiet_NaN();
        });
      }
      in += rows * stride * view_.item_bytes;
    }
  }

 private:
  View view_;
  int64_t width_, result_;
  bool is_bool_;
};

// Whole numbers in order, from a given one.
class Count : public Step {
 public:
  explicit Count(const StepSpec& spec) : view_(spec.views.at(0)), first_(spec.numbers.at(0)) {
    expect(view_.is_dense() && view_.item_bytes == 8 && view_.strides[0] == 0, "a count's view does not fit");
  }

  void run(Tile& tile) const override {
    for (int64_t i = 0, count = view_.values_in_row(); i < count; ++i)
      view_.data<int64_t>(tile)[i] = first_ + i;
  }

 private:
  View view_;
  int64_t first_;
};

const StepKind count_kind("count", make_step<Count>), input_kind("input", make_step<Input>),
    output_kind("output", make_step<Output>);

}  // namespace
}  // namespace rb
