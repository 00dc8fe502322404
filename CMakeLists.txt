cmake_minimum_required(VERSION 3.20)
project(ragbag LANGUAGES CXX)

option(RAGBAG_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(RAGBAG_WERROR "Treat warnings as errors" OFF)
set(RAGBAG_SIMDE "" CACHE PATH "SIMDe's include folder: emulates AVX-512 and VNNI on AVX2, for tests")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# x.simd.cpp is compiled once for each vector width, x.dot.cpp once for each ISA, the rest once.
set(csrc "${CMAKE_CURRENT_SOURCE_DIR}/src/ragbag/kernels/csrc")
file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS "${csrc}/*.cpp")
set(simd_sources ${portable_sources})
set(dot_sources ${portable_sources})
list(FILTER simd_sources INCLUDE REGEX "\\.simd\\.cpp$")
list(FILTER dot_sources INCLUDE REGEX "\\.dot\\.cpp$")
list(FILTER portable_sources EXCLUDE REGEX "\\.(simd|dot)\\.cpp$")

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE "${csrc}")
# Contraction would fuse multiplies and adds on some ISAs only, and so change the bits.
target_compile_options(settings INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
if(RAGBAG_WERROR)
  target_compile_options(settings INTERFACE -Werror)
endif()
if(RAGBAG_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  target_compile_options(settings INTERFACE ${sanitizers} -fno-omit-frame-pointer -g1 -O1)
  target_link_options(settings INTERFACE ${sanitizers})
  set(keep_symbols NOSTRIP)
endif()
if(RAGBAG_SIMDE)
  target_compile_definitions(settings INTERFACE RB_EMULATED=1)
  target_include_directories(settings SYSTEM INTERFACE "${RAGBAG_SIMDE}")
endif()

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${keep_symbols} ${portable_sources})
target_link_libraries(_native PRIVATE settings Threads::Threads)

# PROBE is a function with one of the ISA's instructions. A compiler can know a flag whose instructions its
# assembler does not, so the flag alone proves nothing.
function(add_isa name)
  cmake_parse_arguments(PARSE_ARGV 1 isa "" "PROBE" "DEFINES;FLAGS;SOURCES")
  if(DEFINED isa_PROBE AND NOT RAGBAG_SIMDE)
    list(JOIN isa_FLAGS " " CMAKE_REQUIRED_FLAGS)
    check_cxx_source_compiles("#include <${intrinsics}>\n${isa_PROBE}\nint main() {}" builds_${name})
    if(NOT builds_${name})
      message(WARNING "This compiler or its assembler does not know ${name}, so those kernels are left out.")
      set(left_out ${left_out} ${name} PARENT_SCOPE)
      # The dispatch tables name every ISA's namespace. This one is never chosen, so scalar fills its place.
      target_compile_definitions(_native PRIVATE ${name}=scalar)
      return()
    endif()
  endif()
  add_library(${name} OBJECT ${isa_SOURCES})
  target_link_libraries(${name} PRIVATE settings)
  target_compile_definitions(${name} PRIVATE RB_ISA=${name} ${isa_DEFINES})
  # Kernels throw nothing, and with exceptions on, GCC 12 crashes on some of them under SIMDe.
  target_compile_options(${name} PRIVATE -fno-exceptions ${isa_FLAGS})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_isa(scalar DEFINES RB_SCALAR SOURCES ${simd_sources} ${dot_sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(intrinsics immintrin.h)
  set(avx2 -mavx2 -mfma -mf16c)
  if(NOT RAGBAG_SIMDE)
    set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    set(vnni256 -mavxvnni)
    set(vnni512 -mavx512vnni)
  endif()
  add_isa(avx2 DEFINES RB_AVX2 FLAGS ${avx2} SOURCES ${simd_sources} ${dot_sources})
  add_isa(avx2_vnni DEFINES RB_AVX2 RB_VNNI FLAGS ${avx2} ${vnni256} SOURCES ${dot_sources}
          PROBE "__m256i f(__m256i x) { return _mm256_dpbusd_avx_epi32(x, x, x); }")
  add_isa(avx512 DEFINES RB_AVX512 FLAGS ${avx2} ${avx512} SOURCES ${simd_sources} ${dot_sources}
          PROBE "__m512i f(__m512i x) { return _mm512_maddubs_epi16(x, x); }")
  add_isa(avx512_vnni DEFINES RB_AVX512 RB_VNNI FLAGS ${avx2} ${avx512} ${vnni512} SOURCES ${dot_sources}
          PROBE "__m512i f(__m512i x) { return _mm512_dpbusd_epi32(x, x, x); }")
  target_compile_definitions(_native PRIVATE RB_BUILT_X86)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(intrinsics arm_neon.h)
  add_isa(neon DEFINES RB_NEON SOURCES ${simd_sources} ${dot_sources})
  add_isa(neon_dot DEFINES RB_NEON RB_NEON_DOT FLAGS -march=armv8.2-a+dotprod SOURCES ${dot_sources}
          PROBE "int32x4_t f(int32x4_t sum, int8x16_t x) { return vdotq_s32(sum, x, x); }")
  target_compile_definitions(_native PRIVATE RB_BUILT_ARM)
endif()
list(JOIN left_out " " left_out)
set_source_files_properties("${csrc}/base/isa.cpp" "${csrc}/base/module.cpp"
                            PROPERTIES COMPILE_DEFINITIONS "RB_LEFT_OUT_ISAS=\"${left_out}\"")

install(TARGETS _native LIBRARY DESTINATION ragbag/kernels)
# For those who generate a client in another language.
install(DIRECTORY protos DESTINATION ragbag FILES_MATCHING PATTERN "*.proto")
