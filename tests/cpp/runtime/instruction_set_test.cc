#include "runtime/instruction_set.h"

#include "support/tester.h"

namespace onepass::testing {
namespace {

using namespace feature;  // NOLINT(google-build-using-namespace)

constexpr Features kHaswell = kSse2 | kAvx2;
constexpr Features kAlderLake = kHaswell | kAvxVnni;
constexpr Features kSkylake = kHaswell | kAvx512;
constexpr Features kCascadeLake = kSkylake | kAvx512Vnni;
constexpr Features kZen4 = kCascadeLake | kAvx512Bf16;
constexpr Features kSapphireRapids = kZen4 | kAvxVnni | kAmxInt8;
constexpr Features kGraviton2 = kNeon | kNeonDot;

std::string_view best(Features features, std::string_view cap = {}) {
  return instruction_sets_for(features, cap).back()->name;
}

TEST(InstructionSet, FollowsTheFeatures) {
  EXPECT_EQ(best(kSse2), "sse2");
  EXPECT_EQ(best(kHaswell), "avx2");
  EXPECT_EQ(best(kAlderLake), "avx_vnni");
  EXPECT_EQ(best(kSkylake), "avx512");
  EXPECT_EQ(best(kCascadeLake), "avx512_vnni");
  EXPECT_EQ(best(kZen4), "avx512_vnni");
  EXPECT_EQ(best(kSapphireRapids), "avx512_vnni");
  EXPECT_EQ(best(kSapphireRapids, "amx"), "amx");
  EXPECT_EQ(best(kNeon), "neon");
  EXPECT_EQ(best(kGraviton2), "neon_dot");
  EXPECT_EQ(best(kGraviton2 | kSve), "sve");
  EXPECT_EQ(best(kGraviton2 | kSve | kI8mm), "sve_i8mm");  // Graviton 3 and 4
  EXPECT_EQ(best(kGraviton2 | kI8mm), "neon_i8mm");
}

TEST(InstructionSet, NeedsAllThatItUses) {
  // A hypervisor may hide any feature.
  EXPECT_EQ(best(kSapphireRapids & ~kAvx512), "avx_vnni");
  EXPECT_EQ(best(kSapphireRapids & ~kAvx2), "sse2");
}

TEST(InstructionSet, ACapGivesTheBestThatRunsUpToIt) {
  EXPECT_EQ(best(kSapphireRapids, "avx512_vnni"), "avx512_vnni");
  EXPECT_EQ(best(kSapphireRapids, "avx2"), "avx2");
  EXPECT_EQ(best(kCascadeLake, "avx_vnni"), "avx2");
  EXPECT_EQ(best(kAlderLake, "amx"), "avx_vnni");
  expect_error(
      [] { best(kGraviton2, "avx2"); }, Error::Kind::kValue,
      "ONEPASS_TARGET must be one of neon, neon_dot, neon_i8mm, sve, sve_i8mm, got 'avx2'");
}

}  // namespace
}  // namespace onepass::testing
