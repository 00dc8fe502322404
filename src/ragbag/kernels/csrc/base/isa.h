// Which instruction sets this CPU has, and the choice among kernels compiled for each.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace rb {

// Reaches Python as ragbag.InvalidRequest.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class Isa { kScalar, kAvx2, kAvx2Vnni, kAvx512, kAvx512Vnni, kNeon, kNeonDot };

const char* isa_name(Isa isa);
// What the CPU has and the OS has enabled, slowest first.
const std::vector<Isa>& supported_isas();
// The best supported ISA, or the one in RAGBAG_ISA. Throws Refusal if that is unknown or unsupported.
Isa active_isa();
void set_active_isa(const std::string& name);

}  // namespace rb

// Each x.simd.cpp or x.dot.cpp ends with `extern const Type name = {...}` in namespace rb::RB_ISA. Portable
// code uses one of these macros, in namespace rb, to define `const Type& name_for(Isa)`.
#define RB_KERNELS_CASE(isa, space, name) \
  case Isa::isa:                          \
    return space::name;
#define RB_KERNELS_EXTERN(space, Type, name) \
  namespace space {                          \
  extern const Type name;                    \
  }

#if defined(RB_BUILT_X86)
#define RB_KERNELS_CASES(name, vnni256, vnni512, dot) \
  RB_KERNELS_CASE(kAvx2, avx2, name)                  \
  RB_KERNELS_CASE(kAvx2Vnni, vnni256, name)           \
  RB_KERNELS_CASE(kAvx512, avx512, name)              \
  RB_KERNELS_CASE(kAvx512Vnni, vnni512, name)
#elif defined(RB_BUILT_ARM)
#define RB_KERNELS_CASES(name, vnni256, vnni512, dot) \
  RB_KERNELS_CASE(kNeon, neon, name)                  \
  RB_KERNELS_CASE(kNeonDot, dot, name)
#else
#define RB_KERNELS_CASES(name, vnni256, vnni512, dot)
#endif

#define RB_DISPATCH(Type, name, vnni256, vnni512, dot) \
  RB_KERNELS_EXTERN(scalar, Type, name)                \
  RB_KERNELS_EXTERN(avx2, Type, name)                  \
  RB_KERNELS_EXTERN(avx512, Type, name)                \
  RB_KERNELS_EXTERN(neon, Type, name)                  \
  RB_KERNELS_EXTERN(vnni256, Type, name)               \
  RB_KERNELS_EXTERN(vnni512, Type, name)               \
  RB_KERNELS_EXTERN(dot, Type, name)                   \
  inline const Type& name##_for(Isa isa) {             \
    switch (isa) {                                     \
      RB_KERNELS_CASES(name, vnni256, vnni512, dot)    \
      default:                                         \
        return scalar::name;                           \
    }                                                  \
  }

#define RB_DISPATCH_SIMD(Type, name) RB_DISPATCH(Type, name, avx2, avx512, neon)
#define RB_DISPATCH_DOT(Type, name) RB_DISPATCH(Type, name, avx2_vnni, avx512_vnni, neon_dot)
