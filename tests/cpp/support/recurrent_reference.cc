#include "support/recurrent_reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace onepass::testing {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

Values row_of(const Values& values, std::size_t row, std::size_t width) {
  if (values.empty()) return Values(width);
  const auto first = values.begin() + static_cast<std::ptrdiff_t>(row * width);
  return {first, first + static_cast<std::ptrdiff_t>(width)};
}

void put(const Values& row, Values& values, std::size_t index) {
  std::ranges::copy(row, values.begin() + static_cast<std::ptrdiff_t>(index * row.size()));
}

Values values_of(const Array& array) { return array ? array.values() : Values(); }

/// One direction's weights and bias.
class Linear {
 public:
  Linear(const Array& weights, const Array& bias, std::size_t direction, bool quantize)
      : quantize_(quantize) {
    if (!weights) return;
    const auto count = static_cast<std::size_t>(weights.shape()[1]);
    const Values values = weights.values();
    for (std::size_t row = 0; row < count; ++row) {
      rows_.push_back(seen(
          row_of(values, direction * count + row, static_cast<std::size_t>(weights.shape()[2]))));
    }
    bias_ = row_of(values_of(bias), direction, count);
  }

  Values operator()(const Values& given) const {
    const Values input = seen(given);
    Values result = bias_;
    for (std::size_t row = 0; row < rows_.size(); ++row) {
      result[row] += std::inner_product(input.begin(), input.end(), rows_[row].begin(), 0.0);
    }
    return result;
  }

 private:
  Values seen(const Values& row) const { return quantize_ ? through_int8(row) : row; }

  bool quantize_;
  std::vector<Values> rows_;
  Values bias_;
};

struct Cell {
  const Recurrent& call;
  std::size_t units;
  Linear input, hidden, projection;

  double gate(const Values& product, char letter, std::size_t unit) const {
    return product[call.gate_order.find(letter) * units + unit];
  }

  std::array<Values, 5> lstm_step(const Values& x, Values& h, Values& c) const {
    const Values from_x = input(x);
    const Values from_h = hidden(h);
    std::array<Values, 5> gates;
    h.resize(units);
    for (std::size_t unit = 0; unit < units; ++unit) {
      const auto z = [&](char letter) {
        return gate(from_x, letter, unit) + gate(from_h, letter, unit);
      };
      const double i = gates[0].emplace_back(sigmoid(z('i')));
      const double g = gates[1].emplace_back(std::tanh(z('g')));
      const double f = gates[2].emplace_back(sigmoid(z('f') + call.forget_bias));
      c[unit] = f * c[unit] + i * g;
      h[unit] = gates[3].emplace_back(sigmoid(z('o'))) * gates[4].emplace_back(std::tanh(c[unit]));
    }
    if (call.weight_hr) h = projection(h);
    return gates;
  }

  void gru_step(const Values& x, Values& h) const {
    const Values from_x = input(x);
    const Values from_h = hidden(h);
    const auto active = [&](char letter, std::size_t unit) {
      return sigmoid(gate(from_x, letter, unit) + gate(from_h, letter, unit));
    };
    Values reset = h;
    for (std::size_t unit = 0; unit < units; ++unit) reset[unit] *= active('r', unit);
    const Values from_reset = hidden(reset);
    for (std::size_t unit = 0; unit < units; ++unit) {
      const double n =
          std::tanh(gate(from_x, 'n', unit) + (call.linear_before_reset
                                                   ? active('r', unit) * gate(from_h, 'n', unit)
                                                   : gate(from_reset, 'n', unit)));
      h[unit] = (1 - active('z', unit)) * n + active('z', unit) * h[unit];
    }
  }
};

}  // namespace

Values through_int8(Values row) {
  double absmax = 0;
  for (const double value : row) absmax = std::max(absmax, std::abs(value));
  for (double& value : row)
    value = absmax == 0 ? 0 : std::nearbyint(value * 127 / absmax) * absmax / 127;
  return row;
}

RecurrentValues recurrent_reference(const Recurrent& call) {
  const auto size = [](const Array& array, int axis) {
    return static_cast<std::size_t>(array.shape()[axis]);
  };
  const std::size_t steps = size(call.x, 0);
  const std::size_t batch = size(call.x, 1);
  const std::size_t directions = size(call.weight_hh, 0);
  const std::size_t units = size(call.weight_hh, 1) / call.gate_order.size();
  const std::size_t outputs = size(call.weight_hh, 2);
  const Values x = call.x.values();
  RecurrentValues result{Values(steps * batch * directions * outputs),
                         Values(directions * batch * outputs),
                         Values(directions * batch * units),
                         {}};
  result.gates.fill(Values(steps * batch * units));
  for (std::size_t direction = 0; direction < directions; ++direction) {
    const Cell cell{call,
                    units,
                    {call.weight_ih, call.bias_ih, direction, call.quantize},
                    {call.weight_hh, call.bias_hh, direction, call.quantize},
                    {call.weight_hr, {}, direction, call.quantize}};
    const bool backwards = direction == 1 || call.direction == Direction::kReverse;
    for (std::size_t sequence = 0; sequence < batch; ++sequence) {
      const std::size_t state = direction * batch + sequence;
      Values h = row_of(values_of(call.h0), state, outputs);
      Values c = row_of(values_of(call.c0), state, units);
      const std::size_t length =
          call.lengths ? static_cast<std::size_t>(call.lengths.values()[sequence]) : steps;
      for (std::size_t step = 0; step < length; ++step) {
        const std::size_t row = (backwards ? length - 1 - step : step) * batch + sequence;
        if (call.is_lstm()) {
          const auto gates = cell.lstm_step(row_of(x, row, size(call.x, 2)), h, c);
          for (std::size_t k = 0; k < gates.size(); ++k) put(gates[k], result.gates[k], row);
        } else {
          cell.gru_step(row_of(x, row, size(call.x, 2)), h);
        }
        put(h, result.y, row * directions + direction);
      }
      put(h, result.h, state);
      put(c, result.c, state);
    }
  }
  return result;
}

}  // namespace onepass::testing
