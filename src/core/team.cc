#include "core/team.h"

#include <algorithm>
#include <ctime>
#include <memory>
#include <thread>

#include "core/buffer.h"
#include "core/parallel.h"

namespace onepass {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::nanoseconds;

/// A microsecond or two: how long a piece's owner has to claim it.
constexpr int kSpinsBeforeTaking = 64;
constexpr int kSpinsBetweenYields = 2048;
/// A wait this long means that a thread has lost its core.
constexpr nanoseconds kStall = std::chrono::milliseconds(1);
constexpr nanoseconds kLongestPause = std::chrono::seconds(1);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("isb");
#endif
}

/// Grows while the calling thread is not running.
nanoseconds time_off_core() {
  timespec used{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return Clock::now().time_since_epoch() - std::chrono::seconds(used.tv_sec) -
         nanoseconds(used.tv_nsec);
}

/// Remembers, for the whole process, that parallel regions lose time waiting for cores.
class Crowding {
 public:
  void report(nanoseconds lost, nanoseconds whole) {
    if (lost < std::max(kStall, whole / 3)) return;
    const Clock::time_point now = Clock::now();
    // One proves nothing: a thread that was asleep may wake on the caller's own core. It takes
    // another, before threads can have made up for the first.
    if (now - whole > repaid_.exchange(now + 2 * lost, std::memory_order_relaxed)) return;
    // Each try also costs what the idle threads spin away afterwards, so one that fails soon after
    // the last pause makes the next pause longer.
    const nanoseconds last = pause_.load(std::memory_order_relaxed);
    const bool again = now < until_.load(std::memory_order_relaxed) + last;
    const nanoseconds pause =
        std::min(kLongestPause, std::max(16 * lost, again ? 4 * last : nanoseconds()));
    pause_.store(pause, std::memory_order_relaxed);
    until_.store(now + pause, std::memory_order_relaxed);
    lost_.store(lost, std::memory_order_relaxed);
  }

  /// Whether a call would now lose more by its threads than it gains.
  bool spoils(const Teams& teams) const {
    return teams.work * teams.tasks() <
               16 * static_cast<double>(lost_.load(std::memory_order_relaxed).count()) &&
           Clock::now() < until_.load(std::memory_order_relaxed);
  }

 private:
  std::atomic<Clock::time_point> until_{};
  std::atomic<Clock::time_point> repaid_{};
  std::atomic<nanoseconds> pause_{};
  std::atomic<nanoseconds> lost_{};
};

Crowding crowding;

}  // namespace

/// One for each slice of a team. Its counters are apart, since others poll only `done`.
struct Member::Shared {
  alignas(kCacheLine) std::atomic<std::int64_t> claimed = 0;  ///< phases
  alignas(kCacheLine) std::atomic<std::int64_t> done = 0;
  // In a team's first entry only:
  alignas(kCacheLine) std::atomic<int> survivor = -1;  ///< the member that goes on alone
  std::atomic<bool> finished = false;
};

std::int64_t Teams::scratch_bytes() const { return slices == 1 ? 0 : tasks() * 3 * kCacheLine; }

bool Member::take(int slice, FunctionRef<int> piece) {
  std::int64_t expected = phase_;
  std::atomic<std::int64_t>& claimed = shared_[slice].claimed;
  if (claimed.load(std::memory_order_relaxed) != expected ||
      !claimed.compare_exchange_strong(expected, phase_ + 1, std::memory_order_relaxed)) {
    return false;
  }
  piece(slice);
  shared_[slice].done.store(phase_ + 1, std::memory_order_release);
  return true;
}

/// Returns whether it ran the piece itself.
bool Member::await(int slice, FunctionRef<int> piece) {
  Clock::time_point since{};
  for (std::int64_t spins = 0; shared_[slice].done.load(std::memory_order_acquire) <= phase_;
       ++spins) {
    if (spins == (covering_ ? 0 : kSpinsBeforeTaking) && take(slice, piece)) return true;
    relax();
    if (spins % kSpinsBetweenYields == kSpinsBetweenYields - 1) {
      if (since == Clock::time_point()) since = Clock::now();
      std::this_thread::yield();
    }
  }
  if (since == Clock::time_point()) return false;
  const Clock::time_point now = Clock::now();
  if (now - since > kStall) stalled_ += now - since;
  // Members that keep losing their cores hold each other up: one alone is faster.
  if (stalled_ > (now - joined_) / 3) {
    int nobody = -1;
    shared_->survivor.compare_exchange_strong(nobody, index_, std::memory_order_relaxed);
  }
  return false;
}

void Member::phase(FunctionRef<int> piece) {
  if (shared_ == nullptr) {
    for (int slice = 0; slice < slices_; ++slice) piece(slice);
    return;
  }
  const int survivor = shared_->survivor.load(std::memory_order_relaxed);
  active_ = active_ && (survivor < 0 || survivor == index_);
  if (!active_) return;
  take(index_, piece);
  bool covered = false;
  for (int offset = 1; offset <= slices_; ++offset) {
    covered |= await((index_ + offset) % slices_, piece);
  }
  covering_ = covered;
  ++phase_;
}

/// One call of run_teams.
class Region {
 public:
  using Body = FunctionRef<int, std::int64_t, Member&>;

  Region(const Teams& teams, Body body) : teams_(teams), body_(body), unfinished_(teams.chains) {}

  void run_alone() const {
    for (std::int64_t chain = 0; chain < teams_.chains; ++chain) {
      Member member(nullptr, teams_.slices, 0);
      body_(0, chain, member);
    }
  }

  void run_together(const Context& context, std::byte* scratch) {
    static_assert(sizeof(Member::Shared) == 3 * kCacheLine);
    auto* shared = reinterpret_cast<Member::Shared*>(scratch);
    if (teams_.slices > 1) std::uninitialized_default_construct_n(shared, teams_.tasks());
    const Clock::time_point start = Clock::now();
    run_tasks(context, teams_.tasks(), [&](int task) {
      if (!started_.exchange(true, std::memory_order_relaxed)) lost_ = Clock::now() - start;
      if (teams_.slices > 1) {
        join(shared + task / teams_.slices * teams_.slices, task);
      } else {
        claim_chains(task);
      }
    });
    const Clock::time_point now = Clock::now();
    crowding.report(lost_ + nanoseconds(stalled_) + (now - end_), now - start);
  }

 private:
  void claim_chains(int task) {
    // Chains do not wait for each other, so only the clocks tell that a thread lost its core.
    const bool timed = teams_.work > static_cast<double>(kStall.count());
    const nanoseconds before = timed ? time_off_core() : nanoseconds();
    for (std::int64_t chain = next_++; chain < teams_.chains; chain = next_++) {
      Member member(nullptr, 1, 0);
      body_(task, chain, member);
      finish_chain();
    }
    if (timed) stalled_ += (time_off_core() - before).count() / (teams_.count - 1);
  }

  void join(Member::Shared* shared, int task) {
    if (shared->finished.load(std::memory_order_relaxed)) return;
    Member member(shared, teams_.slices, task % teams_.slices);
    member.joined_ = Clock::now();
    body_(task / teams_.slices, task / teams_.slices, member);
    stalled_ += member.stalled_.count();
    if (member.active() && !shared->finished.exchange(true)) finish_chain();
  }

  void finish_chain() {
    if (--unfinished_ == 0) end_ = Clock::now();
  }

  const Teams& teams_;
  Body body_;
  std::atomic<std::int64_t> next_ = 0;
  std::atomic<std::int64_t> unfinished_;
  std::atomic<std::int64_t> stalled_ = 0;
  std::atomic<bool> started_ = false;
  nanoseconds lost_{};       ///< before the first task began
  Clock::time_point end_{};  ///< of the last chain
};

void run_teams(const Context& context, const Teams& teams, std::byte* scratch,
               FunctionRef<int, std::int64_t, Member&> body) {
  Region region(teams, body);
  if (teams.tasks() == 1 || crowding.spoils(teams)) {
    region.run_alone();
  } else {
    region.run_together(context, scratch);
  }
}

}  // namespace onepass
