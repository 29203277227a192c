#include "cpu/attention/terms.h"

#include <array>
#include <limits>

#include "cpu/simd/line.h"

namespace onepass {
namespace {

std::int64_t broadcast_stride(const ConstTensor& tensor, int axis) {
  const bool repeats = !tensor || -axis > tensor.shape.rank() || tensor.shape[axis] == 1;
  return repeats ? 0 : tensor.stride(axis) * size_of(tensor.dtype);
}

}  // namespace

Places::Places(const std::int64_t* all, std::int64_t size) : data(all), first(all[0]), count(size) {
  for (std::int64_t key = 1; is_run && key < count; ++key) is_run = data[key] - key == data[0];
}

Terms::Terms(const ConstTensor& tensor)
    : tensor_(tensor),
      sequence_stride_(broadcast_stride(tensor, -4)),
      head_stride_(broadcast_stride(tensor, -3)),
      query_stride_(broadcast_stride(tensor, -2)),
      key_stride_(broadcast_stride(tensor, -1)) {}

void Terms::read(std::int64_t row, const Places& keys, float* to) const {
  const bool is_bool = tensor_.dtype == DType::kBool;
  if (is_bool && is_dense(keys)) {
    const auto* const flags = reinterpret_cast<const std::uint8_t*>(at(row, keys.first));
    return cpu::terms_of_flags(flags, keys.count, to);
  }
  if (!is_bool && keys.is_run && key_stride_ != 0) {
    return Line(tensor_, row + keys.first * key_stride_).read(keys.count, to);
  }
  for (std::int64_t key = 0; key < keys.count; ++key) {
    const std::byte* const from = at(row, keys[key]);
    if (is_bool) {
      to[key] = *from == std::byte{0} ? -std::numeric_limits<float>::infinity() : 0.0F;
    } else {
      to[key] = load_float(from, tensor_.dtype);
    }
  }
}

void Terms::scan(std::int64_t row, const Places& keys, std::int64_t key, std::uint8_t* seen,
                 cpu::Sight& sight) const {
  std::array<std::uint8_t, kScanned> buffer;
  const std::uint8_t* flags = buffer.data();
  if (tensor_.dtype != DType::kBool) {
    std::array<float, kScanned> terms;
    read(row, keys, terms.data());
    cpu::flags_of_terms(terms.data(), keys.count, buffer.data(), sight);
  } else if (is_dense(keys)) {
    flags = reinterpret_cast<const std::uint8_t*>(at(row, keys.first));
  } else {
    for (std::int64_t index = 0; index < keys.count; ++index) {
      buffer[static_cast<std::size_t>(index)] = static_cast<std::uint8_t>(*at(row, keys[index]));
    }
  }
  cpu::scan_flags(flags, key, keys.count, seen, sight);
}

}  // namespace onepass
