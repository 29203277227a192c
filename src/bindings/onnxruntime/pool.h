#pragma once

#include <atomic>
#include <cstdint>

#include "bindings/onnxruntime/api.h"
#include "onepass/executor.h"

namespace onepass::ort {

/// How many threads a session's pool has. ONNX Runtime does not tell, so a node plans for the whole
/// machine in a few calls, and counts the threads that come. It does so again now and then.
struct PoolSize {
  std::atomic<std::uint32_t> calls = 0;
  std::atomic<int> threads = 1;
};

/// Runs one call's tasks on the session's own pool.
class SessionPool final : public Executor {
 public:
  SessionPool(const OrtKernelContext* context, PoolSize& size);

  int concurrency() const override;
  void run(int count, Task task, void* state) const override;

 private:
  void run_on_pool(int count, Task task, void* state) const;

  const OrtKernelContext* context_;
  PoolSize& size_;
  mutable std::uint32_t turn_ = 0;  ///< this call's place in the cycle of counting and using
};

}  // namespace onepass::ort
