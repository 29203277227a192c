#pragma once

// The steps of a program over rows, one row for each token, as python/onepass/_steps.py has them.
// Values are numbered: first the row inputs, and then each step's results in order. An operand is
// any other tensor that a call brings, and is named by its place in the call's list. So is a cache.

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "base/checker.h"
#include "cpu/cache/key_value_cache.h"
#include "onepass/linear.h"

namespace onepass::program {

inline constexpr Checker kProgram("program");

/// A name such as "operands[2]". Every call spells these, so it does not allocate.
class Name {
 public:
  Name(std::string_view list, std::size_t index) {
    char* end = std::ranges::copy(list, text_.data()).out;
    *end++ = '[';
    end = std::to_chars(end, &text_.back(), index).ptr;
    *end++ = ']';
    size_ = static_cast<std::size_t>(end - text_.data());
  }

  operator std::string_view() const {  // NOLINT(google-explicit-constructor)
    return {text_.data(), size_};
  }

 private:
  std::array<char, 40> text_{};
  std::size_t size_;
};

/// Neighbouring columns of a value.
struct Columns {
  int value = 0;
  std::int64_t start = 0;
  std::int64_t width = 0;
};

/// A LayerNorm or an RMSNorm of each run of `size` columns: of the row, or of each head.
struct Norm {
  Columns x;
  std::int64_t size;
  bool is_rms;
  double epsilon;
  std::optional<int> gamma{};  ///< These two broadcast to [runs, size].
  std::optional<int> beta{};
  double gamma_offset = 0;
};

/// One to four layers that read the same rows. Only a single one may have the other fields.
struct Linear {
  Columns x;
  std::vector<QuantizedLinear> layers;
  Activation activation = Activation::kNone;
  std::optional<Gate> half{};
  std::optional<Columns> residual{};
};

/// down(activation(gate(x)) * up(x)) + residual. The gate is a layer, a half of `up`, or absent.
struct Mlp {
  Columns x;
  QuantizedLinear up;
  QuantizedLinear down;
  Activation activation;
  std::variant<std::optional<Gate>, QuantizedLinear> gate{};
  std::optional<Columns> residual{};
};

/// activation(x) * up
struct Activate {
  Columns x;
  Activation activation;
  std::optional<Columns> up{};
};

struct Add {
  Columns x;
  Columns other;
};

/// x * (factor * vector), where the operand broadcasts to a row.
struct Scale {
  Columns x;
  double factor = 1;
  std::optional<int> vector{};
};

/// The first `size` of every `stride` columns, side by side. x ends with the last such run.
struct Gather {
  Columns x;
  std::int64_t size;
  std::int64_t stride;
};

/// Turns the first `rotated` columns of each head of `size`. The operands are [B or 1, S, rotated]
/// or [B or 1, S, rotated / 2].
struct Rotary {
  Columns x;
  std::int64_t size;
  std::int64_t rotated;
  bool interleaved;
  int cos;
  int sin;
};

/// As the operator. k and v are values, or operands [B, H, keys, D] with q's head size.
struct Attention {
  Columns q;
  std::variant<Columns, int> k;
  std::variant<Columns, int> v;
  int num_heads;
  int num_kv_heads;
  double scale;
  bool causal = false;
  double softcap = 0;
  std::optional<int> mask{};
  std::optional<int> bias{};
  bool quantize = false;
};

/// Appends k and v to a cache, and has no result. The mask is attention's. It only tells where the
/// padding ends, which then changes no bit.
struct CacheWrite {
  Columns k;
  Columns v;
  int cache;
  int num_heads;
  std::optional<int> mask{};
};

/// Attention over a cache. The keys are those of this call and as many before them as the cache's
/// window allows, or all that it holds if no step has written it.
struct CacheRead {
  Columns q;
  int cache;
  int num_heads;
  int num_kv_heads;
  double scale;
  bool causal = false;
  double softcap = 0;
  std::optional<int> mask{};
  std::optional<int> bias{};
};

using Step = std::variant<Norm, Linear, Mlp, Activate, Add, Scale, Gather, Rotary, Attention,
                          CacheWrite, CacheRead>;

/// What a program returns, in the type of its first input unless `in_float32`.
struct Result {
  Columns x;
  bool in_float32 = false;
};

/// The tensors of one call.
struct Inputs {
  std::span<const ConstTensor> rows;  ///< all [B, S, W], or all [T, W]
  std::span<const ConstTensor> operands{};
  ConstTensor lengths{};  ///< These two are attention's, and come only with packed rows.
  ConstTensor positions{};
  std::span<KeyValueCache* const> caches{};
  std::int64_t padded_length = 0;  ///< what packed rows add to a cache, with their padding
};

}  // namespace onepass::program
