#include "support/program_reference.h"

#include <algorithm>
#include <cmath>

#include "support/reference.h"
#include "support/tester.h"

namespace onepass::testing {
namespace {

using program::Columns;

/// Rows of doubles.
struct Matrix {
  Matrix(std::int64_t height, std::int64_t columns)
      : rows(height), width(columns), all(static_cast<std::size_t>(height * columns)) {}
  Matrix(std::int64_t columns, Values values)
      : rows(std::ssize(values) / columns), width(columns), all(std::move(values)) {}

  double& operator()(std::int64_t row, std::int64_t column) {
    return all[static_cast<std::size_t>(row * width + column)];
  }
  double operator()(std::int64_t row, std::int64_t column) const {
    return all[static_cast<std::size_t>(row * width + column)];
  }

  /// The matrix whose elements are entry(row, column).
  template <class Entry>
  static Matrix of(std::int64_t height, std::int64_t columns, const Entry& entry) {
    Matrix matrix(height, columns);
    for (std::int64_t row = 0; row < height; ++row) {
      for (std::int64_t column = 0; column < columns; ++column) {
        matrix(row, column) = entry(row, column);
      }
    }
    return matrix;
  }

  std::int64_t rows;
  std::int64_t width;
  Values all;
};

/// A row whose quantized values are in doubt gets this, which any result is within.
constexpr double kInDoubt = 1e30;

class StepChecker {
 public:
  StepChecker(const ProgramCall& call, const std::vector<Array>& values)
      : call_(call), values_(values), next_(call.rows.size()), layer_(call.layers.begin()) {
    const Shape& shape = call.rows[0].shape();
    rows_ = shape.elements() / shape[-1];
    const Values lengths =
        call.lengths ? call.lengths.values()
                     : Values(static_cast<std::size_t>(shape[0]), static_cast<double>(shape[1]));
    const Values positions = call.positions ? call.positions.values() : Values();
    for (std::size_t sequence = 0; sequence < lengths.size(); ++sequence) {
      const auto length = static_cast<std::int64_t>(lengths[sequence]);
      for (std::int64_t index = 0; index < length; ++index) {
        const auto position =
            call.positions ? static_cast<std::int64_t>(positions[tokens_.size()]) : index;
        tokens_.push_back({static_cast<std::int64_t>(sequence), index, length, position});
      }
    }
    sequences_ = std::ssize(lengths);
    for (std::size_t index = 0; index < call.rows.size(); ++index) {
      EXPECT_EQ(values[index].values(), call.rows[index].values());
    }
  }

  void operator()(const program::Norm& step) {
    const Shape shape{rows_, step.x.width / step.size, step.size};
    Values gamma = vector(step.gamma, shape, 1);
    for (double& entry : gamma) entry += step.gamma_offset;
    const Expected y = norm_reference(read(step.x).all, step.size, !step.is_rms, step.epsilon,
                                      gamma, vector(step.beta, shape, 0))
                           .y;
    expect_within(values_[next_++], y.exact, y.slack, "norm");
  }

  void operator()(const program::Linear& step) {
    for (std::size_t index = 0; index < step.layers.size(); ++index) {
      doubts_.assign(static_cast<std::size_t>(rows_), 0);
      const Matrix y = activate(multiply(read(step.x), *layer_++), step.activation, step.half);
      expect(plus(y, step.residual), "linear");
    }
  }

  void operator()(const program::Mlp& step) {
    doubts_.assign(static_cast<std::size_t>(rows_), 0);
    Matrix hidden = multiply(read(step.x), *layer_++);
    if (const auto* half = std::get_if<0>(&step.gate)) {
      hidden = activate(hidden, step.activation, *half);
    } else {
      hidden = times(activate(multiply(read(step.x), *layer_++), step.activation, {}), hidden);
    }
    expect(plus(multiply(hidden, *layer_++), step.residual), "mlp");
  }

  void operator()(const program::Activate& step) {
    const Matrix y = activate(read(step.x), step.activation, {});
    expect(step.up ? times(y, read(*step.up)) : y, "activate");
  }

  void operator()(const program::Add& step) { expect(plus(read(step.x), step.other), "add"); }

  void operator()(const program::Scale& step) {
    Matrix y = times(read(step.x), {step.x.width, vector(step.vector, {rows_, step.x.width}, 1)});
    for (double& entry : y.all) entry *= step.factor;
    expect(y, "scale");
  }

  void operator()(const program::Gather& step) {
    const Matrix x = read(step.x);
    expect(Matrix::of(rows_, values_[next_].shape()[-1],
                      [&](auto row, auto column) {
                        return x(row, column / step.size * step.stride + column % step.size);
                      }),
           "gather");
  }

  void operator()(const program::Rotary& step) {
    const Matrix x = read(step.x);
    const Shape shape = operand(step.cos).shape().with(0, sequences_);
    const Matrix cos(shape[2], operand(step.cos).broadcast(shape, 0));
    const Matrix sin(shape[2], operand(step.sin).broadcast(shape, 0));
    const std::int64_t half = step.rotated / 2;
    expect(Matrix::of(rows_, x.width,
                      [&](auto row, auto column) {
                        const std::int64_t i = column % step.size;
                        if (i >= step.rotated) return x(row, column);
                        const bool is_first = step.interleaved ? i % 2 == 0 : i < half;
                        const std::int64_t apart = step.interleaved ? 1 : half;
                        const std::int64_t pair = step.interleaved ? i / 2 : i % half;
                        const std::int64_t entry = shape[2] == half ? pair : i;
                        const auto at = token(row).sequence * shape[1] + token(row).position;
                        const double other =
                            is_first ? -x(row, column + apart) : x(row, column - apart);
                        return x(row, column) * cos(at, entry) + other * sin(at, entry);
                      }),
           "rotary");
  }

  // These two have a reference of their own, in cache_test.cc.
  void operator()(const program::CacheWrite& /*step*/) { ADD_FAILURE(); }
  void operator()(const program::CacheRead& /*step*/) { ADD_FAILURE(); }

  void operator()(const program::Attention& step) {
    const Matrix q = read(step.q);
    const bool is_cached = std::holds_alternative<int>(step.k);
    const auto source = [&](const std::variant<Columns, int>& given) {
      if (!is_cached) return read(std::get<Columns>(given));
      return Matrix(q.width / step.num_heads, operand(std::get<int>(given)).values());
    };
    const Matrix k = source(step.k);
    const Matrix v = source(step.v);
    Matrix y(rows_, values_[next_].shape()[-1]);
    const std::int64_t size = q.width / step.num_heads;
    const std::int64_t value_size = y.width / step.num_heads;
    const Values bias = step.bias ? operand(*step.bias).values() : Values();
    const Values mask = step.mask ? operand(*step.mask).values() : Values();
    for (std::int64_t row = 0; row < rows_; ++row) {
      const Token& own = token(row);
      const std::int64_t keys = is_cached ? operand(std::get<int>(step.k)).shape()[2] : own.length;
      const std::int64_t seen = step.causal ? own.index + 1 + keys - own.length : keys;
      for (std::int64_t head = 0; head < step.num_heads; ++head) {
        const std::int64_t shared = head / (step.num_heads / step.num_kv_heads);
        const std::int64_t first =
            is_cached ? (own.sequence * step.num_kv_heads + shared) * keys : row - own.index;
        double total = 0;
        for (std::int64_t key = 0; key < seen; ++key) {
          double score = 0;
          for (std::int64_t i = 0; i < size; ++i) {
            score += q(row, head * size + i) * k(first + key, (is_cached ? 0 : shared * size) + i);
          }
          score *= step.scale;
          if (step.softcap != 0) score = step.softcap * std::tanh(score / step.softcap);
          const std::array index{own.sequence, head, own.position,
                                 is_cached ? key : token(first + key).position};
          const double weight =
              std::exp(score + term(step.bias, bias, index) + term(step.mask, mask, index));
          total += weight;
          for (std::int64_t i = 0; i < value_size; ++i) {
            y(row, head * value_size + i) +=
                weight * v(first + key, (is_cached ? 0 : shared * value_size) + i);
          }
        }
        for (std::int64_t i = 0; total > 0 && i < value_size; ++i) {
          y(row, head * value_size + i) /= total;
        }
      }
    }
    expect(y, "attention");
  }

 private:
  struct Token {
    std::int64_t sequence;
    std::int64_t index;
    std::int64_t length;
    std::int64_t position;
  };

  const Token& token(std::int64_t row) const { return tokens_[static_cast<std::size_t>(row)]; }
  const Array& operand(int index) const { return call_.operands[static_cast<std::size_t>(index)]; }
  Values vector(std::optional<int> index, const Shape& shape, double fill) const {
    return (index ? operand(*index) : Array()).broadcast(shape, fill);
  }

  double term(std::optional<int> place, const Values& terms,
              const std::array<std::int64_t, 4>& index) const {
    if (!place) return 0;
    const Shape& shape = operand(*place).shape();
    std::int64_t offset = 0;
    for (int axis = 0; axis < 4; ++axis) {
      offset =
          offset * shape[axis] + (shape[axis] == 1 ? 0 : index[static_cast<std::size_t>(axis)]);
    }
    return terms[static_cast<std::size_t>(offset)];
  }

  Matrix read(const Columns& columns) const {
    const Array& value = values_[static_cast<std::size_t>(columns.value)];
    const Matrix whole(value.shape()[-1], value.values());
    return Matrix::of(rows_, columns.width,
                      [&](auto row, auto column) { return whole(row, columns.start + column); });
  }

  Matrix plus(Matrix x, const std::optional<Columns>& other) const {
    if (other) std::ranges::transform(x.all, read(*other).all, x.all.begin(), std::plus());
    return x;
  }
  static Matrix times(Matrix x, const Matrix& other) {
    std::ranges::transform(x.all, other.all, x.all.begin(), std::multiplies());
    return x;
  }
  static Matrix activate(const Matrix& x, Activation activation, std::optional<Gate> half) {
    const std::int64_t width = half ? x.width / 2 : x.width;
    const std::int64_t first = half == Gate::kSecond ? width : 0;
    return Matrix::of(x.rows, width, [&](auto row, auto column) {
      return activation_reference(activation, x(row, first + column)) *
             (half ? x(row, width - first + column) : 1);
    });
  }

  /// Quantizes the rows, and notes those with a value so near a tie that it may round either way.
  Matrix multiply(const Matrix& rows, const LayerWeights& layer) {
    Matrix x = times(rows, {rows.width, layer.smooth.broadcast({rows_, rows.width}, 1)});
    if (layer.rotate) x.all = rotated(x.all, x.width);
    for (std::int64_t row = 0; row < rows_; ++row) {
      double scale = 0;
      for (std::int64_t i = 0; i < x.width; ++i) scale = std::max(scale, std::abs(x(row, i)) / 127);
      for (std::int64_t i = 0; scale > 0 && i < x.width; ++i) {
        const double nearest = std::round(x(row, i) / scale);
        if (std::abs(x(row, i) / scale - nearest) > 0.499) {
          doubts_[static_cast<std::size_t>(row)] = kInDoubt;
        }
        x(row, i) = nearest * scale;
      }
    }
    const Matrix weight(x.width, layer.weight.values());
    const Matrix scale(1, layer.scale.values());
    const Matrix bias(1, layer.bias.broadcast({weight.rows}, 0));
    return Matrix::of(rows_, weight.rows, [&](auto row, auto column) {
      double sum = 0;
      for (std::int64_t i = 0; i < x.width; ++i) sum += x(row, i) * weight(column, i);
      return sum * scale(column, 0) + bias(column, 0);
    });
  }

  void expect(const Matrix& y, const std::string& what) {
    const Matrix slack = Matrix::of(rows_, y.width, [&](auto row, auto column) {
      const double doubt = doubts_.empty() ? 0 : doubts_[static_cast<std::size_t>(row)];
      return 3e-5 * (1 + std::abs(y(row, column))) + doubt;
    });
    if (rows_ >= 20) {
      EXPECT_LT(std::ranges::count(doubts_, kInDoubt), rows_ * 3 / 4);
    }
    doubts_.clear();
    expect_within(values_[next_++], y.all, slack.all, what);
  }

  const ProgramCall& call_;
  const std::vector<Array>& values_;
  std::size_t next_;
  std::vector<LayerWeights>::const_iterator layer_;
  std::int64_t rows_;
  std::int64_t sequences_;
  std::vector<Token> tokens_;
  Values doubts_;  ///< for each row of this step
};

}  // namespace

void check_steps(const ProgramCall& call, const std::vector<Array>& values) {
  StepChecker checker(call, values);
  for (const program::Step& step : call.steps) {
    SCOPED_TRACE("step " + std::to_string(&step - call.steps.data()));
    std::visit(checker, step);
  }
}

}  // namespace onepass::testing
