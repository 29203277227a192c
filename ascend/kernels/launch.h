#pragma once

// Starts the kernels, from plain C++. Each call returns once the kernel is on the stream.

#include <array>
#include <cstdint>

#include "kernels/tiling.h"

namespace onepass::ascend::kernel {

/// Device addresses, null for an absent tensor: the inputs and then the outputs, in the order of
/// the operator's structures, and last the workspace.
using Addresses = std::array<uint8_t*, 16>;

void launch(const QuantTiling& tiling, const Addresses& at, uint32_t cores, void* stream);
void launch(const LayerNormTiling& tiling, const Addresses& at, uint32_t cores, void* stream);
void launch(const GroupNormTiling& tiling, const Addresses& at, uint32_t cores, void* stream);
void launch(const GateTiling& tiling, const Addresses& at, uint32_t cores, void* stream);
/// `cores` counts AI cores here, and vector cores for the others.
void launch(const RnnTiling& tiling, const Addresses& at, uint32_t cores, void* stream);

}  // namespace onepass::ascend::kernel
