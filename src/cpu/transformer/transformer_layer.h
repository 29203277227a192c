#pragma once

// A whole transformer layer in int8, as one call for onepass.torch. It is a chain of the public
// operators, whose results stay in scratch. It is not public itself.

#include <array>
#include <cstdint>

#include "base/checker.h"
#include "onepass/onepass.h"
#include "runtime/buffer.h"

namespace onepass {

inline constexpr Checker kTransformer("TransformerLayer");

struct NormKind {
  bool is_rms;
  double epsilon;
  double gamma_offset;
};

struct TransformerOptions {
  AttentionOptions attention;
  /// Whether each norm comes before its sublayer. Otherwise it follows the residual sum.
  bool norm_first;
  std::array<NormKind, 2> norms;
};

struct TransformerInputs {
  ConstTensor x;  ///< [T, W] with lengths, or [B, S, W] without
  std::array<ConstTensor, 2> gammas{};
  std::array<ConstTensor, 2> betas{};
  ConstTensor lengths{};  ///< These three are attention's.
  ConstTensor bias{};
  ConstTensor positions{};
  ConstTensor cos{};  ///< [B, S, D] or [1, S, D], for a rotary embedding
  ConstTensor sin{};
};

/// q, k and v, each with x's leading axes.
template <class T>
using Projections = QuantizedLinearGroup::Results<T>;

/// Outputs must be dense, and apart from every input. An error may leave them half written.
class TransformerLayer {
 public:
  TransformerLayer(QuantizedLinearGroup projections, QuantizedLinear output, QuantizedMlp mlp,
                   const TransformerOptions& options);

  /// y has x's type.
  void operator()(const TransformerInputs& in, const Tensor& y, const Context& context) const;

  // The two halves of that, for a decoder whose cache comes between them.
  void project(const TransformerInputs& in, const Projections<Tensor>& out,
               const Context& context) const;
  void finish(const TransformerInputs& in, const Projections<ConstTensor>& given, const Tensor& y,
              const Context& context) const;

  /// Checks x. Returns the types of q, k and v.
  Projections<TensorType> infer_projections(const ConstTensor& x) const;
  std::int64_t head_size() const { return head_size_; }
  std::int64_t packed_bytes() const;

 private:
  void check(const TransformerInputs& in, const Context& context) const;
  void normalize(const TransformerInputs& in, std::size_t index, const ConstTensor& x,
                 const Tensor& y, const Context& context) const;
  void rotate(const TransformerInputs& in, const Projections<Tensor>& out, float* tables, int tasks,
              const Context& context) const;

  /// float32 scratch, for so many tokens.
  struct Space {
    float* hidden;
    float* attended;
    float* other;   ///< as wide as x
    float* tables;  ///< a row of cos and of sin for each task
    int tasks;
    std::array<float*, 3> projections;
  };
  Space allocate_space(Arena& arena, std::int64_t tokens, int tasks, bool whole) const;
  /// Calls body(space) with scratch for so many tokens.
  template <class Body>
  void with_space(const ConstTensor& x, std::int64_t tokens, bool whole, const Context& context,
                  const Body& body) const;
  void first_half(const TransformerInputs& in, const Projections<Tensor>& out, const Space& space,
                  const Context& context) const;
  void second_half(const TransformerInputs& in, const Projections<ConstTensor>& given,
                   const Tensor& y, const Space& space, const Context& context) const;

  QuantizedLinearGroup projections_;
  QuantizedLinear output_;
  QuantizedMlp mlp_;
  TransformerOptions options_;
  std::int64_t width_;
  std::array<std::int64_t, 3> widths_{};  ///< of q, k and v
  std::int64_t attended_width_ = 0;
  std::int64_t head_size_ = 0;
};

}  // namespace onepass
