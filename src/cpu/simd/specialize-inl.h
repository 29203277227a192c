// How one kernel, written once with all its options, is specialized for the common cases.
// A branch or a conversion that a call does not need costs as much as the arithmetic around it, so
// a kernel lists the sets of options that deserve their own copy, and ends with a general one.

#if defined(ONEPASS_CPU_SPECIALIZE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ONEPASS_CPU_SPECIALIZE_INL_H_
#undef ONEPASS_CPU_SPECIALIZE_INL_H_
#else
#define ONEPASS_CPU_SPECIALIZE_INL_H_
#endif

#include <initializer_list>
#include <type_traits>

#include "cpu/simd/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {

/// A set of a kernel's options, one bit each.
using Options = unsigned;

HWY_INLINE Options option_if(bool condition, Options option) { return condition ? option : 0; }

/// Serves the calls that have all of kAlways, and beyond those only some of kSometimes.
template <Options kAlways, Options kSometimes = 0>
struct Variant {
  static constexpr bool serves(Options options) { return (options & ~kSometimes) == kAlways; }

  static HWY_INLINE bool has(Options options, Options option) {
    return (kAlways & option) != 0 || __builtin_expect((options & kSometimes & option) != 0, 0);
  }
};

using AnyOptions = Variant<0, ~0U>;

/// A variant, with the formats of its data and of its parameters.
template <class Choice, class DataFormat, class ParameterFormat>
struct Specialization {
  using Data = DataFormat;
  using Parameter = ParameterFormat;

  HWY_INLINE bool has(Options option) const { return Choice::has(options, option); }

  Options options;
};

/// Calls body(format) with the format of a float type.
template <class Body>
HWY_INLINE void with_format(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) {
    body(Float32());
  } else if (dtype == DType::kFloat16) {
    body(Float16());
  } else {
    body(BFloat16());
  }
}

/// The type that all present operands have: kNone if there are none, `otherwise` if they differ.
HWY_INLINE DType common_type(std::initializer_list<DType> types, DType otherwise) {
  DType common = DType::kNone;
  for (const DType type : types) {
    if (type == DType::kNone) continue;
    if (common != DType::kNone && common != type) return otherwise;
    common = type;
  }
  return common;
}

/// Calls body(format): Float32 if all present operands have that type, and else Mixed.
template <class Body>
HWY_INLINE void with_float32_or_mixed(std::initializer_list<DType> types, const Body& body) {
  common_type(types, DType::kNone) == DType::kFloat32 ? body(Float32()) : body(Mixed());
}

/// Calls body(spec) with the first of the variants that serves `options`, or else AnyOptions. Data
/// of one type, with parameters of that type or all float32, get code for those formats; any other
/// mix shares one slower copy.
template <class... Variants, class Body>
HWY_INLINE void specialize(Options options, std::initializer_list<DType> data,
                           std::initializer_list<DType> parameters, const Body& body) {
  const auto choose = [&]<class Data, class Parameter>(Data, Parameter) ONEPASS_LAMBDA {
    if (!((Variants::serves(options) &&
           (body(Specialization<Variants, Data, Parameter>{options}), true)) ||
          ...)) {
      body(Specialization<AnyOptions, Data, Parameter>{options});
    }
  };
  constexpr DType kDiffer = DType::kBool;
  const DType type = common_type(data, kDiffer);
  const DType parameter = common_type(parameters, kDiffer);
  const bool alike = parameter == type || parameter == DType::kNone;
  if (type == kDiffer || !(alike || parameter == DType::kFloat32)) {
    body(Specialization<AnyOptions, Mixed, Mixed>{options});
  } else {
    with_format(type, [&](auto format) ONEPASS_LAMBDA {
      alike ? choose(format, format) : choose(format, Float32());
    });
  }
}

}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
