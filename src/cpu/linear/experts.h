#pragma once

// A mixture of experts. Tokens are grouped by expert, and each group is one MLP.

#include <vector>

#include "base/checker.h"
#include "onepass/linear.h"

namespace onepass {

inline constexpr Checker kExperts("experts");

struct RoutedTokens {
  ConstTensor x;        ///< [T, K]
  ConstTensor indices;  ///< integers [T, chosen]. The number of experts stands for none.
  ConstTensor weights;  ///< [T, chosen]
};

/// The sum of each token's weighted results, in the order of the experts. So its bits do not depend
/// on the other tokens. An expert that no token has chosen is not read.
class Experts {
 public:
  explicit Experts(std::vector<QuantizedMlp> members);

  TensorType infer(const RoutedTokens& in) const;
  void operator()(const RoutedTokens& in, const Tensor& out, const Context& context = {}) const;
  std::int64_t packed_bytes() const;

 private:
  std::vector<QuantizedMlp> members_;
};

}  // namespace onepass
