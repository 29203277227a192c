#pragma once

// One vector core: its unified buffer (UB), the queues that share that out, and its flags.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "pipes.h"

namespace onepass::model {

inline constexpr std::int64_t kBlockBytes = 32;

enum class Element : std::uint8_t { kOther, kFloat, kHalf, kBFloat16, kInt32, kInt8, kInt4 };
enum class Position : std::uint8_t { kIn, kOut, kCompute };

/// A place in one of UB's buffers, and the type that it is seen as.
struct Local {
  int buffer = -1;
  std::int64_t offset = 0;  ///< in bytes
  Element element = Element::kOther;
};

class Core {
 public:
  Core(std::int64_t index, std::int64_t count);

  /// The core whose kernel is running.
  static Core& current();
  /// Runs a kernel on each of `count` cores, one after another.
  static void launch(std::int64_t count, const std::function<void()>& kernel);
  /// The size of UB for later launches.
  static inline std::int64_t ub_bytes = 184 * 1024L;

  std::int64_t index() const { return index_; }
  std::int64_t count() const { return count_; }
  Pipes& pipes() { return pipes_; }

  /// Returns the new buffer's number.
  int add_buffer(std::int64_t bytes);
  /// Returns the new queue's number.
  int add_queue(Position position, int depth, int buffers, std::int64_t bytes);
  int allocate(int queue);
  void enqueue(int queue, int buffer);
  int dequeue(int queue);
  void release(int queue, int buffer);

  void set_flag(Pipe from, Pipe to, int id);
  void wait_flag(Pipe from, Pipe to, int id);

  // Accesses by the instruction that was issued last.
  const std::byte* read(const Local& at, std::int64_t bytes, std::int64_t alignment = kBlockBytes);
  std::byte* write(const Local& at, std::int64_t bytes, std::int64_t alignment = kBlockBytes);
  /// A write that leaves garbage in the rest of its last 32 bytes.
  std::byte* write_padded(const Local& at, std::int64_t bytes);
  /// A write that leaves only garbage.
  void clobber(const Local& at, std::int64_t bytes);
  Position position_of(const Local& at);

  /// The factor of casts from int32 to half. 0 until it is set.
  float deq_scale = 0;

 private:
  enum class State : std::uint8_t { kFree, kHeld, kQueued };

  struct Buffer {
    std::int64_t start;
    std::int64_t bytes;
    int queue;
    State state;
    Clock flag{};  ///< set when it was last enqueued or freed
  };

  struct Queue {
    Position position;
    std::size_t depth;
    std::vector<int> free{};
    std::vector<int> pending{};

    Pipe producer() const { return position == Position::kIn ? kCopyIn : kVector; }
    Pipe consumer() const { return position == Position::kIn ? kVector : kCopyOut; }
  };

  struct Block {
    History history;
    std::uint32_t written = 0;  ///< a bit for each byte
  };

  Queue& queue_at(int queue);
  Buffer& held(int buffer);
  Buffer& held_from(int queue, int buffer);
  int take_first(std::vector<int>& buffers, Pipe waiter);
  template <class Visit>
  std::byte* visit(const Local& at, std::int64_t bytes, std::int64_t alignment, const Visit& each);
  void finish() const;

  std::int64_t index_;
  std::int64_t count_;
  Pipes pipes_;
  std::vector<std::byte> bytes_;
  std::vector<Block> blocks_;
  std::vector<Buffer> buffers_;
  std::vector<Queue> queues_;
  std::map<std::array<int, 3>, Clock> flags_;
};

}  // namespace onepass::model
