#include "runtime/cpu_info.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#endif

#include "base/message.h"
#include "cpu/simd/dispatch.h"

namespace onepass {
namespace {

#if defined(__x86_64__)

constexpr std::array kTargets{Target::kSse2, Target::kAvx2, Target::kAvx512, Target::kAvx512Vnni};

bool has_f16c() {
  unsigned a = 0;
  unsigned b = 0;
  unsigned c = 0;
  unsigned d = 0;
  return __get_cpuid(1, &a, &b, &c, &d) != 0 && (c & bit_F16C) != 0;
}

/// Each list is what Highway's target of that name lets the compiler use. The builtin also checks
/// that the operating system saves the registers.
bool processor_runs(Target target) {
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") && has_f16c();
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni") &&
                    __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2") &&
                    __builtin_cpu_supports("avx512bitalg") && __builtin_cpu_supports("gfni") &&
                    __builtin_cpu_supports("avx512vpopcntdq") &&
                    __builtin_cpu_supports("vpclmulqdq");
  return target == Target::kSse2 || (target == Target::kAvx2 && avx2) ||
         (target == Target::kAvx512 && avx512) || vnni;
}

#else

constexpr std::array kTargets{Target::kNeon, Target::kNeonDot, Target::kSve};

bool processor_runs(Target target) {
#if defined(__linux__)
  const auto first = getauxval(AT_HWCAP);
  const auto second = getauxval(AT_HWCAP2);
  if (target == Target::kSve) {
    // A vector must divide a panel of packed weights.
    const int bytes = (first & HWCAP_SVE) != 0 ? prctl(PR_SVE_GET_VL) & PR_SVE_VL_LEN_MASK : 0;
    return bytes == 16 || bytes == 32 || bytes == 64;
  }
  if (target == Target::kNeonDot) {
    return (first & HWCAP_ASIMDDP) != 0 && (first & HWCAP_ASIMDHP) != 0 &&
           (first & HWCAP_AES) != 0 && (second & HWCAP2_BF16) != 0;
  }
#endif
  return target == Target::kNeon;
}

#endif

Target best_target(std::string_view cap) {
  if (cap.empty()) return supported_targets().back();
  std::string choices;
  for (const Target limit : kTargets) {
    choices += join(choices.empty() ? "" : ", ", name_of(limit));
    if (name_of(limit) != cap) continue;
    Target best = supported_targets().front();
    for (const Target target : supported_targets()) {
      if (target <= limit) best = target;
    }
    return best;
  }
  fail(Error::Kind::kValue, "ONEPASS_TARGET must be one of ", choices, ", got '", cap, "'");
}

Target choose_target(std::string_view cap) {
  const Target target = best_target(cap);
#if defined(__x86_64__)
  rounds_to_bfloat16 = target == Target::kAvx512Vnni && __builtin_cpu_supports("avx512bf16");
#endif
  return target;
}

std::atomic<Target>& chosen_target() {
  static std::atomic<Target> target = [] {
    const char* cap = std::getenv("ONEPASS_TARGET");  // NOLINT(concurrency-mt-unsafe)
    return choose_target(cap == nullptr ? "" : cap);
  }();
  return target;
}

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

std::string_view name_of(Target target) {
  constexpr std::array kNames{"sse2", "avx2", "avx512", "avx512_vnni", "neon", "neon_dot", "sve"};
  return kNames[static_cast<std::size_t>(target)];
}

const std::vector<Target>& supported_targets() {
  static const std::vector<Target> targets = [] {
    std::vector<Target> found;
    for (const Target target : kTargets) {
      if (cpu::is_compiled(target) && processor_runs(target)) found.push_back(target);
    }
    return found;
  }();
  return targets;
}

Target active_target() { return chosen_target().load(std::memory_order_relaxed); }

void cap_target(std::string_view name) {
  std::atomic<Target>& target = chosen_target();  // First, as it makes its own choice once.
  target = choose_target(name);
}

const CacheSizes& cache_sizes() { return known_cache_sizes(); }

void assume_cache_sizes(const CacheSizes& sizes) { known_cache_sizes() = sizes; }

}  // namespace onepass
