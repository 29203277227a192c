#include "runtime/cpu_info.h"

#include <fstream>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "base/message.h"

namespace onepass {
namespace {

constexpr Features feature_if(bool present, Features feature) { return present ? feature : 0; }

#if defined(__x86_64__)

/// Zeros, for a leaf that the processor lacks.
struct Cpuid {
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }

  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

/// The builtin also checks that the operating system saves the registers.
Features detect_features() {
  constexpr unsigned kAvxVnniBit = 1U << 4U;
  constexpr unsigned kTileAndInt8Bits = 3U << 24U;
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
                    (Cpuid(1).ecx & bit_F16C) != 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512cd") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw");
  return feature::kSse2 | feature_if(avx2, feature::kAvx2) | feature_if(avx512, feature::kAvx512) |
         feature_if((Cpuid(7, 1).eax & kAvxVnniBit) != 0, feature::kAvxVnni) |
         feature_if(__builtin_cpu_supports("avx512vnni"), feature::kAvx512Vnni) |
         feature_if(__builtin_cpu_supports("avx512bf16"), feature::kAvx512Bf16) |
         feature_if((Cpuid(7).edx & kTileAndInt8Bits) == kTileAndInt8Bits, feature::kAmxInt8);
}

#elif defined(__linux__)

Features detect_features() {
  // Linux's own numbers, which older headers lack.
  constexpr unsigned kDotBit = 1U << 20U;   // HWCAP_ASIMDDP
  constexpr unsigned kSveBit = 1U << 22U;   // HWCAP_SVE
  constexpr unsigned kI8mmBit = 1U << 13U;  // HWCAP2_I8MM
  constexpr int kGetVectorLength = 51;      // PR_SVE_GET_VL
  constexpr int kLengthBits = 0xFFFF;       // PR_SVE_VL_LEN_MASK
  const auto hardware = getauxval(AT_HWCAP);
  // A vector must divide a panel of packed weights.
  const int bytes = (hardware & kSveBit) != 0 ? prctl(kGetVectorLength) & kLengthBits : 0;
  return feature::kNeon | feature_if((hardware & kDotBit) != 0, feature::kNeonDot) |
         feature_if(bytes == 16 || bytes == 32 || bytes == 64, feature::kSve) |
         feature_if((getauxval(AT_HWCAP2) & kI8mmBit) != 0, feature::kI8mm);
}

#else

Features detect_features() { return feature_if(true, feature::kNeon); }

#endif

CacheSizes& known_cache_sizes() {
  static CacheSizes sizes = [] {
    // Typical sizes stand in where the system does not tell.
    CacheSizes found{.l1 = 32 << 10, .l2 = 512 << 10, .l3 = 32 << 20};
    // Not sysconf, which on AMD processors adds up the caches of the whole socket.
    for (int index = 0; index < 4; ++index) {
      const std::string folder = join("/sys/devices/system/cpu/cpu0/cache/index", index, "/");
      int level = 0;
      std::string type;
      std::int64_t kibibytes = 0;
      std::ifstream(folder + "level") >> level;
      std::ifstream(folder + "type") >> type;
      std::ifstream(folder + "size") >> kibibytes;
      if (kibibytes <= 0 || type == "Instruction") continue;
      (level == 1 ? found.l1 : level == 2 ? found.l2 : found.l3) = kibibytes << 10;
    }
    return found;
  }();
  return sizes;
}

}  // namespace

Features cpu_features() {
  static const Features features = detect_features();
  return features;
}

bool may_use_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack
  constexpr int kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
#else
  return false;
#endif
}

const CacheSizes& cache_sizes() { return known_cache_sizes(); }

void assume_cache_sizes(const CacheSizes& sizes) { known_cache_sizes() = sizes; }

}  // namespace onepass
