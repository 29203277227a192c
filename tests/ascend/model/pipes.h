#pragma once

// The model runs each instruction at once, but a device's pipes run apart. Vector clocks tell
// whether an access is certain to follow the earlier ones that it conflicts with.

#include <algorithm>
#include <array>
#include <cstdint>

#include "fault.h"

namespace onepass::model {

/// A vector core has the first four. A Cube core has kScalar, kCopyIn and the last three.
enum Pipe : std::uint8_t { kScalar, kVector, kCopyIn, kCopyOut, kLoad, kMatrix, kFixpipe, kPipes };

/// For each pipe, a count of its instructions.
using Clock = std::array<std::uint32_t, kPipes>;

inline void join(Clock& clock, const Clock& other) {
  for (std::size_t pipe = 0; pipe < kPipes; ++pipe)
    clock[pipe] = std::max(clock[pipe], other[pipe]);
}

/// The last accesses to some of a core's own memory.
struct History {
  Clock reads{};
  std::uint32_t written = 0;
  Pipe writer = kScalar;
};

inline constexpr const char* kReadPassesWrite = "a read may pass the write before it";
inline constexpr const char* kWritePassesWrite = "a write may pass the write before it";
inline constexpr const char* kWritePassesRead = "a write may pass the read before it";

class Pipes {
 public:
  /// Starts an instruction. The scalar unit issues it, so it follows whatever that has waited for.
  void issue(Pipe pipe) {
    current_ = pipe;
    ++issued_[pipe];
    wait(pipe, finished_[kScalar]);
    // The compiler orders vector instructions among themselves, and the hardware scalar ones.
    if (pipe == kVector) finished_[pipe][pipe] = issued_[pipe];
  }

  Pipe current() const { return current_; }
  const Clock& issued() const { return issued_; }

  /// What has finished when a flag that this pipe sets now goes up.
  Clock signal(Pipe pipe) {
    wait(pipe, finished_[kScalar]);
    Clock clock = finished_[pipe];
    clock[pipe] = issued_[pipe];
    return clock;
  }

  void wait(Pipe pipe, const Clock& clock) { join(finished_[pipe], clock); }

  /// Whether the current instruction is certain to start after that one has finished.
  bool follows(Pipe pipe, std::uint32_t time) const {
    return (pipe == kScalar && current_ == kScalar) || time <= finished_[current_][pipe];
  }

  void read(History& history) const {
    require(follows(history.writer, history.written), Fault::Kind::kUnordered, kReadPassesWrite);
    history.reads[current_] = issued_[current_];
  }

  void write(History& history) const {
    require(follows(history.writer, history.written), Fault::Kind::kUnordered, kWritePassesWrite);
    for (std::uint8_t pipe = 0; pipe < kPipes; ++pipe) {
      require(follows(Pipe{pipe}, history.reads[pipe]), Fault::Kind::kUnordered, kWritePassesRead);
    }
    history = {{}, issued_[current_], current_};
  }

 private:
  Clock issued_{};
  std::array<Clock, kPipes> finished_{};  ///< what each pipe knows to have finished
  Pipe current_ = kScalar;
};

}  // namespace onepass::model
