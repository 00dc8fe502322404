#include "base/isa.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>

#if defined(RB_BUILT_X86)
#include <cpuid.h>
#elif defined(RB_BUILT_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace rb {
namespace {

constexpr const char* kNames[] = {"scalar", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "neon", "neon_dot"};
constexpr int kUnset = -1;
std::atomic<int> active{kUnset};

#if defined(RB_BUILT_X86)

struct Registers {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Registers cpuid(unsigned leaf, unsigned subleaf) {
  Registers r;
  __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
  return r;
}

bool has_all(unsigned value, unsigned bits) { return (value & bits) == bits; }

std::vector<Isa> detect() {
  std::vector<Isa> found{Isa::kScalar};
  if (!has_all(cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return found;
  // XCR0 lists the registers that the OS saves. A CPU flag without it would fault.
  unsigned saved, unused;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6, kAvxVnni = 1u << 4;
  const Registers features = cpuid(7, 0);
  if (!has_all(saved, kYmmState) || !has_all(features.ebx, bit_AVX2)) return found;
#if defined(RB_EMULATED)
  return {Isa::kScalar, Isa::kAvx2, Isa::kAvx2Vnni, Isa::kAvx512, Isa::kAvx512Vnni};
#endif
  found.push_back(Isa::kAvx2);
  if (features.eax >= 1 && has_all(cpuid(7, 1).eax, kAvxVnni)) found.push_back(Isa::kAvx2Vnni);
  if (has_all(saved, kZmmState) &&
      has_all(features.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    found.push_back(Isa::kAvx512);
    if (has_all(features.ecx, bit_AVX512VNNI)) found.push_back(Isa::kAvx512Vnni);
  }
  return found;
}

#elif defined(RB_BUILT_ARM)

bool has_dot_product() {
#if defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__APPLE__)
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &value, &size, nullptr, 0) == 0 && value;
#else
  return false;
#endif
}

std::vector<Isa> detect() {
  if (has_dot_product()) return {Isa::kScalar, Isa::kNeon, Isa::kNeonDot};
  return {Isa::kScalar, Isa::kNeon};
}

#else

std::vector<Isa> detect() { return {Isa::kScalar}; }

#endif

// The build names those that its compiler does not know, with spaces between.
bool is_left_out(const std::string& name) {
  return std::string(" " RB_LEFT_OUT_ISAS " ").find(" " + name + " ") != std::string::npos;
}

std::vector<Isa> without_left_out(std::vector<Isa> isas) {
  const auto is_absent = [](Isa isa) { return is_left_out(isa_name(isa)); };
  isas.erase(std::remove_if(isas.begin(), isas.end(), is_absent), isas.end());
  return isas;
}

Isa supported_isa_named(const std::string& name) {
  std::string choices;
  for (Isa isa : supported_isas()) {
    if (name == isa_name(isa)) return isa;
    choices += (choices.empty() ? "" : ", ") + std::string(isa_name(isa));
  }
  const char* fault = "which is not the name of an ISA";
  for (const char* known : kNames) {
    if (name != known) continue;
    fault = is_left_out(name) ? "which the compiler that built ragbag does not know"
                              : "which this CPU lacks or its OS has not enabled";
  }
  std::string shown = name.substr(0, 60);
  for (char& c : shown) c = c >= ' ' && c <= '~' ? c : '?';
  throw Refusal("RAGBAG_ISA is \"" + shown + "\", " + fault + ". Unset it, or use one of: " + choices + ".");
}

}  // namespace

const char* isa_name(Isa isa) { return kNames[static_cast<int>(isa)]; }

const std::vector<Isa>& supported_isas() {
  static const std::vector<Isa> found = without_left_out(detect());
  return found;
}

Isa active_isa() {
  if (active.load(std::memory_order_relaxed) == kUnset) {
    const char* asked = std::getenv("RAGBAG_ISA");
    set_active_isa(asked && *asked ? asked : isa_name(supported_isas().back()));
  }
  return static_cast<Isa>(active.load(std::memory_order_relaxed));
}

void set_active_isa(const std::string& name) { active.store(static_cast<int>(supported_isa_named(name))); }

}  // namespace rb
