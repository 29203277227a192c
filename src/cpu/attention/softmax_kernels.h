#pragma once

// The online softmax. Each query is a column, so its sums never cross lanes, and its bits do not
// depend on the queries beside it.

#include <cstdint>

namespace onepass::cpu {

/// float32 scratch. The columns are rounded up to whole vectors.
struct Columns {
  float* data;
  std::int64_t stride;
  std::int64_t rows;
  std::int64_t count;
};

/// What each query has seen so far.
struct Softmax {
  float* maxima;  ///< They start at the lowest finite float, so that -Inf is never subtracted.
  float* totals;  ///< of exp(score - maximum)
  float* keep;    ///< out: what rescales earlier sums to the new maximum
};

/// Takes in a block of keys, and turns each score into exp(score - maximum). The scores have room
/// for their rows to be rounded up to a multiple of 4.
void softmax_step(const Columns& scores, const Softmax& softmax);

/// The same, but it then multiplies each key's weights by its value's scale, and rounds them. Those
/// of two keys share a row, as multiply_pairs reads them, and each column gets a scale.
void softmax_step_in_int16(const Columns& scores, const Softmax& softmax, const float* value_scales,
                           float* scales);

/// scores += bias, which has the same stride.
void add_scores(const Columns& scores, const float* bias);

/// Like add_scores, but a term that hides its key makes the score -Inf.
void add_mask(const Columns& scores, const float* mask);

/// Sets the scores to -Inf outside each column's rows [first, end).
void hide_scores(const Columns& scores, const float* firsts, const float* ends);

/// scores = cap * tanh(scores / cap). The scores have room as for softmax_step.
void cap_scores(const Columns& scores, double cap);

}  // namespace onepass::cpu
