#include "core.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace onepass::model {
namespace {

using enum Fault::Kind;

constexpr std::size_t kMaxBuffers = 64;
/// There are this many flags for each pair of pipes, and each buffer of a queue takes one.
constexpr int kFlags = 8;

Core* running = nullptr;

struct Memory {
  std::int64_t bytes;
  const char* overflow;
};

Memory memory_at(Position position) {
  switch (position) {
    case Position::kL1:
      return {Core::l1_bytes, "the buffers do not fit L1"};
    case Position::kL0A:
      return {64 * 1024L, "the buffers do not fit L0A"};
    case Position::kL0B:
      return {64 * 1024L, "the buffers do not fit L0B"};
    case Position::kL0C:
      return {128 * 1024L, "the buffers do not fit L0C"};
    default:
      return {Core::ub_bytes, "the buffers do not fit UB"};
  }
}

bool in_ub(Position position) { return position <= Position::kCompute; }

}  // namespace

void join(Clocks& clocks, const Clocks& others) {
  clocks.resize(std::max(clocks.size(), others.size()));
  for (std::size_t core = 0; core < others.size(); ++core) join(clocks[core], others[core]);
}

Core::Running::Running(Core& core) { running = &core; }
Core::Running::~Running() { running = nullptr; }

Pipe Core::Queue::producer() const {
  if (position == Position::kIn || position == Position::kL1) return kCopyIn;
  if (position == Position::kOut) return kVector;
  return position == Position::kL0C ? kMatrix : kLoad;
}

Pipe Core::Queue::consumer() const {
  if (in_ub(position)) return position == Position::kIn ? kVector : kCopyOut;
  if (position == Position::kL1) return kLoad;
  return position == Position::kL0C ? kFixpipe : kMatrix;
}

Core& Core::current() {
  require(running != nullptr, kArgument, "no kernel is running");
  return *running;
}

void Core::finish() const {
  for (const Buffer& buffer : buffers_) {
    require(buffer.queue < 0 || buffer.state == State::kFree, kQueue, "a tensor was never freed");
  }
  require(flags_.empty(), kQueue, "a flag was set and never waited for");
}

int Core::add_buffer(Position position, std::int64_t bytes) {
  const std::int64_t start = std::ssize(bytes_);
  const std::int64_t end = start + round_up(bytes, kBlockBytes);
  require(bytes > 0, kArgument, "InitBuffer needs a size");
  require(in_ub(position) != identity_.cube, kArgument, "this kind of core lacks that memory");
  std::int64_t used = 0;
  for (const Buffer& other : buffers_) {
    if (in_ub(position) || other.position == position) used += other.bytes;
  }
  const Memory memory = memory_at(position);
  require(used + end - start <= memory.bytes, kOverflow, memory.overflow);
  require(position <= Position::kL1 || used % (position == Position::kL0C ? 1024 : 512) == 0,
          kAlignment, "a buffer in L0 is misaligned");
  require(buffers_.size() < kMaxBuffers, kOverflow, "a kernel has at most 64 buffers");
  bytes_.resize(static_cast<std::size_t>(end));
  blocks_.resize(static_cast<std::size_t>(end / kBlockBytes));
  buffers_.push_back({start, end - start, position, -1, State::kHeld});
  return static_cast<int>(buffers_.size()) - 1;
}

int Core::add_queue(Position position, int depth, int buffers, std::int64_t bytes) {
  const auto others = std::ranges::count_if(buffers_, [&](const Buffer& buffer) {
    return buffer.queue >= 0 && queue_at(buffer.queue).position == position;
  });
  require(others + buffers <= kFlags, kQueue, "a position has at most 8 queue buffers");
  const auto number = static_cast<int>(queues_.size());
  queues_.push_back({position, static_cast<std::size_t>(depth)});
  for (int i = 0; i < buffers; ++i) {
    queues_.back().free.push_back(add_buffer(position, bytes));
    buffers_.back().queue = number;
    buffers_.back().state = State::kFree;
  }
  return number;
}

Core::Queue& Core::queue_at(int queue) {
  require(queue >= 0, kQueue, "the queue has no buffers: InitBuffer is missing");
  return queues_[static_cast<std::size_t>(queue)];
}

Core::Buffer& Core::held(int buffer) {
  require(buffer >= 0, kQueue, "the tensor has no buffer");
  Buffer& result = buffers_[static_cast<std::size_t>(buffer)];
  require(result.state == State::kHeld, kQueue, "the tensor is freed, or still in its queue");
  return result;
}

Core::Buffer& Core::held_from(int queue, int buffer) {
  Buffer& result = held(buffer);
  require(result.queue == queue, kQueue, "the tensor belongs to another queue");
  return result;
}

int Core::take_first(std::vector<int>& buffers, Pipe waiter) {
  const int number = buffers.front();
  buffers.erase(buffers.begin());
  Buffer& buffer = buffers_[static_cast<std::size_t>(number)];
  buffer.state = State::kHeld;
  pipes_.wait(waiter, buffer.flag);
  return number;
}

int Core::allocate(int queue) {
  Queue& from = queue_at(queue);
  require(!from.free.empty(), kQueue, "AllocTensor finds no free buffer");
  const int number = take_first(from.free, from.producer());
  const Buffer& buffer = held(number);
  for (std::int64_t at = buffer.start; at < buffer.start + buffer.bytes; at += kBlockBytes) {
    blocks_[static_cast<std::size_t>(at / kBlockBytes)].written = 0;
  }
  return number;
}

void Core::enqueue(int queue, int buffer) {
  Queue& to = queue_at(queue);
  Buffer& given = held_from(queue, buffer);
  require(to.pending.size() < to.depth, kQueue, "EnQue exceeds the queue's depth");
  given.state = State::kQueued;
  given.flag = pipes_.signal(to.producer());
  to.pending.push_back(buffer);
}

int Core::dequeue(int queue) {
  Queue& from = queue_at(queue);
  require(!from.pending.empty(), kQueue, "DeQue finds the queue empty");
  return take_first(from.pending, from.consumer());
}

void Core::release(int queue, int buffer) {
  Queue& to = queue_at(queue);
  Buffer& given = held_from(queue, buffer);
  given.state = State::kFree;
  given.flag = pipes_.signal(to.consumer());
  to.free.push_back(buffer);
}

void Core::set_flag(Pipe from, Pipe to, int id) {
  require(id >= 0 && id < kFlags, kArgument, "an event's number is from 0 to 7");
  require(flags_.emplace(std::array<int, 3>{from, to, id}, pipes_.signal(from)).second, kQueue,
          "SetFlag finds its flag already set");
}

void Core::wait_flag(Pipe from, Pipe to, int id) {
  const auto flag = flags_.find({from, to, id});
  require(flag != flags_.end(), kQueue, "WaitFlag would wait for ever");
  pipes_.wait(to, flag->second);
  flags_.erase(flag);
  scalar_waits_ += from == kVector && to == kScalar ? 1 : 0;
}

Clocks Core::signal_to_cores(Pipe pipe) {
  Clocks own(static_cast<std::size_t>(identity_.number) + 1);
  own.back() = pipes_.signal(pipe);
  join(own, others_);
  return own;
}

void Core::wait_for_cores(const Clocks& clocks) {
  join(others_, clocks);
  // The others may have waited for this core's own pipes.
  const auto self = static_cast<std::size_t>(identity_.number);
  if (self < others_.size()) pipes_.wait(kScalar, others_[self]);
}

bool Core::follows(std::int64_t core, Pipe pipe, std::uint32_t time) const {
  return core < std::ssize(others_) && time <= others_[static_cast<std::size_t>(core)][pipe];
}

/// Calls each(block, mask of its bytes) over a range, and returns the range's first byte.
template <class Visit>
std::byte* Core::visit(const Local& at, std::int64_t bytes, std::int64_t alignment,
                       const Visit& each) {
  const Buffer& buffer = held(at.buffer);
  require(at.offset % alignment == 0, kAlignment, "an operand is misaligned");
  require(at.offset + bytes <= buffer.bytes, kOverflow, "an operand runs past its buffer");
  const std::int64_t first = buffer.start + at.offset;
  const std::int64_t end = first + bytes;
  for (std::int64_t block = first / kBlockBytes * kBlockBytes; block < end; block += kBlockBytes) {
    const std::int64_t low = std::max(first, block) - block;
    const std::int64_t high = std::min(end - block, kBlockBytes);
    each(blocks_[static_cast<std::size_t>(block / kBlockBytes)],
         static_cast<std::uint32_t>((1ULL << high) - (1ULL << low)));
  }
  return bytes_.data() + first;
}

const std::byte* Core::read(const Local& at, std::int64_t bytes, std::int64_t alignment) {
  return visit(at, bytes, alignment, [&](Block& block, std::uint32_t mask) {
    require((block.written & mask) == mask, kUninitialized,
            identity_.cube ? "Mmad finds garbage" : "a read of UB finds garbage");
    pipes_.read(block.history);
  });
}

std::byte* Core::write(const Local& at, std::int64_t bytes, std::int64_t alignment) {
  return visit(at, bytes, alignment, [&](Block& block, std::uint32_t mask) {
    pipes_.write(block.history);
    block.written |= mask;
  });
}

std::byte* Core::write_padded(const Local& at, std::int64_t bytes) {
  return visit(at, bytes, kBlockBytes, [&](Block& block, std::uint32_t mask) {
    pipes_.write(block.history);
    block.written = mask;
  });
}

void Core::clobber(const Local& at, std::int64_t bytes) {
  visit(at, bytes, kBlockBytes, [&](Block& block, std::uint32_t mask) {
    pipes_.write(block.history);
    block.written &= ~mask;
  });
}

const std::byte* Core::peek(const Local& at, std::int64_t bytes) {
  return visit(at, bytes, kBlockBytes, [&](const Block& block, std::uint32_t mask) {
    require((block.written & mask) == mask, kUninitialized, "Mmad adds to garbage");
  });
}

Contents Core::take(const Local& at, std::int64_t bytes) {
  Contents contents;
  visit(at, bytes, kBlockBytes, [&](Block& block, std::uint32_t /*mask*/) {
    pipes_.read(block.history);
    const std::byte* values = bytes_.data() + (&block - blocks_.data()) * kBlockBytes;
    for (std::uint32_t i = 0; i < kBlockBytes; ++i) {
      contents.push_back((block.written >> i & 1U) != 0 ? std::optional(values[i]) : std::nullopt);
    }
  });
  return contents;
}

void Core::put(const Local& at, std::span<const std::optional<std::byte>> contents,
               std::int64_t alignment) {
  auto next = contents.begin();
  visit(at, std::ssize(contents), alignment, [&](Block& block, std::uint32_t /*mask*/) {
    pipes_.write(block.history);
    std::byte* values = bytes_.data() + (&block - blocks_.data()) * kBlockBytes;
    block.written = 0;
    for (std::uint32_t i = 0; i < kBlockBytes; ++i, ++next) {
      values[i] = next->value_or(std::byte{0});
      block.written |= next->has_value() ? 1U << i : 0;
    }
  });
}

Position Core::position_of(const Local& at) { return held(at.buffer).position; }

}  // namespace onepass::model
