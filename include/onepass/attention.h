#pragma once

// Attention over packed or batched sequences. H is num_heads and D the head size.

#include <optional>

#include "onepass/context.h"
#include "onepass/export.h"
#include "onepass/tensor.h"

namespace onepass {

/// q, k and v are either packed, as [T, H * D] with one sequence after another, or batched, as
/// [B, S, H * D] or [B, S, H, D]. k and v have num_kv_heads heads, and v may have its own D.
struct AttentionInputs {
  ConstTensor q{};
  ConstTensor k{};  ///< Without lengths, k and v may have more or fewer tokens than q.
  ConstTensor v{};
  /// Integers, [B], optional. Packed, they add up to T; without them there is one sequence.
  /// Batched, each is at most S: the rest is padding, which is not read, and is zero in y.
  ConstTensor lengths{};
  /// Added to the scores; optional. It broadcasts to [B, H, queries, keys]. With lengths or
  /// positions, its last two axes are as long as the longest sequence needs, or longer.
  ConstTensor bias{};
  /// Integers, [T], optional: the index of each packed token in the last two axes of bias and mask.
  /// By default it is the token's place in its sequence.
  ConstTensor positions{};
  /// Optional, and shaped as bias is. Bools, where true keeps a key, or floats that are added to
  /// the scores. A float of -9984 or less hides its key from a query that sees some other key.
  ConstTensor mask{};
};

struct AttentionOptions {
  int num_heads = 0;  ///< must be set
  /// Each serves num_heads / num_kv_heads neighbouring heads of q. 0 means num_heads.
  int num_kv_heads = 0;
  std::optional<double> scale{};  ///< 1 / sqrt(D) by default
  /// A query sees the keys up to its own. The last query lines up with the last key.
  bool causal = false;
  /// Unless it is 0, scores become softcap * tanh(scores / softcap), before bias and mask.
  double softcap = 0;
  /// Allows both products in 16-bit integers, for the sequences and processors where that is
  /// faster.
  bool quantize = false;
};

/// y = softmax(q k' * scale + bias + mask) v, for each sequence and head. A query that sees no key,
/// or only scores of -Inf, gives zeros. y has the rank and the type of q, and may be exactly q.
ONEPASS_API void attention(const AttentionInputs& in, const Tensor& y,
                           const AttentionOptions& options, const Context& context = {});
ONEPASS_API TensorType infer_attention(const AttentionInputs& in, const AttentionOptions& options);

struct RealTokensInputs {
  /// As attention takes it, with as many queries as keys unless one of those axes broadcasts.
  ConstTensor mask{};
  ConstTensor wanted{};  ///< bool [B, S], optional: tokens that must be among the result
};

/// y is bool [B, S], with a size of 1 where the inputs broadcast: the tokens whose keys some query
/// sees, and the wanted ones. If one of those has all its keys hidden by finite terms, it is its
/// whole sequence. The other tokens can be dropped without changing what attention gives for these.
ONEPASS_API void real_tokens(const RealTokensInputs& in, const Tensor& y,
                             const Context& context = {});
ONEPASS_API TensorType infer_real_tokens(const RealTokensInputs& in);

}  // namespace onepass
