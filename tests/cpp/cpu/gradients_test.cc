// The backward kernels against guard pages, in every layout and at any number of threads. Each is
// held to a finite difference here; tests/python holds every gradient to float64.

#include "schema/gradients.h"

#include <cmath>
#include <numeric>

#include "support/tester.h"

namespace onepass::testing {
namespace {

using DType::kFloat32;
using Forward = std::function<Array(const Array&)>;

double dot(const Array& a, const Array& b) {
  const Values left = a.values();
  return std::inner_product(left.begin(), left.end(), b.values().begin(), 0.0);
}

/// Checks output 0, the gradient of x, along itself.
std::function<void(const Arrays&)> along_itself(const Array& x, const Array& dy,
                                                const Forward& forward) {
  return [=](const Arrays& out) {
    const double squares = dot(out[0], out[0]);
    const double step = 3e-3 * std::sqrt(static_cast<double>(x.shape().elements()) / squares);
    const auto loss = [&](double distance) {
      Values moved = x.values();
      const Values direction = out[0].values();
      for (std::size_t i = 0; i < moved.size(); ++i) moved[i] += distance * direction[i];
      return dot(forward({kFloat32, x.shape(), moved}), dy);
    };
    EXPECT_NEAR((loss(step) - loss(-step)) / (2 * step), squares, 0.01 * squares);
  };
}

class Gradients : public ::testing::Test {
 protected:
  Array normal(const Shape& shape) { return random_.normal(kFloat32, shape); }

  Scenario norm(const Shape& shape) {
    const Array x = normal(shape), dy = normal(shape), gamma = normal({shape[-1]});
    return {.inputs = {dy, x, gamma},
            .outputs = {x.type(), gamma.type(), gamma.type()},
            .run =
                [](const Inputs& in, const Outputs& out, const Context& context) {
                  norm_backward({in[0], in[1], {}, in[2]}, {out[0], out[1], out[2]},
                                {false, 0.1, -1, 0}, context);
                },
            .check = along_itself(x, dy, [=](const Array& at) {
              Array y(at.type());
              layer_norm({at.view(), gamma.view()}, {y.view()}, {0.1});
              return y;
            })};
  }

  Scenario gate(const Shape& shape) {
    const Array x = normal(shape.with(-1, 2 * shape[-1])), dy = normal(shape);
    const Array bias = normal({2 * shape[-1]});
    return {.inputs = {dy, x, bias},
            .outputs = {x.type(), bias.type()},
            .run =
                [](const Inputs& in, const Outputs& out, const Context& context) {
                  gate_backward(in[0], {in[1], in[2]}, {out[0], out[1]}, {Activation::kGeluTanh},
                                context);
                },
            .check = along_itself(x, dy, [=](const Array& at) {
              Array y(dy.type());
              bias_gate_gelu({at.view(), bias.view()}, y.view());
              return y;
            })};
  }

  Scenario groups(const Shape& shape) {
    static constexpr GroupNormOptions kOptions{2, 0.1, 0, Activation::kSilu, true};
    const Array x = normal(shape), dy = normal(shape), gamma = normal({shape[1]});
    const auto forward = [=](const Array& at) {
      Arrays out{Array(at.type()), Array({kFloat32, {shape[0], 2}}),
                 Array({kFloat32, {shape[0], 2}})};
      group_norm({at.view(), gamma.view()}, {out[0].view(), out[1].view(), out[2].view()},
                 kOptions);
      return out;
    };
    return {.inputs = {dy, x, gamma, forward(x)[1], forward(x)[2]},
            .outputs = {x.type(), gamma.type()},
            .run =
                [](const Inputs& in, const Outputs& out, const Context& context) {
                  group_norm_backward({in[0], {in[1], in[2]}, in[3], in[4]}, {out[0], out[1]},
                                      kOptions, context);
                },
            .check = along_itself(x, dy, [=](const Array& at) { return forward(at)[0]; }),
            .bases = {Layout::kAtEnd, Layout::kChannelsLast}};
  }

  Scenario lstm(std::int64_t units) {
    const Array w = random_.normal(kFloat32, {2, 4 * units, 5}, 0, 0.3);
    const Array r = random_.normal(kFloat32, {2, 4 * units, units}, 0, 0.1);
    const Lstm layer({w.view(), r.view()}, {.direction = Direction::kBidirectional});
    const Array x = normal({9, 5}), dy = normal({9, 2 * units});
    const Array sizes(DType::kInt64, {4}, {3, 3, 2, 1});
    const auto forward = [=](const ConstTensor& at) {
      const auto [types, tape] = RecurrentTraining(layer).infer({at, sizes.view()});
      Arrays out{Array(types.y), Array(types.h), Array(types.c), Array(tape)};
      RecurrentTraining(layer).forward(
          {at, sizes.view()}, {}, {},
          {{out[0].view(), out[1].view(), out[2].view()}, out[3].view()}, {});
      return out;
    };
    const TensorType state = forward(x.view())[1].type();
    const TensorType bias{kFloat32, {2, 4 * units}};
    return {.inputs = {x, dy, w, r},
            .outputs = {x.type(), state, state, w.type(), r.type(), bias},
            .run =
                [=](const Inputs& in, const Outputs& out, const Context& context) {
                  const RecurrentTraining training(layer);
                  const PackedSteps steps{in[0], sizes.view()};
                  Array workspace(training.backward_workspace(steps));
                  training.backward(
                      {steps, forward(in[0])[3].view(), {in[2], in[3]}, {in[1]}},
                      {out[0], out[1], out[2], {out[3], out[4]}, out[5], {}, workspace.view()},
                      context);
                },
            .check = along_itself(x, dy, [=](const Array& at) { return forward(at.view())[0]; })};
  }

  Random random_{3};
};

TEST_F(Gradients, EveryTailLength) {
  for (std::int64_t width = 2; width < 70; ++width) {
    SCOPED_TRACE(width);
    for (const Scenario& scenario :
         {norm({3, width}), gate({3, width}), groups({2, 2 * width, width % 5 + 2}),
          groups({1, 4, width})}) {
      test_instruction_sets(scenario);
    }
    if (width % 8 == 1) test_instruction_sets(lstm(width));
  }
}

TEST_F(Gradients, EveryLayoutAndThreadCount) {
  for (const Shape& shape : {Shape{3, 100, 70}, {5, 5000}, {5000, 6}}) {
    SCOPED_TRACE(to_string(shape));
    test_everywhere(norm(shape));
    test_everywhere(gate(shape));
  }
}

}  // namespace
}  // namespace onepass::testing
