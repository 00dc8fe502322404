// group_index_select and group_index_add: many arrays in one call, grouped by the kernel that their width
// takes.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>
#include <vector>

#include "base/isa.h"
#include "base/thread_pool.h"
#include "gather/kernels.h"
#include "gather/machine.h"
#include "gather/operand.h"

namespace rb {

RB_DISPATCH_SIMD(GroupKernels, group_kernels)

namespace {

constexpr int64_t kBytesPerTask = 128 << 10;
constexpr double kInstructionsPerRow = 25;

struct Task {
  RowKernel kernel;
  RowMoves moves;
  // For an addition, the rows that the result starts from.
  const uint8_t* initial = nullptr;
  int64_t initial_stride = 0;

  void split_into(std::vector<Task>& tasks) const {
    // An addition stays whole, so that repeated ids add up in their order.
    if (initial) return tasks.push_back(*this);
    const int64_t step = kBytesPerTask / larger(moves.row_bytes, kCacheLine) + 1;
    for (int64_t first = 0; first < moves.count; first += step) {
      RowMoves& piece = tasks.emplace_back(*this).moves;
      piece.out += first * moves.row_bytes;
      piece.ids = moves.ids.from(first);
      piece.count = lesser(step, moves.count - first);
    }
  }

  bool run() const {
    const int64_t bytes = moves.row_bytes;
    if (initial && initial_stride == bytes) {
      std::memcpy(moves.out, initial, moves.rows * bytes);
    } else if (initial) {
      for (int64_t i = 0; i < moves.rows; ++i)
        std::memcpy(moves.out + i * bytes, initial + i * initial_stride, bytes);
    }
    return kernel(moves);
  }
};

// Rows of no bytes have nothing to move, but their ids must still be rows.
bool only_check_ids(const RowMoves& moves) {
  for (int64_t i = 0; i < moves.count; ++i) {
    if (moves.ids[i] < 0 || moves.ids[i] >= moves.rows) return false;
  }
  return true;
}

// The bytes in a row, or -1 unless each row is contiguous.
int64_t contiguous_row_bytes(const Operand& array) {
  if (!array.is_open() || array.ndim < 1) return -1;
  int64_t bytes = array.item_bytes;
  bool contiguous = true;
  for (int axis = array.ndim; axis-- > 1; bytes *= array.shape[axis]) {
    contiguous &= array.shape[axis] == 1 || array.strides[axis] == bytes;
  }
  return contiguous || bytes == 0 || array.shape[0] == 0 ? bytes : -1;
}

std::optional<Addend> addend_of(const Operand& array) {
  using Kind = Operand::Kind;
  const int bytes = array.item_bytes / (array.kind == Kind::Complex ? 2 : 1);
  if (array.kind == Kind::Int || array.kind == Kind::UInt) return static_cast<Addend>(__builtin_ctz(bytes));
  if (array.kind != Kind::Float && array.kind != Kind::Complex) return std::nullopt;
  // Python widens the shorter floats.
  if (bytes != 4 && bytes != 8) return std::nullopt;
  return bytes == 4 ? Addend::kFloat : Addend::kDouble;
}

class Group {
 public:
  explicit Group(size_t size) { members_.reserve(size); }

  // These return false for arguments that Python must convert or refuse.
  bool add_selection(nb::handle array_object, nb::handle index_object) {
    const Operand array(array_object), index(index_object);
    const std::optional<RowMoves> moves = moves_for(array, index);
    if (!moves) return false;
    add_member(array, moves->count,
               {moves->row_bytes ? kernels_.select_for(moves->row_bytes) : only_check_ids, *moves});
    return true;
  }

  bool add_addition(nb::handle array_object, nb::handle index_object, nb::handle update_object) {
    const Operand array(array_object), index(index_object), update(update_object);
    std::optional<RowMoves> moves = moves_for(array, index);
    if (!moves || contiguous_row_bytes(update) < 0 || update.kind != array.kind ||
        update.item_bytes != array.item_bytes || update.shape[0] != moves->count ||
        !std::equal(array.shape + 1, array.shape + array.ndim, update.shape + 1,
                    update.shape + update.ndim)) {
      return false;
    }
    const std::optional<Addend> addend = addend_of(array);
    if (!addend) return false;
    moves->from = update.data;
    moves->from_stride = update.strides[0];
    const int64_t bytes = moves->row_bytes;
    add_member(array, moves->rows,
               bytes ? Task{kernels_.add_for(bytes, *addend), *moves, array.data, array.strides[0]}
                     : Task{only_check_ids, *moves});
    traffic_ += 2.0 * moves->rows * bytes;
    return true;
  }

  // The results, or None for an id out of range.
  nb::object run(const Machine& machine, nb::handle thread_limit) {
    // One block for all. Freeing many would shrink the heap, and the next call would fault its pages in
    // again.
    uint8_t* memory;
    const nb::object block = allocate(result_bytes_, &memory);
    for (Member& member : members_) member.task.moves.out = memory + static_cast<int64_t>(member.offset);
    const int threads = machine.threads(machine.seconds(ids_ * kInstructionsPerRow, traffic_), thread_limit);
    if (!run_tasks_by_width(threads)) return nb::none();
    nb::list results;
    for (const Member& member : members_) {
      results.append(member.type.wrap(block, member.task.moves.out, member.axes, &shapes_[member.shape_at]));
    }
    return results;
  }

 private:
  struct Member {
    Task task;
    ArrayType type;
    int axes;
    size_t shape_at;
    double offset;
  };

  std::optional<RowMoves> moves_for(const Operand& array, const Operand& index) {
    const int64_t bytes = contiguous_row_bytes(array), count = index.shape[0];
    if (bytes < 0 || !index.is_index() || index.ndim > 1 ||
        (count > 1 && index.strides[0] != index.item_bytes)) {
      return std::nullopt;
    }
    ids_ += count;
    traffic_ += count * (2.0 * bytes + kCacheLine);
    const IntView ids{index.data, index.item_bytes == 8};
    return RowMoves{array.data, array.strides[0], nullptr, ids, count, array.shape[0], bytes};
  }

  void add_member(const Operand& array, int64_t result_rows, const Task& task) {
    members_.push_back({task, array, array.ndim, shapes_.size(), result_bytes_});
    shapes_.push_back(result_rows);
    shapes_.insert(shapes_.end(), array.shape + 1, array.shape + array.ndim);
    result_bytes_ +=
        std::ceil(static_cast<double>(result_rows) * task.moves.row_bytes / kCacheLine) * kCacheLine;
  }

  bool run_tasks_by_width(int threads) const {
    Interruptible released;
    std::vector<Task> tasks;
    tasks.reserve(members_.size());
    for (const Member& member : members_) member.task.split_into(tasks);
    // Widest first, so that the short tasks fill the threads' last gaps.
    std::stable_sort(tasks.begin(), tasks.end(),
                     [](const Task& a, const Task& b) { return a.moves.row_bytes > b.moves.row_bytes; });
    std::atomic<bool> failed{false};
    parallel_for(tasks.size(), threads, [&](int64_t i) {
      if (!tasks[i].run()) failed = true;
    });
    return !failed;
  }

  const GroupKernels& kernels_ = group_kernels_for(active_isa());
  std::vector<Member> members_;
  std::vector<int64_t> shapes_;
  double ids_ = 0, traffic_ = 0, result_bytes_ = 0;
};

// Tuples, since a list could drop an array while it is in use.
nb::object select_rows(nb::tuple arrays, nb::tuple indices, const Machine& machine, nb::handle threads) {
  require(indices.size() == arrays.size(), "expected one index an array");
  Group group(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!group.add_selection(arrays[i], indices[i])) return nb::none();
  }
  return group.run(machine, threads);
}

nb::object add_rows(nb::tuple arrays, nb::tuple indices, nb::tuple updates, const Machine& machine,
                    nb::handle threads) {
  require(indices.size() == arrays.size() && updates.size() == arrays.size(),
          "expected one index and update an array");
  Group group(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!group.add_addition(arrays[i], indices[i], updates[i])) return nb::none();
  }
  return group.run(machine, threads);
}

const Binding binding([](nb::module_& m) {
  m.def("group_index_select", select_rows, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  m.def("group_index_add", add_rows, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
});

}  // namespace
}  // namespace rb
