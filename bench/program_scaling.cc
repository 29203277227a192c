// Predicts how a layer scales to more threads than this machine has. It plans the call for so many,
// times each piece on one core, and replays the team's way of sharing them out.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <limits>
#include <vector>

#include "support/programs.h"

namespace onepass::testing {
namespace {

/// Microseconds that are assumed for starting the threads, and for each wait at a phase's end.
constexpr double kPerRegion = 20;
constexpr double kPerPhase = 5;
constexpr int kRepeats = 15;

class Planned final : public Executor {
 public:
  explicit Planned(int threads) : threads_(threads) {}
  int concurrency() const override { return threads_; }
  void run(int /*count*/, Task /*task*/, void* /*state*/) const override { std::abort(); }

 private:
  int threads_;
};

/// The least time of each piece, by phase, and of the checks and the planning around them.
struct Recording {
  std::vector<std::vector<double>> phases;
  double serial = std::numeric_limits<double>::max();
};

template <class Body>
double microseconds(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

Recording record(const ProgramCall& call, int threads) {
  const Planned executor(threads);
  Recording best;
  call.run_with([&](const auto& program, const program::Inputs& in, std::span<const Tensor> out) {
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      std::size_t phase = 0;
      const auto share = [&](std::int64_t pieces, FunctionRef<int, std::int64_t> body) {
        if (repeat == 0) best.phases.emplace_back(pieces, std::numeric_limits<double>::max());
        std::int64_t piece = 0;
        for (double& least : best.phases[phase++]) {
          const double time =
              microseconds([&] { body(static_cast<int>(piece * threads / pieces), piece); });
          least = std::min(least, time);
          ++piece;
        }
      };
      program.rehearse(in, out, {.executor = &executor}, share);
      const auto skip = [](std::int64_t /*pieces*/, FunctionRef<int, std::int64_t> /*body*/) {};
      best.serial =
          std::min(best.serial,
                   microseconds([&] { program.rehearse(in, out, {.executor = &executor}, skip); }));
    }
  });
  return best;
}

/// When a phase ends, if each member takes its own share and then helps with the next ones.
double span(const std::vector<double>& pieces, std::size_t members) {
  const auto start = [&](std::size_t owner) {
    return (pieces.size() * owner + members - 1) / members;
  };
  std::vector<std::size_t> taken(members);
  std::vector<double> ends(members);
  for (std::size_t left = pieces.size(); left > 0; --left) {
    const auto free = std::ranges::min_element(ends);
    auto owner = static_cast<std::size_t>(free - ends.begin());
    while (start(owner) + taken[owner] == start(owner + 1)) owner = (owner + 1) % members;
    *free += pieces[start(owner) + taken[owner]++];
  }
  return std::ranges::max(ends);
}

double critical_path(const Recording& recording, int threads) {
  double path = recording.serial + (threads > 1 ? kPerRegion : 0);
  for (const auto& pieces : recording.phases) {
    path += span(pieces, static_cast<std::size_t>(threads)) + (threads > 1 ? kPerPhase : 0);
  }
  return path;
}

void report(const char* name, const LayerSizes& sizes, std::int64_t tokens) {
  Random random(0);
  const ProgramCall call = transformer_layer(random, sizes, 1, tokens);
  const double alone = critical_path(record(call, 1), 1);
  for (const int threads : {16, 64}) {
    const Recording recording = record(call, threads);
    const double path = critical_path(recording, threads);
    std::printf("%s: %.0f us on 1 thread, %.0f us on %d in %zu phases: %.0f%%\n", name, alone, path,
                threads, recording.phases.size(), 100 * alone / (threads * path));
  }
}

}  // namespace
}  // namespace onepass::testing

int main() {
  onepass::testing::report("BERT-base, 1x512", {768, 12, 12, 3072, false}, 512);
  onepass::testing::report("SmolLM2-360M, a prompt of 256", {960, 15, 5, 2560, true}, 256);
}
