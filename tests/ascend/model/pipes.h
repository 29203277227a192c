#pragma once

// The model runs each instruction at once, but a device's four pipes run apart. Vector clocks tell
// whether an access is certain to follow the earlier ones that it conflicts with.

#include <algorithm>
#include <array>
#include <cstdint>

#include "fault.h"

namespace onepass::model {

enum Pipe : std::uint8_t { kScalar, kVector, kCopyIn, kCopyOut };

/// For each pipe, a count of its instructions.
using Clock = std::array<std::uint32_t, 4>;

/// The last accesses to some memory.
struct History {
  Clock reads{};
  std::uint32_t written = 0;
  Pipe writer = kScalar;
};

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

  /// What has finished when a flag that this pipe sets now goes up.
  Clock signal(Pipe pipe) {
    wait(pipe, finished_[kScalar]);
    Clock clock = finished_[pipe];
    clock[pipe] = issued_[pipe];
    return clock;
  }

  void wait(Pipe pipe, const Clock& clock) {
    for (std::size_t other = 0; other < clock.size(); ++other) {
      finished_[pipe][other] = std::max(finished_[pipe][other], clock[other]);
    }
  }

  void read(History& history) const {
    require(follows(history.writer, history.written), Fault::Kind::kUnordered,
            "a read may pass the write before it");
    history.reads[current_] = issued_[current_];
  }

  void write(History& history) const {
    require(follows(history.writer, history.written), Fault::Kind::kUnordered,
            "a write may pass the write before it");
    for (const Pipe pipe : {kScalar, kVector, kCopyIn, kCopyOut}) {
      require(follows(pipe, history.reads[pipe]), Fault::Kind::kUnordered,
              "a write may pass the read before it");
    }
    history = {{}, issued_[current_], current_};
  }

 private:
  bool follows(Pipe pipe, std::uint32_t time) const {
    return (pipe == kScalar && current_ == kScalar) || time <= finished_[current_][pipe];
  }

  Clock issued_{};
  std::array<Clock, 4> finished_{};  ///< what each pipe knows to have finished
  Pipe current_ = kScalar;
};

}  // namespace onepass::model
