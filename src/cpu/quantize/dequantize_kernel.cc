// The kernel of dequantize.

#include "cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/quantize/dequantize_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/quantize/float8_values.h"
#include "cpu/quantize/quantize_kernels.h"
#include "cpu/simd/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onepass::cpu::HWY_NAMESPACE {
namespace {

/// Each decoder reads the quantized values of one vector, kPerByte of them in a byte.
struct Int8Decoder {
  static constexpr std::int64_t kPerByte = 1;

  HWY_INLINE Vector operator()(const std::byte* from) const {
    const auto quantized = hn::LoadU(hn::Rebind<std::int8_t, F32>(), as<std::int8_t>(from));
    return hn::ConvertTo(F32(), hn::PromoteTo(I32(), quantized));
  }
};

struct Int4Decoder {
  static constexpr std::int64_t kPerByte = 2;

  HWY_INLINE Vector operator()(const std::byte* from) const {
    // Each byte goes to a 64-bit lane, and its nibbles to the tops of that lane's halves.
    const hn::Repartition<std::uint64_t, F32> u64;
    const auto pairs = hn::PromoteTo(
        u64, hn::LoadU(hn::Rebind<std::uint8_t, decltype(u64)>(), as<std::uint8_t>(from)));
    const auto even = hn::BitCast(I32(), hn::ShiftLeft<28>(pairs));
    const auto odd = hn::BitCast(I32(), hn::ShiftLeft<56>(pairs));
    return hn::ConvertTo(F32(), hn::ShiftRight<28>(hn::OddEven(odd, even)));
  }
};

struct TableDecoder {
  static constexpr std::int64_t kPerByte = 1;

  HWY_INLINE Vector operator()(const std::byte* from) const {
    const auto quantized = hn::LoadU(hn::Rebind<std::uint8_t, F32>(), as<std::uint8_t>(from));
    return hn::GatherIndex(F32(), values, hn::PromoteTo(I32(), quantized));
  }

  const float* values;
};

template <class Decoder>
HWY_NOINLINE void decode_rows(const DequantOperands& operands, Extent extent, Decoder decode) {
  const std::int64_t size = lanes() / Decoder::kPerByte;
  const bool stream = can_stream(operands.x);
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const std::byte* quantized = operands.quantized.row(row).data;
    const float scale = operands.scale.scalar(row);
    const Operand x = operands.x.row(row);
    sweep(0, extent.columns, [&]<class At>(At at) ONEPASS_LAMBDA {
      const std::byte* from = quantized + at.index / Decoder::kPerByte;
      std::array<std::byte, kMaxChunk> buffer;
      if constexpr (std::is_same_v<At, Tail>) {
        put(load_bytes(from, at.count / Decoder::kPerByte), buffer.data(), false);
        from = buffer.data();
      }
      const Floats values = floats(decode(from), decode(from + size), decode(from + 2 * size),
                                   decode(from + 3 * size));
      store<Float32>(at, x, mul(values, scale), stream);
    });
  }
}

void dequantize(const DequantOperands& operands, Extent extent) {
  switch (operands.type) {
    case QuantType::kInt8:
      return decode_rows(operands, extent, Int8Decoder());
    case QuantType::kInt4:
      return decode_rows(operands, extent, Int4Decoder());
    case QuantType::kFloat8E4M3FN:
      return decode_rows(operands, extent, TableDecoder{kE4M3FNValues.data()});
    case QuantType::kFloat8E5M2:
      return decode_rows(operands, extent, TableDecoder{kE5M2Values.data()});
    case QuantType::kHiFloat8:
      return decode_rows(operands, extent, TableDecoder{kHiFloat8Values.data()});
  }
}

}  // namespace
}  // namespace onepass::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onepass::cpu {

void dequantize(const DequantOperands& operands, Extent extent) {
  ONEPASS_DISPATCH(dequantize)(operands, extent);
}

}  // namespace onepass::cpu
#endif
