#pragma once

#include <vector>

#include "onepass/shape.h"

namespace onepass::testing {

/// Shapes that take a row operator through each plan and past each block size. Last axes are
/// multiples of 4, so that they can be halved and still packed.
inline const std::vector<Shape> kRowShapes{
    {36},      {3, 2, 5, 44}, {131, 260}, {0, 64},
    {5, 4132}, {3, 16420},    {1, 70004}, {1, 1, 2, 1, 2, 1, 2, 12},
};

}  // namespace onepass::testing
