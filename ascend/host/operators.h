#pragma once

// The operators on an Ascend chip. Each takes the arguments of its namesake in namespace onepass,
// with dense tensors in device memory, and returns once its kernel is on the stream. What the
// kernels do not support is refused with an Error, before anything starts.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "host/chips.h"
#include "onepass/activation.h"
#include "onepass/context.h"
#include "onepass/group_norm.h"
#include "onepass/norm.h"
#include "onepass/quant.h"
#include "onepass/recurrent.h"

namespace onepass::ascend {

/// The resources of one call.
struct Device {
  const Chip* chip = &kAscend910B;
  void* stream = nullptr;                  ///< an aclrtStream
  int cores = chip->cores;                 ///< how many vector cores to use at most
  std::int64_t ub_bytes = chip->ub_bytes;  ///< of each core's unified buffer
  std::int64_t l1_bytes = chip->l1_bytes;  ///< of each Cube core
  /// Device memory of at least Plan::scratch_bytes.
  std::span<std::byte> workspace{};
  /// If set, the call stores its plan here and does not run. Tensors then need no data.
  /// Plan::tasks is the number of cores, which is 0 for an empty batch.
  Plan* plan_only = nullptr;
  std::vector<std::byte>* tiling = nullptr;  ///< If set too, it gets what the kernel would be told.
};

void add_rms_norm_dynamic_quant(const AddRmsNormDynamicQuantInputs& in,
                                const AddRmsNormDynamicQuantResults<Tensor>& out,
                                const AddRmsNormDynamicQuantOptions& options, const Device& device);

void layer_norm(const LayerNormInputs& in, const NormResults<Tensor>& out,
                const LayerNormOptions& options, const Device& device);

void group_norm(const GroupNormInputs& in, const NormResults<Tensor>& out,
                const GroupNormOptions& options, const Device& device);

void bias_gate_gelu(const BiasGateGeluInputs& in, const Tensor& y, const Device& device);

/// Runs on AI cores, each of which counts as two of `device.cores`. Plan::tasks is their number.
/// The host cannot read seq_length: a length that is not from 0 to T makes its sequence's results
/// NaN.
void dynamic_rnn_v2(const DynamicRnnV2Inputs& in, const DynamicRnnV2Results<Tensor>& out,
                    const DynamicRnnV2Options& options, const Device& device);

}  // namespace onepass::ascend
