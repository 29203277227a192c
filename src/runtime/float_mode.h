#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace onepass {

/// A thread's floating-point modes and sticky flags.
struct FloatState {
#if defined(__x86_64__)
  unsigned bits;

  static FloatState get() { return {_mm_getcsr()}; }
  void set() const { _mm_setcsr(bits); }
  FloatState for_kernels() const {
    constexpr unsigned kFlags = 0x003F;
    constexpr unsigned kMaskedAndFlushing = 0x9FC0;
    return {(bits & kFlags) | kMaskedAndFlushing};
  }
#else
  std::uint64_t control;
  std::uint64_t status;

  static FloatState get() {
    FloatState state{};
    asm volatile("mrs %0, fpcr\n mrs %1, fpsr" : "=r"(state.control), "=r"(state.status));
    return state;
  }
  void set() const {
    asm volatile("msr fpcr, %0\n msr fpsr, %1" : : "r"(control), "r"(status) : "memory");
  }
  FloatState for_kernels() const {
    constexpr std::uint64_t kFlushToZero = 1 << 24;
    return {kFlushToZero, status};
  }
#endif
};

/// While it lives, this thread rounds to nearest, flushes denormals and traps nothing. Then the
/// caller's modes and sticky flags come back.
class FloatMode {
 public:
  FloatMode() : saved_(FloatState::get()) {
    if (outermost == nullptr) outermost = this;
    saved_.for_kernels().set();
  }
  ~FloatMode() {
    if (outermost == this) outermost = nullptr;
    saved_.set();
  }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
  friend class CallersFloatMode;
  static inline thread_local const FloatMode* outermost = nullptr;

  FloatState saved_;
};

/// While it lives, the caller's modes are back. An executor runs under it: the threads that it
/// starts inherit its modes for life, and they run the application's work too.
class CallersFloatMode {
 public:
  CallersFloatMode() : ours_(FloatState::get()), outermost_(FloatMode::outermost) {
    if (outermost_ != nullptr) outermost_->saved_.set();
    FloatMode::outermost = nullptr;
  }
  ~CallersFloatMode() {
    FloatMode::outermost = outermost_;
    ours_.set();
  }
  CallersFloatMode(const CallersFloatMode&) = delete;
  CallersFloatMode& operator=(const CallersFloatMode&) = delete;

 private:
  FloatState ours_;
  const FloatMode* outermost_;
};

}  // namespace onepass
