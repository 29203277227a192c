#include "launch.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <semaphore>
#include <thread>
#include <utility>
#include <vector>

#include "core.h"
#include "global_memory.h"

namespace onepass::model {
namespace {

using enum Fault::Kind;

constexpr int kFlagIds = 16;
constexpr std::size_t kLargestCount = 15;

Counts counts;

void finish(const Core& core) {
  core.finish();
  const Clock& issued = core.pipes().issued();
  counts.vector_instructions += issued[kVector];
  counts.copies += issued[kCopyIn] + issued[kCopyOut] + issued[kFixpipe];
  counts.scalar_waits += core.scalar_waits();
  counts.products += issued[kMatrix];
}

void begin(std::int64_t count) {
  require(count >= 1 && count <= 65535, kArgument, "a launch takes 1 to 65535 cores");
  counts = {};
  begin_launch();
}

/// Unwinds a core after another has failed.
struct Abandoned : std::exception {};

/// Each core has a thread, and one runs at a time, until it ends or has to wait. So every run is
/// the same, and it is the clocks that find what another order would have broken.
class MixedLaunch {
 public:
  /// Core 3i is a Cube core, and the next two are its vector cores.
  explicit MixedLaunch(std::int64_t count) {
    for (std::int64_t number = 0; number < 3 * count; ++number) {
      const bool cube = number % 3 == 0;
      const std::int64_t index = cube ? number / 3 : number / 3 * 2 + number % 3 - 1;
      members_.emplace_back(Core({number, index, count, cube}));
    }
  }

  void run(const std::function<void()>& kernel) {
    std::vector<std::jthread> threads;
    threads.reserve(members_.size());
    for (Member& member : members_) threads.emplace_back([&] { work(member, kernel); });
    for (bool moved = true; moved && !fault_;) {
      moved = false;
      for (Member& member : members_) {
        if (fault_ || member.ended || (member.awaited && member.awaited->empty())) continue;
        resume(member);
        moved = true;
      }
    }
    if (!fault_ && !std::ranges::all_of(members_, &Member::ended)) {
      fault_ =
          std::make_exception_ptr(Fault(kDeadlock, "every core that is left waits for a flag"));
    }
    for (Member& member : members_) {
      if (!member.ended) resume(member);
    }
    if (fault_) std::rethrow_exception(fault_);
    for (const Member& member : members_) {
      const auto empty = [](const auto& signals) { return signals.second.empty(); };
      require(std::ranges::all_of(member.raised, empty) && std::ranges::all_of(member.sent, empty),
              kQueue, "a cross-core flag was set and never waited for");
      finish(member.core);
    }
  }

  void set(Meeting meeting, Pipe pipe, int id) {
    Member& member = running();
    member.sent[{meeting, id}].push_back(member.core.signal_to_cores(pipe));
    member.products_at_set = member.core.pipes().issued()[kMatrix];
    std::vector<Member*> senders;
    std::vector<Member*> receivers;
    const Core::Identity self = member.core.identity();
    for (Member& other : members_) {
      const Core::Identity it = other.core.identity();
      const bool alike = it.cube == self.cube;
      if (meeting == Meeting::kCubeAndVector && it.number / 3 != self.number / 3) continue;
      if (alike) senders.push_back(&other);
      if (alike == (meeting == Meeting::kAllOfAKind)) receivers.push_back(&other);
    }
    const auto has_sent = [&](Member* sender) { return !sender->sent[{meeting, id}].empty(); };
    if (!std::ranges::all_of(senders, has_sent)) return;
    Clocks merged;
    for (Member* sender : senders) {
      std::deque<Clocks>& sent = sender->sent[{meeting, id}];
      join(merged, sent.front());
      sent.pop_front();
    }
    for (Member* receiver : receivers) {
      require(receiver->raised[id].size() < kLargestCount, kQueue,
              "a cross-core flag counts to 15 at most");
      receiver->raised[id].push_back(merged);
    }
  }

  void wait(int id) {
    Member& member = running();
    if (member.products_at_set) {
      counts.overlapped_products += member.core.pipes().issued()[kMatrix] - *member.products_at_set;
      member.products_at_set.reset();
    }
    std::deque<Clocks>& raised = member.raised[id];
    if (raised.empty()) {
      member.awaited = &raised;
      scheduler_.release();
      await_turn(member);
      member.awaited = nullptr;
    }
    member.core.wait_for_cores(raised.front());
    raised.pop_front();
  }

 private:
  struct Member {
    explicit Member(Core given) : core(std::move(given)) {}

    Core core;
    std::binary_semaphore turn{0};
    std::map<std::pair<Meeting, int>, std::deque<Clocks>> sent;  ///< while others have yet to
    std::map<int, std::deque<Clocks>> raised;
    const std::deque<Clocks>* awaited = nullptr;
    std::optional<std::uint32_t> products_at_set;
    bool ended = false;
  };

  Member& running() {
    return members_[static_cast<std::size_t>(Core::current().identity().number)];
  }

  void resume(Member& member) {
    const Core::Running running(member.core);
    member.turn.release();
    scheduler_.acquire();
  }

  void await_turn(Member& member) {
    member.turn.acquire();
    if (fault_) throw Abandoned();
  }

  void work(Member& member, const std::function<void()>& kernel) {
    try {
      await_turn(member);
      kernel();
    } catch (...) {
      if (!fault_) fault_ = std::current_exception();
    }
    member.ended = true;
    scheduler_.release();
  }

  std::deque<Member> members_;
  std::binary_semaphore scheduler_{0};
  std::exception_ptr fault_;
};

std::unique_ptr<MixedLaunch> mixed;

MixedLaunch& meeting_at(int id) {
  require(mixed != nullptr, kArgument, "cross-core flags need a __mix__ kernel");
  require(id >= 0 && id < kFlagIds, kArgument, "a cross-core flag's number is from 0 to 15");
  return *mixed;
}

}  // namespace

void launch(std::int64_t count, const std::function<void()>& kernel) {
  begin(count);
  mixed.reset();
  for (std::int64_t index = 0; index < count; ++index) {
    Core core({index, index, count, false});
    const Core::Running running(core);
    kernel();
    finish(core);
  }
}

void launch_mixed(std::int64_t count, const std::function<void()>& kernel) {
  begin(count);
  mixed = std::make_unique<MixedLaunch>(count);
  mixed->run(kernel);
}

void set_cross_core_flag(Meeting meeting, Pipe pipe, int id) {
  meeting_at(id).set(meeting, pipe, id);
}

void wait_cross_core_flag(int id) { meeting_at(id).wait(id); }

Counts last_counts() { return counts; }

}  // namespace onepass::model
