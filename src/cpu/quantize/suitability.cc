#include "schema/suitability.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/checker.h"
#include "cpu/simd/line.h"

namespace onepass {
namespace {

/// How many times the usual error a layer may have for its unequal columns.
constexpr double kMostUneven = 6;
/// The size of a column of zeros, whose input may be anything.
constexpr float kLeastSize = 0x1p-40F;

/// Reads a matrix's rows, or its columns, as float32.
class MatrixLines {
 public:
  MatrixLines(const ConstTensor& matrix, bool by_columns) : matrix_(matrix) {
    if (by_columns) {
      matrix_.shape = {matrix.shape[1], matrix.shape[0]};
      matrix_.strides = Strides{matrix.stride(1), matrix.stride(0)};
    }
    line_.resize(static_cast<std::size_t>(matrix_.shape[1]));
  }

  std::int64_t count() const { return matrix_.shape[0]; }

  /// Valid until the next one is read.
  const std::vector<float>& operator[](std::int64_t index) {
    Line(matrix_, index * matrix_.stride(0) * size_of(matrix_.dtype))
        .read(matrix_.shape[1], line_.data());
    return line_;
  }

 private:
  ConstTensor matrix_;
  std::vector<float> line_;
};

bool lies_by_columns(const ConstTensor& weight) {
  return std::abs(weight.stride(0)) < std::abs(weight.stride(1));
}

std::vector<double> column_squares(const ConstTensor& weight) {
  const bool by_columns = lies_by_columns(weight);
  MatrixLines lines(weight, by_columns);
  std::vector<double> sums(static_cast<std::size_t>(weight.shape[1]));
  const auto add_square = [](double sum, double value) { return sum + value * value; };
  for (std::int64_t index = 0; index < lines.count(); ++index) {
    const std::vector<float>& line = lines[index];
    if (by_columns) {
      sums[static_cast<std::size_t>(index)] =
          std::accumulate(line.begin(), line.end(), 0.0, add_square);
    } else {
      std::ranges::transform(sums, line, sums.begin(), add_square);
    }
  }
  return sums;
}

/// How many times the usual error a layer has, if each input is as large as its column is small,
/// and is multiplied by its factor.
double unevenness(const std::vector<float>& sizes, const std::vector<float>& factors) {
  double weights = 0;
  double inputs = 0;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    const double ratio = double{sizes[index]} / factors[index];
    weights += ratio * ratio;
    inputs += 1 / (ratio * ratio);
  }
  return std::sqrt(weights * inputs) / static_cast<double>(sizes.size());
}

bool is_uneven(const std::vector<float>& sizes) {
  return unevenness(sizes, std::vector<float>(sizes.size(), 1)) > kMostUneven;
}

/// Weights up to `noise` count as zeros.
bool has_one_sign(const ConstTensor& weight, double noise) {
  MatrixLines lines(weight, lies_by_columns(weight));
  bool positive = false;
  bool negative = false;
  for (std::int64_t index = 0; index < lines.count() && !(positive && negative); ++index) {
    const auto [least, most] = std::ranges::minmax(lines[index]);
    positive = positive || most > noise;
    negative = negative || least < -noise;
  }
  return positive != negative;
}

/// Adapters and projections often start as that.
bool is_identity(const ConstTensor& weight) {
  MatrixLines rows(weight, false);
  const std::int64_t width = weight.shape[1];
  for (std::int64_t index = 0; rows.count() == width && index < width; ++index) {
    const std::vector<float>& row = rows[index];
    if (row[static_cast<std::size_t>(index)] != 1 || std::ranges::count(row, 0) != width - 1) {
      return false;
    }
  }
  return rows.count() == width;
}

/// In a sinusoid under a smooth window, the sum of each sample's two neighbours is nearly a fixed
/// multiple of it. This is the energy that the best multiple leaves, which for noise is twice its
/// own.
double energy_off_one_tone(const std::vector<float>& row) {
  double own = 0;
  double across = 0;
  double around = 0;
  for (std::size_t index = 1; index + 1 < row.size(); ++index) {
    const double neighbours = double{row[index - 1]} + row[index + 1];
    own += double{row[index]} * row[index];
    across += neighbours * row[index];
    around += neighbours * neighbours;
  }
  return (around - across * across / own) / own;
}

/// Whether most rows are sinusoids, as in a Fourier or cosine basis.
bool is_basis_of_tones(const ConstTensor& weight) {
  constexpr std::int64_t kShortest = 16;
  constexpr std::int64_t kTried = 16;
  MatrixLines rows(weight, false);
  const std::int64_t tried = std::min(kTried, rows.count());
  std::int64_t tones = 0;
  for (std::int64_t index = 0; weight.shape[1] >= kShortest && index < tried; ++index) {
    if (energy_off_one_tone(rows[index * rows.count() / tried]) < 0.1) ++tones;
  }
  return 2 * tones > tried;
}

double median_size(const ConstTensor& vector) {
  std::vector<float> values(static_cast<std::size_t>(vector.shape[0]));
  Line(vector, 0).read(vector.shape[0], values.data());
  const auto middle = values.begin() + vector.shape[0] / 2;
  std::ranges::nth_element(values, middle, {}, [](float value) { return std::abs(value); });
  return std::abs(*middle);
}

}  // namespace

std::string_view survey_layer(const SurveyInputs& in, const Tensor& sizes) {
  constexpr Checker kCheck("survey_layer");
  kCheck.required({"weight", in.weight});
  const Shape shape = kCheck.floats({"weight", in.weight}, {kUnknown, kUnknown});
  kCheck.floats({"bias", in.bias}, {shape[0]});
  if (shape.elements() == 0) kCheck.bad_value("weight must not be empty, got ", shape);
  kCheck.memory({{"weight", in.weight}, {"bias", in.bias}},
                {{"sizes", sizes, {DType::kFloat32, {shape[1]}}, false}}, {});

  const std::vector<double> squares = column_squares(in.weight);
  const double total = std::accumulate(squares.begin(), squares.end(), 0.0);
  const bool tells = total > 0 && std::isfinite(total);
  std::vector<float> found(squares.size(), 1);
  for (std::size_t index = 0; tells && index < found.size(); ++index) {
    const double size = std::sqrt(squares[index] / total * static_cast<double>(shape[1]));
    found[index] = std::max(static_cast<float>(size), kLeastSize);
  }
  Line(sizes, 0).write(shape[1], found.data());
  if (!tells) return {};

  const double row_norm = std::sqrt(total / static_cast<double>(shape[0]));
  if (has_one_sign(in.weight, 1e-6 * row_norm) && !is_identity(in.weight)) {
    return "its weights have one sign, as a filter bank's do, and int8 would lose the signs of "
           "its small results";
  }
  if (is_basis_of_tones(in.weight)) {
    return "its weights are sinusoids, and int8 would drown the quiet frequencies";
  }
  if (is_uneven(found) && !in.can_balance) {
    return "its weights tell of inputs of very different sizes, and int8 would drown the small "
           "ones";
  }
  // A wide layer after a norm can have a large bias for its own sake, as some attention keys do.
  const double bias = in.bias ? median_size(in.bias) : 0;
  if (bias > 8 && (shape[1] < 128 || is_uneven(found) || bias > 16 * row_norm)) {
    return "its large bias tells of inputs far from zero, and int8 would lose their differences";
  }
  return {};
}

void balance_layers(const ConstTensor& sizes, bool same_rows, const Tensor& factors) {
  constexpr Checker kCheck("balance_layers");
  kCheck.required({"sizes", sizes});
  const Shape shape = kCheck.floats({"sizes", sizes}, {kUnknown, kUnknown});
  kCheck.memory({{"sizes", sizes}}, {{"factors", factors, {DType::kFloat32, shape}, false}}, {});

  MatrixLines layers(sizes, false);
  for (std::int64_t first = 0, end = 0; first < shape[0]; first = end) {
    // An input that any of the layers weighs heavily is not a large one.
    std::vector<float> shared = layers[first];
    bool is_needed = is_uneven(shared);
    for (end = first + 1; end < shape[0]; ++end) {
      std::vector<float> wider = layers[end];
      std::ranges::transform(wider, shared, wider.begin(), std::ranges::max);
      const bool will_need = is_needed || is_uneven(layers[end]);
      bool is_safe = true;
      for (std::int64_t each = first; will_need && !same_rows && each <= end; ++each) {
        is_safe = is_safe && unevenness(layers[each], wider) <= kMostUneven;
      }
      if (!is_safe) break;
      shared = std::move(wider);
      is_needed = will_need;
    }
    if (!is_needed) std::ranges::fill(shared, 1.0F);
    for (std::int64_t each = first; each < end; ++each) {
      Line(factors, each * factors.stride(0) * 4).write(shape[1], shared.data());
    }
  }
}

}  // namespace onepass
