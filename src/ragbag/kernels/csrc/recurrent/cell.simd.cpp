// A recurrent layer's float work: reading inputs, and the gates.
#include "recurrent/kernels.h"
#include "simd/math.h"
#include "simd/rows.h"

namespace rb::RB_ISA {
namespace {

bool read_row(const TableView& table, int64_t row, float limit, float* out) {
  decode_row(table, row, out);
  constexpr unsigned kAll = (1u << kLanes) - 1;
  unsigned within = kAll;
  int64_t i = 0;
  for (; i + kLanes <= table.dim; i += kLanes) within &= mask_bits(splat(limit) >= abs(load(out + i)));
  if (i < table.dim) within &= mask_bits(splat(limit) >= abs(load_first(out + i, int(table.dim - i))));
  if (RB_UNLIKELY(within != kAll)) __builtin_memset(out, 0, 4 * table.dim);
  return within == kAll;
}

// Three loops, because one would be a chain too long for the CPU to overlap with its next turn.
void update_lstm(float* gates, const float* /*recurrent*/, int64_t units, float* c, float* h) {
  float *input = gates, *forget = gates + units, *cell = gates + 2 * units, *output = gates + 3 * units;
  for (int64_t i = 0; i < units; i += kLanes) {
    const F32 input_gate = gate_divisor(load(input + i)), output_gate = gate_divisor(load(output + i));
    const F32 kept = load(c + i) / gate_divisor(load(forget + i));
    store(input + i, input_gate);
    store(output + i, output_gate);
    store(c + i, kept);
  }
  for (int64_t i = 0; i < units; i += kLanes)
    store(c + i, load(c + i) + tanh_over(load(cell + i), load(input + i)));
  for (int64_t i = 0; i < units; i += kLanes) store(h + i, tanh_over(load(c + i), load(output + i)));
}

void update_gru(float* gates, const float* recurrent, int64_t units, float* /*c*/, float* h) {
  float *reset = gates, *keep = gates + units, *candidate = gates + 2 * units;
  for (int64_t i = 0; i < units; i += kLanes) {
    const F32 reset_gate = gate_divisor(load(reset + i) + load(recurrent + i));
    store(keep + i, gate_divisor(load(keep + i) + load(recurrent + units + i)));
    store(candidate + i, load(candidate + i) + load(recurrent + 2 * units + i) / reset_gate);
  }
  for (int64_t i = 0; i < units; i += kLanes) {
    const F32 fresh = tanh(load(candidate + i));
    store(h + i, fresh + (load(h + i) - fresh) / load(keep + i));
  }
}

}  // namespace

extern const RecurrentKernels recurrent_kernels = {
    kLanes, read_row, {4, false, update_lstm}, {3, true, update_gru}};

}  // namespace rb::RB_ISA
