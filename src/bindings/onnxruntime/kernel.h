#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "bindings/onnxruntime/node.h"
#include "bindings/onnxruntime/pool.h"

namespace onepass::ort {

/// A node in a session. Several threads may run it at once.
class Kernel {
 public:
  Kernel(const Schema& schema, const OrtKernelInfo* info);

  void compute(OrtKernelContext* context);

 private:
  class Run;

  Node node_;
  std::vector<bool> is_constant_;  ///< for each input
  PoolSize pool_size_;
  std::mutex packing_;
  std::shared_ptr<const void> packed_;
};

}  // namespace onepass::ort
