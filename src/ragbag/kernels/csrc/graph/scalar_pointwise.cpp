// libm differs between machines, so only its exact functions are used. The rest are series in double.
#include "graph/scalar_pointwise.h"

#include <cmath>
#include <limits>

namespace rb {
namespace {

constexpr double kLn2 = 0.6931471805599453, kHalfPi = 1.5707963267948966, kHalfPiRest = 6.123233995736766e-17;
constexpr double kInfinity = std::numeric_limits<double>::infinity(),
                 kNan = std::numeric_limits<double>::quiet_NaN();

// For |x| <= 0.21.
double atanh_of(double x) {
  double sum = 0;
  for (int n = 21; n > 0; n -= 2) sum = 1.0 / n + x * x * sum;
  return x * sum;
}

double log_of(double x) {
  if (x == 0 || x == kInfinity) return x == 0 ? -kInfinity : x;
  int exponent;
  double m = std::frexp(x, &exponent);
  if (m < 0.75) m *= 2, --exponent;
  return exponent * kLn2 + 2 * atanh_of((m - 1) / (m + 1));
}

double exp_of(double x) {
  if (std::fabs(x) > 200) return x < 0 ? 0 : kInfinity;
  const double n = std::nearbyint(x / kLn2), rest = x - n * kLn2;
  double sum = 1;
  for (int i = 13; i > 0; --i) sum = 1 + sum * (rest * (1.0 / i));
  return std::ldexp(sum, int(n));
}

float power(float base, float exponent) {
  if (exponent == 0 || base == 1 || (base == -1 && std::isinf(exponent))) return 1;
  const bool is_whole = std::trunc(exponent) == exponent;
  if (std::isnan(base) || std::isnan(exponent) || (base < 0 && std::isfinite(base) && !is_whole)) return kNan;
  const double size = exp_of(exponent * log_of(std::fabs(base)));
  return float(std::signbit(base) && std::fabs(std::fmod(exponent, 2.0f)) == 1 ? -size : size);
}

template <class Out, class In, class Function>
bool over(void* out, const void* a, const void* b, int64_t count, const Function& function) {
  for (int64_t i = 0; i < count; ++i)
    static_cast<Out*>(out)[i] = Out(function(static_cast<const In*>(a)[i], static_cast<const In*>(b)[i]));
  return true;
}

template <bool kRemainder>
bool divide(void* out, const void* a, const void* b, const void*, int64_t count) {
  bool divides = true;
  over<int64_t, int64_t>(out, a, b, count, [&](int64_t x, int64_t y) -> int64_t {
    divides &= y != 0;
    // The lowest integer over -1 traps.
    if (y == 0 || y == -1) return kRemainder ? 0 : int64_t(0 - uint64_t(x));
    return kRemainder ? x % y : x / y;
  });
  return divides;
}

bool choose(void* out, const void* a, const void* b, const void* c, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    static_cast<int64_t*>(out)[i] =
        static_cast<const int64_t*>(static_cast<const float*>(a)[i] > 0 ? b : c)[i];
  return true;
}

}  // namespace

float wide_sine(double x, int quarter_turns) {
  if (!std::isfinite(x)) return kNan;
  // Past this, neighbouring floats lie millions of turns apart.
  if (std::fabs(x) > 0x1p50) x = std::fmod(x, 4 * kHalfPi);
  const double n = std::nearbyint(x / kHalfPi), rest = std::fma(-n, kHalfPi, x) - n * kHalfPiRest;
  const int quadrant = int((int64_t(n) + quarter_turns) & 3);
  double sum = 1;
  for (int i = 13 - quadrant % 2; i > 1; i -= 2) sum = 1 - sum * (rest * rest / (i * (i - 1)));
  return float((quadrant % 2 ? sum : sum * rest) * (quadrant < 2 ? 1 : -1));
}

#define RB_FUNCTION(name, Out, In, expression)                                                       \
  {name, [](void* out, const void* x, const void* y, const void*, int64_t count) {                   \
     return over<Out, In>(out, x, y, count, [](In a, [[maybe_unused]] In b) { return expression; }); \
   }}
#define RB_FLOAT(name, expression) RB_FUNCTION(name ":float32", float, float, expression)
#define RB_SIGNED(name, Out, expression) RB_FUNCTION(name ":int64", Out, int64_t, expression)
// Unsigned arithmetic wraps.
#define RB_WRAPPING(name, expression) RB_FUNCTION(name ":int64", uint64_t, uint64_t, expression)

const NamedPointwise kScalarPointwise[] = {
    RB_FLOAT("floor", std::floor(a)),
    RB_FLOAT("round", std::nearbyint(a)),
    RB_FLOAT("trunc", std::trunc(a)),
    RB_FLOAT("fmod", std::fmod(a, b)),
    RB_FLOAT("pow", power(a, b)),
    RB_FUNCTION("int64:float32", int64_t, float, std::fabs(a) < 0x1p63f ? int64_t(a) : INT64_MIN),
    RB_WRAPPING("neg", 0 - a),
    RB_WRAPPING("abs", a >> 63 ? 0 - a : a),
    RB_WRAPPING("add", a + b),
    RB_WRAPPING("sub", a - b),
    RB_WRAPPING("mul", (a * b)),
    RB_WRAPPING("and", (a & b)),
    RB_WRAPPING("or", a | b),
    RB_WRAPPING("xor", a ^ b),
    RB_WRAPPING("shift_left", b < 64 ? a << b : 0),
    RB_SIGNED("shift_right", int64_t, a >> (uint64_t(b) < 64 ? b : 63)),
    RB_SIGNED("maximum", int64_t, larger(a, b)),
    RB_SIGNED("minimum", int64_t, lesser(a, b)),
    RB_SIGNED("eq", float, a == b),
    RB_SIGNED("ne", float, a != b),
    RB_SIGNED("lt", float, a < b),
    RB_SIGNED("le", float, a <= b),
    RB_SIGNED("bool", float, a != 0),
    RB_SIGNED("float32", float, a),
    {"div:int64", divide<false>},
    {"fmod:int64", divide<true>},
    {"where:int64", choose},
    {nullptr, nullptr},
};

}  // namespace rb
