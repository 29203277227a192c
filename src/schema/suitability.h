#pragma once

// What a layer's float weights tell of its error in int8. The passes ask before they quantize one.
// It is not public.
//
// A row is quantized to within about 1% of its norm, so that is also the error of every result,
// however small the result is.

#include <string_view>

#include "onepass/onepass.h"

namespace onepass {

struct SurveyInputs {
  ConstTensor weight;  ///< [N, K]
  ConstTensor bias{};  ///< optional, [N]
  /// Whether the layer takes a smooth_scale, as recurrent layers do not.
  bool can_balance = true;
};

/// Returns why the layer must stay in float, or nothing. Fills in the float32 [K] `sizes`: each
/// column's root mean square, over that of the whole matrix.
std::string_view survey_layer(const SurveyInputs& in, const Tensor& sizes);

/// Fills in the float32 [M, K] factors for the inputs of M layers, whose columns have these
/// [M, K] sizes. Small columns tell of large inputs, which would drown the others. The factors
/// make the columns equal, after which the inputs' sizes no longer matter. They are 1 where the
/// columns are nearly equal as they are.
///
/// Layers that have the same factors can run as one product. So neighbours share theirs if that is
/// safe for each of them, and all do if they are known to read the `same_rows`.
void balance_layers(const ConstTensor& sizes, bool same_rows, const Tensor& factors);

}  // namespace onepass
