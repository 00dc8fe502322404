// The elementwise functions that run on vectors. scalar_pointwise.cpp has the rest.
#include "graph/kernels.h"
#include "graph/scalar_pointwise.h"
#include "simd/trigonometry.h"

namespace rb::RB_ISA {
namespace {

template <F32 (*kFunction)(F32, F32, F32)>
bool over(void* result, const void* first, const void* second, const void* third, int64_t count) {
  float* out = static_cast<float*>(result);
  const float *a = static_cast<const float*>(first), *b = static_cast<const float*>(second),
              *c = static_cast<const float*>(third);
  const auto at = [&](int64_t i) __attribute__((always_inline)) {
    return kFunction(load(a + i), load(b + i), load(c + i));
  };
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    F32 results[4];
    RB_UNROLL for (int v = 0; v < 4; ++v) results[v] = at(i + v * kLanes);
    RB_UNROLL for (int v = 0; v < 4; ++v) store(out + i + v * kLanes, results[v]);
  }
  for (; i < count; i += kLanes) store_first(out + i, at(i), int(lesser<int64_t>(count - i, kLanes)));
  return true;
}

RB_INLINE F32 truth(Mask holds) { return select(holds, splat(1), splat(0)); }
RB_INLINE F32 equal(F32 a, F32 b) { return select(a >= b, truth(b >= a), splat(0)); }
RB_INLINE F32 unless_nan(F32 a, F32 otherwise) { return select(a >= a, otherwise, a); }

template <int kQuarterTurns>
RB_INLINE F32 any_sine(F32 a) {
  const unsigned too_wide = mask_bits(abs(a) > splat(kMaxAngle));
  if (!too_wide) return sine<kQuarterTurns>(a);
  float angles[kLanes], results[kLanes];
  store(angles, a);
  store(results, sine<kQuarterTurns>(a));
  for (int i = 0; i < kLanes; ++i)
    if (too_wide >> i & 1) results[i] = wide_sine(angles[i], kQuarterTurns);
  return load(results);
}

#define RB_FUNCTIONS(X)                \
  X(neg, a* splat(-1))                 \
  X(abs, abs(a))                       \
  X(relu, max(splat(0), a))            \
  X(sqrt, sqrt(a))                     \
  X(exp, exp(a))                       \
  X(expm1, expm1(a))                   \
  X(log, log(a))                       \
  X(log1p, log1p(a))                   \
  X(tanh, tanh(a))                     \
  X(sigmoid, sigmoid(a))               \
  X(erf, erf(a))                       \
  X(sin, any_sine<0>(a))               \
  X(cos, any_sine<1>(a))               \
  X(atan, atan(a))                     \
  X(add, a + b)                        \
  X(sub, a - b)                        \
  X(mul, (a * b))                      \
  X(div, a / b)                        \
  X(mul_add, fma(a, b, c))             \
  X(add_mul, (a + b) * c)              \
  X(sub_mul, (a - b) * c)              \
  X(mul_mul, (a * b) * c)              \
  X(maximum, unless_nan(a, max(a, b))) \
  X(minimum, unless_nan(a, min(a, b))) \
  X(eq, equal(a, b))                   \
  X(ne, splat(1) - equal(a, b))        \
  X(lt, truth(b > a))                  \
  X(le, truth(b >= a))                 \
  X(where, select(a > splat(0), b, c)) \
  X(bool, splat(1) - equal(a, splat(0)))

#define RB_DEFINE(name, expression) \
  RB_INLINE F32 apply_##name(F32 a, [[maybe_unused]] F32 b, [[maybe_unused]] F32 c) { return expression; }
#define RB_LIST(name, expression) {#name ":float32", over<apply_##name>},

RB_FUNCTIONS(RB_DEFINE)
constexpr NamedPointwise kFunctions[] = {RB_FUNCTIONS(RB_LIST){nullptr, nullptr}};

}  // namespace

extern const PointwiseKernels pointwise_kernels = {kFunctions};

}  // namespace rb::RB_ISA
