#pragma once

// Stands in for torch_npu's header of this name. On the model a kernel has ended when its launch
// returns, so a stream holds nothing.

namespace c10_npu {

struct NPUStream {
  void* stream() const {
    return nullptr;
  }  // NOLINT(readability-convert-member-functions-to-static)
};

inline NPUStream getCurrentNPUStream() { return {}; }

}  // namespace c10_npu
