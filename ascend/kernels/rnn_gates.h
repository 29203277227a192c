#pragma once

// DynamicRNNV2's vector cores: the gates, for half of a band's sequences each. h and c stay in UB
// as float32 from the first step to the last.

#include "kernel_operator.h"
#include "kernels/activations.h"
#include "kernels/rnn_exchange.h"
#include "kernels/rnn_operands.h"

namespace onepass::ascend::kernel {

class RnnGates {
 public:
  __aicore__ inline RnnGates(AscendC::TPipe& pipe, const RnnTiling& tiling,
                             const RnnTensors& tensors)
      : pipe_(pipe),
        tiling_(tiling),
        tensors_(tensors),
        quantized_(tiling.operand == kInt8),
        pitch_(tiling.pitch),
        padded_(tiling.padded_units),
        exchange_(tiling, tensors, AscendC::GetBlockIdx() / kVectorCores),
        reader_(pipe, pitch_, int64_t{kGates} * pitch_ * kFloatBytes),
        writer_(pipe, pitch_, pitch_ * kFloatBytes),
        gates_(pipe, kGates * pitch_),
        spare_(pipe, kGates * pitch_),
        vectors_(pipe, (quantized_ ? 3 : 1) * kGates * padded_),
        states_(pipe, 2 * half_of(tiling.band_rows) * padded_),
        x_(pipe, quantized_ ? tiling.inputs : 0),
        operands_(pipe, pitch_, reader_, writer_, spare_.from(0)) {}

  __aicore__ inline void run() {
    if (quantized_) quantize_weights();
    read_vector(kBias, tensors_.b, tiling_.b);
    const Floats forget = vectors_.from((kBias + tiling_.forget_gate) * padded_);
    AscendC::Adds(forget, forget, tiling_.forget_bias, tiling_.units);
    for (; exchange_.band().rows > 0; exchange_.advance()) {
      const int32_t steps = exchange_.steps();
      begin_band(steps);
      for (int32_t step = 0; step < steps; ++step) {
        // The Cube will overwrite sums, so the flag must follow the last reads of them too.
        order<AscendC::HardEvent::MTE2_MTE3>(pipe_);
        AscendC::CrossCoreSetFlag<kCubeAndVector, PIPE_MTE3>(kOperands);
        AscendC::CrossCoreWaitFlag(kProducts);
        for (int32_t row = 0; row < rows_; ++row) advance_row(row, step, steps);
      }
      end_band();
    }
  }

 private:
  /// Where the vectors of four gates each start in UB, in gates.
  static constexpr int32_t kBias = 0;
  static constexpr int32_t kInputScales = kGates;
  static constexpr int32_t kHiddenScales = 2 * kGates;

  struct Sequence {
    int32_t length;
    float h_scale;
    float x_scales[2];  // NOLINT(modernize-avoid-c-arrays)
  };

  __aicore__ static inline int32_t half_of(int32_t rows) { return (rows + 1) / kVectorCores; }

  __aicore__ inline Floats h(int32_t row) { return states_.from(2 * row * padded_); }
  __aicore__ inline Floats c(int32_t row) { return states_.from((2 * row + 1) * padded_); }
  __aicore__ inline int64_t sequence_of(int32_t row) const {
    return exchange_.band().row + first_ + row;
  }
  __aicore__ inline Matrix units_of(GM_ADDR data, int32_t type) const {
    return {data, type, tiling_.units};
  }

  /// An absent matrix holds zeros.
  __aicore__ inline void read_row(const Floats& to, const Matrix& from, int64_t row) {
    const auto width = static_cast<int32_t>(from.stride);
    if (from.type == kAbsent) return AscendC::Duplicate(to, 0.0F, width);
    for (int32_t column = 0; column < width; column += pitch_) {
      reader_.read(to[column], from, {row, 1, column, at_most(pitch_, width - column)});
    }
  }

  __aicore__ inline void write_row(const Matrix& to, int64_t row, const Floats& from) {
    for (int32_t column = 0; column < tiling_.units; column += pitch_) {
      writer_.write(to, {row, 1, column, at_most(pitch_, tiling_.units - column)}, from[column]);
    }
  }

  __aicore__ inline void read_vector(int32_t start, GM_ADDR data, int32_t type) {
    for (int32_t gate = 0; gate < kGates; ++gate) {
      read_row(vectors_.from((start + gate) * padded_), units_of(data, type), gate);
    }
  }

  __aicore__ inline void quantize_weights() {
    const int64_t width = int64_t{kGates} * tiling_.units;
    prepare_to_encode();
    operands_.quantize_columns(
        {exchange_.quantized_weights(0), kInt8, width}, exchange_.weight_scales(0),
        {tensors_.weight_input, tiling_.weight_input, width}, tiling_.inputs);
    operands_.quantize_columns(
        {exchange_.quantized_weights(tiling_.inputs), kInt8, width}, exchange_.weight_scales(1),
        {tensors_.weight_hidden, tiling_.weight_hidden, width}, tiling_.units);
    AscendC::CrossCoreSetFlag<kAllVectorCores, PIPE_MTE3>(kWeightsQuantized);
    AscendC::CrossCoreWaitFlag(kWeightsQuantized);
    read_vector(kInputScales, exchange_.weight_scales(0), kFloat32);
    read_vector(kHiddenScales, exchange_.weight_scales(1), kFloat32);
  }

  __aicore__ inline void begin_band(int32_t steps) {
    const int32_t band_rows = exchange_.band().rows;
    first_ = AscendC::GetBlockIdx() % kVectorCores == 0 ? 0 : half_of(band_rows);
    rows_ = at_most(half_of(band_rows), band_rows - first_);
    for (int32_t row = 0; row < rows_; ++row) {
      sequences_.at[row].length = exchange_.length_of(sequence_of(row));
      read_row(h(row), units_of(tensors_.init_h, tiling_.init_h), sequence_of(row));
      read_row(c(row), units_of(tensors_.init_c, tiling_.init_c), sequence_of(row));
      if (steps > 0) send_h(row);
      send_x(row, 0, steps);
      send_x(row, 1, steps);
    }
  }

  __aicore__ inline void send_h(int32_t row) {
    const Matrix to = units_of(exchange_.h(), tiling_.operand);
    if (quantized_) {
      sequences_.at[row].h_scale = operands_.quantize(to, first_ + row, h(row));
    } else {
      operands_.split(to, first_ + row, h(row), tiling_.parts, tiling_.band_rows);
    }
  }

  /// The Cube reads a float x for itself.
  __aicore__ inline void send_x(int32_t row, int32_t step, int32_t steps) {
    if (!quantized_ || step >= steps) return;
    Sequence& sequence = sequences_.at[row];
    const int32_t time = exchange_.time_of(step, steps);
    read_row(x_.from(0), {tensors_.x, time < sequence.length ? tiling_.x : kAbsent, tiling_.inputs},
             time * tiling_.batch + sequence_of(row));
    sequence.x_scales[step % 2] = operands_.quantize(
        {exchange_.quantized_x(step), kInt8, tiling_.inputs}, first_ + row, x_.from(0));
  }

  /// A sequence that has ended, or has yet to start, keeps its state.
  __aicore__ inline void advance_row(int32_t row, int32_t step, int32_t steps) {
    const int32_t time = exchange_.time_of(step, steps);
    if (time < sequences_.at[row].length) {
      for (int32_t column = 0; column < tiling_.units; column += pitch_) {
        const Tile tile{time * tiling_.batch + sequence_of(row), 1, column,
                        at_most(pitch_, tiling_.units - column)};
        sum_gates(row, step, tile);
        update(row, tile);
      }
      if (step + 1 < steps) send_h(row);
    }
    send_x(row, step + 2, steps);
  }

  /// A slice of all four gates of one product.
  __aicore__ inline void read_sums(const Floats& to, GM_ADDR sums, int32_t row, const Tile& tile,
                                   int32_t weight_scales, float scale) {
    const Matrix gates = units_of(sums + int64_t{first_ + row} * tiling_.sums_stride * kFloatBytes,
                                  quantized_ ? kInt32 : kFloat32);
    reader_.read(to, gates, {0, kGates, tile.column, tile.columns});
    for (int32_t gate = 0; quantized_ && gate < kGates; ++gate) {
      const Floats z = to[gate * pitch_];
      AscendC::Mul(z, z, vectors_.from((weight_scales + gate) * padded_ + tile.column),
                   tile.columns);
      AscendC::Muls(z, z, scale, tile.columns);
    }
  }

  __aicore__ inline void sum_gates(int32_t row, int32_t step, const Tile& tile) {
    const Sequence& sequence = sequences_.at[row];
    read_sums(gates_.from(0), exchange_.input_sums(step), row, tile, kInputScales,
              sequence.x_scales[step % 2]);
    read_sums(spare_.from(0), exchange_.hidden_sums(), row, tile, kHiddenScales, sequence.h_scale);
    for (int32_t gate = 0; gate < kGates; ++gate) {
      const Floats z = gates_.from(gate * pitch_);
      AscendC::Add(z, z, vectors_.from((kBias + gate) * padded_ + tile.column), tile.columns);
      AscendC::Add(z, z, spare_.from(gate * pitch_), tile.columns);
    }
  }

  __aicore__ inline void update(int32_t row, const Tile& tile) {
    const int32_t count = tile.columns;
    const Floats i = gates_.from(0);
    const Floats j = gates_.from(tiling_.candidate * pitch_);
    const Floats f = gates_.from(tiling_.forget_gate * pitch_);
    const Floats o = gates_.from((kGates - 1) * pitch_);
    const Floats spare = spare_.from(0);
    const Floats tanhc = spare_.from(pitch_);
    const Floats cell = c(row)[tile.column];
    const Floats hidden = h(row)[tile.column];
    sigmoid(i, i, spare, count);
    hyperbolic_tangent(j, j, spare, count);
    sigmoid(f, f, spare, count);
    sigmoid(o, o, spare, count);
    AscendC::Mul(cell, cell, f, count);
    AscendC::Mul(spare, i, j, count);
    AscendC::Add(cell, cell, spare, count);
    hyperbolic_tangent(tanhc, cell, spare, count);
    AscendC::Mul(hidden, o, tanhc, count);
    write_step(tile, hidden, i, j, f, o, tanhc);
  }

  __aicore__ inline void write_step(const Tile& tile, const Floats& y, const Floats& i,
                                    const Floats& j, const Floats& f, const Floats& o,
                                    const Floats& tanhc) {
    writer_.write(units_of(tensors_.y, tiling_.x), tile, y);
    writer_.write(units_of(tensors_.i, tiling_.gates), tile, i);
    writer_.write(units_of(tensors_.j, tiling_.gates), tile, j);
    writer_.write(units_of(tensors_.f, tiling_.gates), tile, f);
    writer_.write(units_of(tensors_.o, tiling_.gates), tile, o);
    writer_.write(units_of(tensors_.tanhc, tiling_.gates), tile, tanhc);
  }

  /// Writes the states, and zeros past each length. A kernel cannot refuse a bad length, so all
  /// the results of that sequence are NaN.
  __aicore__ inline void end_band() {
    const Floats filler = spare_.from(0);
    for (int32_t row = 0; row < rows_; ++row) {
      const int32_t length = sequences_.at[row].length;
      AscendC::Duplicate(filler, length == kBadLength ? kNotANumber : 0.0F, pitch_);
      if (length == kBadLength) AscendC::Duplicate(h(row), kNotANumber, 2 * padded_);
      write_row(units_of(tensors_.output_h, kFloat32), sequence_of(row), h(row));
      write_row(units_of(tensors_.output_c, kFloat32), sequence_of(row), c(row));
      for (int32_t time = length == kBadLength ? 0 : length; time < tiling_.steps; ++time) {
        for (int32_t column = 0; column < tiling_.units; column += pitch_) {
          write_step({time * tiling_.batch + sequence_of(row), 1, column,
                      at_most(pitch_, tiling_.units - column)},
                     filler, filler, filler, filler, filler, filler);
        }
      }
    }
  }

  AscendC::TPipe& pipe_;
  const RnnTiling& tiling_;
  const RnnTensors& tensors_;
  bool quantized_;
  int32_t pitch_;
  int32_t padded_;
  Exchange exchange_;
  Reader reader_;
  Writer writer_;
  Buffer gates_;
  Buffer spare_;
  Buffer vectors_;
  Buffer states_;
  Buffer x_;
  RnnOperands operands_;
  int32_t first_ = 0;  ///< this core's rows of the band
  int32_t rows_ = 0;
  PerRow<Sequence> sequences_{};
};

}  // namespace onepass::ascend::kernel
