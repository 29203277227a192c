#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace onepass {

/// While it lives, this thread rounds to nearest, flushes denormals and traps nothing. Then the
/// caller's modes and sticky flags come back.
class FloatMode {
 public:
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

#if defined(__x86_64__)
  FloatMode() : saved_(_mm_getcsr()) {
    constexpr unsigned kFlags = 0x003F;
    constexpr unsigned kMaskedAndFlushing = 0x9FC0;
    _mm_setcsr((saved_ & kFlags) | kMaskedAndFlushing);
  }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  FloatMode() {
    constexpr std::uint64_t kFlushToZero = 1 << 24;
    asm volatile("mrs %0, fpcr\n mrs %1, fpsr" : "=r"(control_), "=r"(status_));
    asm volatile("msr fpcr, %0" : : "r"(kFlushToZero) : "memory");
  }
  ~FloatMode() {
    asm volatile("msr fpcr, %0\n msr fpsr, %1" : : "r"(control_), "r"(status_) : "memory");
  }

 private:
  std::uint64_t control_ = 0;
  std::uint64_t status_ = 0;
#endif
};

}  // namespace onepass
