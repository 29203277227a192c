#pragma once

// One core: its memories, the queues that share them out, and its flags. A vector core has a
// unified buffer (UB), and a Cube core has L1, L0A, L0B and L0C.

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "host/chips.h"
#include "pipes.h"

namespace onepass::model {

inline constexpr std::int64_t kBlockBytes = 32;

enum class Element : std::uint8_t {
  kOther,
  kFloat,
  kHalf,
  kBFloat16,
  kInt32,
  kInt8,
  kInt4,
  kE4M3,
  kE5M2,
  kHiFloat8
};
enum class Position : std::uint8_t { kIn, kOut, kCompute, kL1, kL0A, kL0B, kL0C };

/// A place in one of a core's buffers, and the type that it is seen as.
struct Local {
  int buffer = -1;
  std::int64_t offset = 0;  ///< in bytes
  Element element = Element::kOther;
};

/// Bytes on the move, each empty where it is garbage.
using Contents = std::vector<std::optional<std::byte>>;

/// A clock for each core of a launch, by its number.
using Clocks = std::vector<Clock>;

void join(Clocks& clocks, const Clocks& others);

class Core {
 public:
  struct Identity {
    std::int64_t number;  ///< among all cores of the launch
    std::int64_t index;   ///< among those of its kind
    std::int64_t count;   ///< as the launch gave it
    bool cube;
  };

  /// Makes a core the current one, for as long as it lives.
  struct Running {
    explicit Running(Core& core);
    Running(const Running&) = delete;
    Running& operator=(const Running&) = delete;
    ~Running();
  };

  explicit Core(const Identity& identity) : identity_(identity) {}

  /// The core whose kernel is running.
  static Core& current();
  /// The chip of later launches, and the sizes of its UB and L1.
  static inline const ascend::Chip* chip = &ascend::kAscend910B;
  static inline std::int64_t ub_bytes = chip->ub_bytes;
  static inline std::int64_t l1_bytes = chip->l1_bytes;
  static void become(const ascend::Chip& profile) {
    chip = &profile;
    ub_bytes = profile.ub_bytes;
    l1_bytes = profile.l1_bytes;
  }

  const Identity& identity() const { return identity_; }
  Pipes& pipes() { return pipes_; }
  const Pipes& pipes() const { return pipes_; }
  /// How often the scalar unit has waited for the vector unit.
  std::int64_t scalar_waits() const { return scalar_waits_; }
  /// Refuses a kernel that has left a tensor or a flag behind.
  void finish() const;

  /// Returns the new buffer's number.
  int add_buffer(Position position, std::int64_t bytes);
  /// Returns the new queue's number.
  int add_queue(Position position, int depth, int buffers, std::int64_t bytes);
  int allocate(int queue);
  void enqueue(int queue, int buffer);
  int dequeue(int queue);
  void release(int queue, int buffer);

  void set_flag(Pipe from, Pipe to, int id);
  void wait_flag(Pipe from, Pipe to, int id);

  /// What has finished on all cores when a cross-core flag that this pipe sets now goes up.
  Clocks signal_to_cores(Pipe pipe);
  void wait_for_cores(const Clocks& clocks);
  /// Whether this core has waited for that instruction of another.
  bool follows(std::int64_t core, Pipe pipe, std::uint32_t time) const;

  // Accesses by the instruction that was issued last.
  const std::byte* read(const Local& at, std::int64_t bytes, std::int64_t alignment = kBlockBytes);
  std::byte* write(const Local& at, std::int64_t bytes, std::int64_t alignment = kBlockBytes);
  /// A write that leaves garbage in the rest of its last 32 bytes.
  std::byte* write_padded(const Local& at, std::int64_t bytes);
  /// A write that leaves only garbage.
  void clobber(const Local& at, std::int64_t bytes);
  /// A read by an instruction that goes on to write the same bytes.
  const std::byte* peek(const Local& at, std::int64_t bytes);
  /// A read and a write that carry garbage along.
  Contents take(const Local& at, std::int64_t bytes);
  void put(const Local& at, std::span<const std::optional<std::byte>> contents,
           std::int64_t alignment);
  Position position_of(const Local& at);

  /// The factor of casts from int32 to half. 0 until it is set.
  float deq_scale = 0;

 private:
  enum class State : std::uint8_t { kFree, kHeld, kQueued };

  struct Buffer {
    std::int64_t start;
    std::int64_t bytes;
    Position position;
    int queue;
    State state;
    Clock flag{};  ///< set when it was last enqueued or freed
  };

  struct Queue {
    Position position;
    std::size_t depth;
    std::vector<int> free{};
    std::vector<int> pending{};

    Pipe producer() const;
    Pipe consumer() const;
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

  Identity identity_;
  Pipes pipes_;
  Clocks others_;  ///< what this core has waited for
  std::int64_t scalar_waits_ = 0;
  std::vector<std::byte> bytes_;
  std::vector<Block> blocks_;
  std::vector<Buffer> buffers_;
  std::vector<Queue> queues_;
  std::map<std::array<int, 3>, Clock> flags_;
};

}  // namespace onepass::model
