#include "runtime/instruction_set.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "base/message.h"
#include "runtime/compiled_targets.h"
#include "runtime/cpu_info.h"

#include <hwy/detect_targets.h>

namespace onepass {
namespace {

using namespace feature;  // NOLINT(google-build-using-namespace)
using enum Int8Unit;

/// Within an architecture, later is better. A processor need not have all that come before.
constexpr std::array<InstructionSet, 11> kSets{{
    {"sse2", kSse2, Vectors::kSse2, kPlain},
    {"avx2", kSse2 | kAvx2, Vectors::kAvx2, kPlain},
    {"avx_vnni", kSse2 | kAvx2 | kAvxVnni, Vectors::kAvx2, kDotProduct},
    {"avx512", kSse2 | kAvx2 | kAvx512, Vectors::kAvx512, kPlain},
    {"avx512_vnni", kSse2 | kAvx2 | kAvx512 | kAvx512Vnni, Vectors::kAvx512, kDotProduct},
    {"amx", kSse2 | kAvx2 | kAvx512 | kAvx512Vnni | kAmxInt8, Vectors::kAvx512, kAmx},
    {"neon", kNeon, Vectors::kNeon, kPlain},
    {"neon_dot", kNeon | kNeonDot, Vectors::kNeon, kDotProduct},
    {"neon_i8mm", kNeon | kNeonDot | feature::kI8mm, Vectors::kNeon, Int8Unit::kI8mm},
    {"sve", kNeon | kSve, Vectors::kSve, kPlain},
    {"sve_i8mm", kNeon | kSve | feature::kI8mm, Vectors::kSve, Int8Unit::kI8mm},
}};

/// In the order of Vectors.
constexpr std::array kHighwayTargets{HWY_SSE2, HWY_AVX2, HWY_AVX3, HWY_NEON_WITHOUT_AES, HWY_SVE};

std::string_view cap_of_environment() {
  const char* cap = std::getenv("ONEPASS_TARGET");  // NOLINT(concurrency-mt-unsafe)
  return cap == nullptr ? "" : cap;
}

std::vector<const InstructionSet*> usable_sets(std::string_view cap) {
  auto sets = instruction_sets_for(cpu_features(), cap);
  std::erase_if(sets, [](const InstructionSet* set) {
    return (HWY_TARGETS & kHighwayTargets[static_cast<std::size_t>(set->vectors)]) == 0 ||
           (set->int8 == kAmx && !may_use_amx());
  });
  return sets;
}

const InstructionSet* choose_set(std::string_view cap) {
  const InstructionSet* set = usable_sets(cap).back();
  rounds_to_bfloat16 = (set->needs & kAvx512Vnni) != 0 && (cpu_features() & kAvx512Bf16) != 0;
  return set;
}

std::atomic<const InstructionSet*>& chosen_set() {
  static std::atomic<const InstructionSet*> set = choose_set(cap_of_environment());
  return set;
}

}  // namespace

std::vector<const InstructionSet*> instruction_sets_for(Features features, std::string_view cap) {
  std::vector<const InstructionSet*> sets;
  std::string choices;
  for (const InstructionSet& set : kSets) {
    if ((set.needs & features & (kSse2 | kNeon)) == 0) continue;
    // AMX has passed its tests only on a model, so it must be asked for by name.
    const bool is_offered = set.int8 != kAmx || set.name == cap;
    if (is_offered && (set.needs & ~features) == 0) sets.push_back(&set);
    if (set.name == cap) return sets;
    choices += join(choices.empty() ? "" : ", ", set.name);
  }
  if (cap.empty()) return sets;
  fail(Error::Kind::kValue, "ONEPASS_TARGET must be one of ", choices, ", got '", cap, "'");
}

std::vector<const InstructionSet*> supported_instruction_sets() {
  return usable_sets(cap_of_environment() == "amx" ? "amx" : "");
}

const InstructionSet& active_instruction_set() {
  return *chosen_set().load(std::memory_order_relaxed);
}

void cap_instruction_set(std::string_view name) {
  auto& set = chosen_set();  // First, as it makes its own choice once.
  set = choose_set(name);
}

}  // namespace onepass
