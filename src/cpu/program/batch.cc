#include "cpu/program/batch.h"

#include "base/strided.h"

namespace onepass::program {

Batch::Batch(const Inputs& inputs, std::span<const Tensor> outputs)
    : in(inputs),
      out(outputs),
      sequences_(is_packed() ? 1 : in.rows[0].shape[0]),
      longest_(in.rows[0].shape[-2]) {
  for (const KeyValueCache* each : in.caches) pasts_.push_back(each->length());
  const std::int64_t tokens = longest_;
  if (in.lengths) {
    if (in.lengths.data == nullptr && in.lengths.shape[0] > 0) {
      kProgram.bad_value("lengths must have data, also for a plan");
    }
    sequences_ = in.lengths.shape[0];
    longest_ = 0;
    starts_.reserve(static_cast<std::size_t>(sequences_ + 1));
    starts_.push_back(0);
    for (std::int64_t index = 0; index < sequences_; ++index) {
      const std::int64_t length = integer_at(in.lengths, index);
      if (length < 0 || length > tokens - starts_.back()) {
        kProgram.bad_value("lengths must not be negative, and must add up to the ", tokens,
                           " rows, got ", length, " after ", starts_.back());
      }
      longest_ = std::max(longest_, length);
      starts_.push_back(starts_.back() + length);
    }
    if (starts_.back() != tokens) {
      kProgram.bad_value("lengths must add up to the ", tokens, " rows, got ", starts_.back());
    }
  }
  last_position_ = in.positions ? -1 : longest_ - 1;
  for (std::int64_t row = 0; in.positions.data != nullptr && row < tokens; ++row) {
    const std::int64_t position = integer_at(in.positions, row);
    if (position < 0) {
      kProgram.bad_value("positions[", row, "] must not be negative, got ", position);
    }
    last_position_ = std::max(last_position_, position);
  }
}

cpu::Operand plain_rows(const ConstTensor& tensor) {
  Axes rows;
  rows.append(tensor, tensor.shape, 0, tensor.shape.rank() - 1);
  const std::int64_t count = tensor.shape[-2] * (tensor.shape.rank() == 3 ? tensor.shape[0] : 1);
  if (tensor.dtype != DType::kFloat32 || tensor.stride(-1) != 1 || rows.run() != count) return {};
  return {bytes_of(tensor), rows.inner_stride(), 0, DType::kFloat32, false};
}

}  // namespace onepass::program
