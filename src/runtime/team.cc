#include "runtime/team.h"

#include <algorithm>
#include <memory>
#include <thread>
#include <utility>

#include "runtime/buffer.h"
#include "runtime/crowding.h"
#include "runtime/parallel.h"

namespace onepass {
namespace {

/// A microsecond or two: how long a piece's owner has to claim it.
constexpr int kSpinsBeforeTaking = 64;
constexpr int kSpinsBetweenYields = 2048;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("isb");
#endif
}

}  // namespace

/// One for each slice of a team. Its counters are apart, since others poll only `done`.
struct Member::Shared {
  alignas(kCacheLine) std::atomic<std::int64_t> claimed = 0;  ///< phases
  std::atomic<std::int64_t> next = 0;  ///< of its share, with pieces counted through all phases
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
  note_waiting(now - since);
  if (now - since > 2 * kStall) stalled_ += now - since;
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

void Member::share(std::int64_t pieces, FunctionRef<int, std::int64_t> body) {
  if (shared_ == nullptr) {
    for (std::int64_t piece = 0; piece < pieces; ++piece) body(0, piece);
    return;
  }
  if (pieces == 0) return;
  const std::int64_t before = std::exchange(pieces_, pieces_ + pieces);
  phase([&](int slice) {
    for (int offset = 0; offset < slices_; ++offset) {
      const int owner = (slice + offset) % slices_;
      const std::int64_t first = before + ceil_div(pieces * owner, slices_);
      const std::int64_t end = before + ceil_div(pieces * (owner + 1), slices_);
      if (first == end) continue;
      std::atomic<std::int64_t>& next = shared_[owner].next;
      for (std::int64_t seen = next.load(std::memory_order_relaxed); seen < end;) {
        const std::int64_t piece = std::max(seen, first);
        if (!next.compare_exchange_weak(seen, piece + 1, std::memory_order_relaxed)) continue;
        body(slice, piece - before);
        seen = piece + 1;
      }
    }
  });
}

void run_teams(const Context& context, const Teams& teams, std::byte* scratch,
               FunctionRef<int, std::int64_t, Member&> body) {
  if (teams.slices == 1) {
    std::atomic<std::int64_t> next = 0;
    run_tasks(context, teams.count, [&](int task) {
      for (std::int64_t chain = next++; chain < teams.chains; chain = next++) {
        Member member(nullptr, 1, 0);
        body(task, chain, member);
      }
    });
    return;
  }
  static_assert(sizeof(Member::Shared) == 3 * kCacheLine);
  auto* all = reinterpret_cast<Member::Shared*>(scratch);
  std::uninitialized_default_construct_n(all, teams.tasks());
  run_tasks(context, teams.tasks(), [&](int task) {
    const int team = task / teams.slices;
    Member::Shared* shared = all + std::int64_t{team} * teams.slices;
    if (shared->finished.load(std::memory_order_relaxed)) return;
    Member member(shared, teams.slices, task % teams.slices);
    member.joined_ = Clock::now();
    body(team, team, member);
    if (member.active()) shared->finished.store(true, std::memory_order_relaxed);
  });
}

}  // namespace onepass
