#pragma once

// The backward passes, which onepass.torch calls. They are not public. Every sum across rows is
// taken in blocks that depend on the shape alone, so the bits do not depend on the threads.

#include <array>

#include "onepass/onepass.h"

namespace onepass {

struct NormGradientInputs {
  ConstTensor dy;
  ConstTensor x1;
  ConstTensor x2{};     ///< optional, as are the rest
  ConstTensor gamma{};  ///< one row, of the axes that the norm covers
  ConstTensor bias{};
  ConstTensor dsum{};  ///< the gradient of x1 + x2 + bias, where that was returned
};

/// Those of the parameters are optional, and of any float type.
struct NormGradients {
  Tensor dx;  ///< of x1, and equally of x2
  Tensor dgamma{};
  Tensor dbeta{};
  Tensor dbias{};
};

struct NormGradientOptions {
  bool is_rms;
  double epsilon;
  int axis;
  double gamma_offset;
};

/// For all four row norms. It takes the statistics again, while the row is in the cache.
void norm_backward(const NormGradientInputs& in, const NormGradients& out,
                   const NormGradientOptions& options, const Context& context);

/// Each has the shape of its input. Those of the biases are optional.
struct GateGradients {
  Tensor dx;
  Tensor dbias{};
  Tensor dup{};
  Tensor dup_bias{};
};

void gate_backward(const ConstTensor& dy, const GatedActivationInputs& in, const GateGradients& out,
                   const GatedActivationOptions& options, const Context& context);

/// dy, x and dx are [N, C, P], all with the channels or all with the positions adjacent.
struct GroupGradientInputs {
  ConstTensor dy;
  GroupNormInputs forward;
  ConstTensor mean;  ///< [N, G], as group_norm returned them
  ConstTensor variance;
};

/// dx may be exactly dy.
void group_norm_backward(const GroupGradientInputs& in, const NormGradients& out,
                         const GroupNormOptions& options, const Context& context);

/// A recurrent layer's rows are packed as PyTorch's PackedSequence has them: [N, ...], step after
/// step, and in each step the sequences that still run, longest first.
struct PackedSteps {
  ConstTensor x;
  ConstTensor batch_sizes;  ///< [T]: at least 1, never rising, and N in all
};

/// T is Tensor or TensorType.
template <class T>
struct TrainingResults {
  RecurrentResults<T> results;
  T tape;  ///< float32 [D, N, ...]: each step's gates, and the states that it started from
};

/// In PyTorch's gate order, with a D axis. Only an LSTM with a projection has weight_hr.
template <class T>
struct RecurrentMatrices {
  T weight_ih;
  T weight_hh;
  T weight_hr{};
};

struct RecurrentGradientInputs {
  PackedSteps steps;
  ConstTensor tape;
  RecurrentMatrices<ConstTensor> weights;
  RecurrentResults<ConstTensor> incoming;  ///< the gradients of y, h and c; each optional
};

struct RecurrentGradients {
  Tensor dx;  ///< optional
  Tensor dh0;
  Tensor dc0;
  RecurrentMatrices<Tensor> weights;  ///< all or none, with the biases
  Tensor dbias_ih;
  Tensor dbias_hh;
  Tensor workspace;  ///< of backward_workspace's type
};

/// Backward through time, for an LSTM or a GRU in float, forward or bidirectional.
class RecurrentTraining {
 public:
  explicit RecurrentTraining(const RecurrentLayer& layer);

  TrainingResults<TensorType> infer(const PackedSteps& steps) const;
  /// The bits of y and of the states are those of a plain call.
  void forward(const PackedSteps& steps, const ConstTensor& h0, const ConstTensor& c0,
               const TrainingResults<Tensor>& out, const Context& context) const;

  TensorType backward_workspace(const PackedSteps& steps) const;
  void backward(const RecurrentGradientInputs& in, const RecurrentGradients& out,
                const Context& context) const;

 private:
  const PackedLayer& layer_;
};

}  // namespace onepass
