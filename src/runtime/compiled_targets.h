#pragma once

// Chooses the Highway targets that kernels are compiled for. Include it before any Highway header.

#define HWY_HEADER_ONLY
#define HWY_DISABLE_PCLMUL_AES

// A build may narrow the list. The compiler's own baseline always stays.
#ifndef ONEPASS_TARGETS
#define ONEPASS_TARGETS (HWY_AVX2 | HWY_AVX3 | HWY_SVE)
#endif

#if defined(__x86_64__)
#define HWY_BASELINE_TARGETS HWY_SSE2
#elif defined(__aarch64__)
#define HWY_BASELINE_TARGETS HWY_NEON_WITHOUT_AES
#else
#error "onepass has kernels for x86-64 and AArch64 only"
#endif

#define HWY_DISABLED_TARGETS \
  (~(HWY_BASELINE_TARGETS | ((ONEPASS_TARGETS) & (HWY_AVX2 | HWY_AVX3 | HWY_SVE))))
