#pragma once

// Calls of the five operators, which run on either back end. The device is reached through the ACL
// runtime alone, so it may be the model or a real one.

#include <functional>
#include <memory>
#include <vector>

#include "acl/acl.h"
#include "host/operators.h"
#include "support/array.h"

namespace onepass::testing {

struct Call {
  std::vector<Array> inputs;  ///< in the order of the operator's structure, as are the outputs
  std::vector<TensorType> outputs;
  /// Without a device, on the CPU.
  std::function<void(const std::vector<ConstTensor>&, const std::vector<Tensor>&,
                     const ascend::Device*)>
      run;
};

/// x1, x2, gamma, smooth_scale1, smooth_scale2, beta. Inputs left off the end are absent.
Call quant_call(std::vector<Array> inputs, const AddRmsNormDynamicQuantOptions& options);
/// x, gamma, beta
Call layer_norm_call(std::vector<Array> inputs, const LayerNormOptions& options);
/// x, gamma, beta, bias
Call group_norm_call(std::vector<Array> inputs, const GroupNormOptions& options);
/// x, bias
Call gate_call(std::vector<Array> inputs);
/// x, weight_input, weight_hidden, b, seq_length, init_h, init_c
Call rnn_call(std::vector<Array> inputs, const DynamicRnnV2Options& options);

std::vector<Array> run_on_cpu(const Call& call);
Plan plan_on(const Call& call, ascend::Device device);

/// Throws std::runtime_error unless an ACL call has succeeded.
void check_acl(aclError status, const char* what);

/// A call whose tensors and workspace are in device memory.
class Staged {
 public:
  Staged(const Call& call, const ascend::Device& device);

  /// Runs it, waits, and copies the outputs back.
  std::vector<Array> run();

  std::vector<ConstTensor> inputs;
  std::vector<Tensor> outputs;
  ascend::Device device;

 private:
  void* allocate(std::size_t bytes);

  const Call& call_;
  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace onepass::testing
