#pragma once

// Moves tiles between global memory and UB through double-buffered queues. Tiles move as bytes,
// with any tail, and are float32 once inside, so no other file knows a storage type.

#include "kernel_operator.h"
#include "kernels/buffers.h"
#include "kernels/tiles.h"

namespace onepass::ascend::kernel {

/// Rows in global memory.
struct Matrix {
  GM_ADDR data;
  int32_t type;
  int64_t stride;  ///< in elements
};

__aicore__ inline int64_t bytes_in(int32_t type, int64_t elements) {
  if (type == kAbsent) return 0;
  if (type == kInt4) return elements / 2;
  if (type == kInt8 || type >= kFloat8E4M3FN) return elements;
  return elements * (type == kFloat16 || type == kBFloat16 ? 2 : 4);
}

__aicore__ inline AscendC::GlobalTensor<uint8_t> corner_of(const Matrix& matrix, const Tile& tile) {
  AscendC::GlobalTensor<uint8_t> bytes;
  bytes.SetGlobalBuffer(matrix.data);
  return bytes[bytes_in(matrix.type, tile.row * matrix.stride + tile.column)];
}

/// The gaps between rows count bytes in global memory, but whole 32-byte blocks in UB.
__aicore__ inline AscendC::DataCopyExtParams copy_of(const Matrix& matrix, const Tile& tile,
                                                     int32_t pitch, bool inward) {
  const auto rows = static_cast<uint16_t>(tile.rows);
  const auto length = static_cast<uint32_t>(bytes_in(matrix.type, tile.columns));
  if (rows == 1) return {rows, length, 0, 0, 0};
  const auto global = static_cast<uint32_t>(bytes_in(matrix.type, matrix.stride - tile.columns));
  const auto local = static_cast<uint32_t>(bytes_in(matrix.type, pitch - tile.columns) / 32);
  return {rows, length, inward ? global : local, inward ? local : global, 0};
}

__aicore__ inline void widen(const Floats& to, const Bytes& from, int32_t type, int32_t count) {
  if (type == kFloat16) {
    AscendC::Cast(to, from.ReinterpretCast<half>(), AscendC::RoundMode::CAST_NONE, count);
#if !ONEPASS_ON_KIRIN
  } else if (type == kBFloat16) {
    AscendC::Cast(to, from.ReinterpretCast<bfloat16_t>(), AscendC::RoundMode::CAST_NONE, count);
#endif
  } else if (type == kInt32) {
    AscendC::Cast(to, from.ReinterpretCast<int32_t>(), AscendC::RoundMode::CAST_RINT, count);
  } else {
    AscendC::Muls(to, from.ReinterpretCast<float>(), 1.0F, count);
  }
}

__aicore__ inline void narrow(const Bytes& to, const Floats& from, int32_t type, int32_t count) {
  if (type == kFloat16) {
    AscendC::Cast(to.ReinterpretCast<half>(), from, AscendC::RoundMode::CAST_RINT, count);
#if !ONEPASS_ON_KIRIN
  } else if (type == kBFloat16) {
    AscendC::Cast(to.ReinterpretCast<bfloat16_t>(), from, AscendC::RoundMode::CAST_RINT, count);
#endif
  } else {
    AscendC::Muls(to.ReinterpretCast<float>(), from, 1.0F, count);
  }
}

class Reader {
 public:
  /// For tiles of up to `bytes`, whose rows are `pitch` elements apart.
  __aicore__ inline Reader(AscendC::TPipe& pipe, int32_t pitch, int64_t bytes) : pitch_(pitch) {
    if (bytes > 0) pipe.InitBuffer(queue_, 2, static_cast<uint32_t>(bytes));
  }

  /// Reads a tile as float32, and starts to copy `next`, which the next call must then ask for.
  __aicore__ inline void read(const Floats& to, const Matrix& from, const Tile& tile,
                              const Tile& next = Tile{}) {
    if (!requested_) request(from, tile);
    Bytes staged = queue_.DeQue<uint8_t>();
    requested_ = next.rows > 0;
    if (requested_) request(from, next);
    const Spans spans = spans_of(tile, pitch_);
    for (int32_t start = 0; start < spans.end; start += spans.step) {
      widen(to[start], staged[bytes_in(from.type, start)], from.type, spans.length);
    }
    queue_.FreeTensor(staged);
  }

 private:
  __aicore__ inline void request(const Matrix& from, const Tile& tile) {
    const Bytes staged = queue_.AllocTensor<uint8_t>();
    AscendC::DataCopyPad(staged, corner_of(from, tile), copy_of(from, tile, pitch_, true),
                         AscendC::DataCopyPadExtParams<uint8_t>{false, 0, 0, 0});
    queue_.EnQue(staged);
  }

  AscendC::TQue<AscendC::TPosition::VECIN, 1> queue_;
  int32_t pitch_;
  bool requested_ = false;
};

class Writer {
 public:
  __aicore__ inline Writer(AscendC::TPipe& pipe, int32_t pitch, int32_t bytes, uint8_t buffers = 2)
      : pitch_(pitch) {
    pipe.InitBuffer(queue_, buffers, bytes);
  }
  __aicore__ inline Writer(AscendC::TPipe& pipe, const Grid& grid)
      : Writer(pipe, grid.pitch, grid.tile_rows * grid.pitch * grid.output_bytes) {}

  /// Rounds a tile to the matrix's type and writes it, unless the matrix is absent.
  __aicore__ inline void write(const Matrix& to, const Tile& tile, const Floats& from) {
    if (to.type == kAbsent) return;
    const Bytes staged = stage();
    const Spans spans = spans_of(tile, pitch_);
    for (int32_t start = 0; start < spans.end; start += spans.step) {
      narrow(staged[bytes_in(to.type, start)], from[start], to.type, spans.length);
    }
    send(to, tile, staged);
  }

  /// A buffer to fill and send.
  __aicore__ inline Bytes stage() { return queue_.AllocTensor<uint8_t>(); }

  __aicore__ inline void send(const Matrix& to, const Tile& tile, const Bytes& filled) {
    queue_.EnQue(filled);
    Bytes staged = queue_.DeQue<uint8_t>();
    AscendC::DataCopyPad(corner_of(to, tile), staged, copy_of(to, tile, pitch_, false));
    queue_.FreeTensor(staged);
  }

 private:
  AscendC::TQue<AscendC::TPosition::VECOUT, 1> queue_;
  int32_t pitch_;
};

/// Writes a float32 for each row. They go through UB, because the scalar unit's own writes to
/// global memory are not coherent between cores.
class ScalarWriter {
 public:
  __aicore__ inline explicit ScalarWriter(AscendC::TPipe& pipe)
      : pipe_(pipe), writer_(pipe, kMaxTileRows, kMaxTileRows * kFloatBytes) {}

  __aicore__ inline void write(GM_ADDR to, const Band& band, const PerRow<float>& values) {
    const Floats staged = stage();
    order<AscendC::HardEvent::V_S>(pipe_);
    for (int32_t row = 0; row < band.rows; ++row) staged.SetValue(row, values.at[row]);
    send(to, band, staged);
  }

  /// A buffer to fill and send. The queue makes only the vector pipe wait for its last copy, so the
  /// scalar unit must wait for that pipe before it writes.
  __aicore__ inline Floats stage() { return writer_.stage().ReinterpretCast<float>(); }

  __aicore__ inline void send(GM_ADDR to, const Band& band, const Floats& filled) {
    order<AscendC::HardEvent::S_MTE3>(pipe_);
    writer_.send({to, kFloat32, 1}, {band.row, 1, 0, band.rows}, filled.ReinterpretCast<uint8_t>());
  }

 private:
  AscendC::TPipe& pipe_;
  Writer writer_;
};

}  // namespace onepass::ascend::kernel
