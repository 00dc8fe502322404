// Prints the most multiply-adds a second, in billions, that one core does from registers: fp32, then int8.
// It is built with -march=native, as a measure of the machine. The loops are assembly so that all of them
// run.
#include <chrono>
#include <cstdio>

#define TWELVE(op) op(4) op(5) op(6) op(7) op(8) op(9) op(10) op(11) op(12) op(13) op(14) op(15)

#if defined(__x86_64__)
#if defined(__AVX512BW__)
#define V "%%zmm"
constexpr int kLanes = 16;
#else
#define V "%%ymm"
constexpr int kLanes = 8;
#endif
#define CLEAR "vzeroall\n"
#define CLOBBER(n) , "xmm" #n
#define FP32(n) "vfmadd231ps " V "0, " V "1, " V #n "\n"
#if defined(__AVX512VNNI__)
#define INT8(n) "vpdpbusd " V "0, " V "1, " V #n "\n"
#elif defined(__AVXVNNI__)
#define INT8(n) "%{vex%} vpdpbusd " V "0, " V "1, " V #n "\n"
#else
#define INT8(n) \
  "vpmaddubsw " V "0, " V "1, " V "3\n vpmaddwd " V "2, " V "3, " V "3\n vpaddd " V "3, " V #n ", " V #n "\n"
#endif
#else
constexpr int kLanes = 4;
#define CLEAR "movi v0.4s, 0\n movi v1.4s, 0\n"
#define CLOBBER(n) , "v" #n
#define FP32(n) "fmla v" #n ".4s, v0.4s, v1.4s\n"
#if defined(__ARM_FEATURE_DOTPROD)
#define INT8(n) "sdot v" #n ".4s, v0.16b, v1.16b\n"
#else
#define INT8(n) "smull v3.8h, v0.8b, v1.8b\n smlal2 v3.8h, v0.16b, v1.16b\n sadalp v" #n ".4s, v3.8h\n"
#endif
#endif

#define RUN(code) \
  __asm__ volatile(code : : : "memory" CLOBBER(0) CLOBBER(1) CLOBBER(2) CLOBBER(3) TWELVE(CLOBBER))

template <class Body>
double best_rate(int per_lane, const Body& body) {
  constexpr int kRepeats = 200000;
  double best = 0;
  for (int round = 0; round < 50; ++round) {
    const auto start = std::chrono::steady_clock::now();
    RUN(CLEAR);
    for (int i = 0; i < kRepeats; ++i) body();
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    const double rate = 12.0 * kRepeats * kLanes * per_lane / taken.count();
    if (rate > best) best = rate;
  }
  return best;
}

int main() {
  std::printf("%f ", best_rate(1, [] { RUN(TWELVE(FP32)); }));
  std::printf("%f\n", best_rate(4, [] { RUN(TWELVE(INT8)); }));
}
