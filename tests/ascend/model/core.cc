#include "core.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "global_memory.h"

namespace onepass::model {
namespace {

using enum Fault::Kind;

constexpr std::size_t kMaxBuffers = 64;
/// There are this many flags for each pair of pipes, and each buffer of a queue takes one.
constexpr int kFlags = 8;

Core* running = nullptr;

}  // namespace

Core::Core(std::int64_t index, std::int64_t count) : index_(index), count_(count) {}

Core& Core::current() {
  require(running != nullptr, kArgument, "no kernel is running");
  return *running;
}

void Core::launch(std::int64_t count, const std::function<void()>& kernel) {
  require(count >= 1 && count <= 65535, kArgument, "a launch takes 1 to 65535 cores");
  begin_launch();
  for (std::int64_t index = 0; index < count; ++index) {
    Core core(index, count);
    running = &core;
    try {
      kernel();
    } catch (...) {
      running = nullptr;
      throw;
    }
    running = nullptr;
    core.finish();
  }
}

void Core::finish() const {
  for (const Buffer& buffer : buffers_) {
    require(buffer.queue < 0 || buffer.state == State::kFree, kQueue, "a tensor was never freed");
  }
  require(flags_.empty(), kQueue, "a flag was set and never waited for");
}

int Core::add_buffer(std::int64_t bytes) {
  const std::int64_t start = std::ssize(bytes_);
  const std::int64_t end = start + round_up(bytes, kBlockBytes);
  require(bytes > 0, kArgument, "InitBuffer needs a size");
  require(end <= ub_bytes, kOverflow, "the buffers do not fit UB");
  require(buffers_.size() < kMaxBuffers, kOverflow, "a kernel has at most 64 buffers");
  bytes_.resize(static_cast<std::size_t>(end));
  blocks_.resize(static_cast<std::size_t>(end / kBlockBytes));
  buffers_.push_back({start, end - start, -1, State::kHeld});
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
    queues_.back().free.push_back(add_buffer(bytes));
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
}

/// Calls each(block, mask of its bytes) over a range, and returns the range's first byte.
template <class Visit>
std::byte* Core::visit(const Local& at, std::int64_t bytes, std::int64_t alignment,
                       const Visit& each) {
  const Buffer& buffer = held(at.buffer);
  require(at.offset % alignment == 0, kAlignment, "an operand in UB is misaligned");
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
    require((block.written & mask) == mask, kUninitialized, "a read of UB finds garbage");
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

Position Core::position_of(const Local& at) {
  const int queue = held(at.buffer).queue;
  return queue < 0 ? Position::kCompute : queue_at(queue).position;
}

}  // namespace onepass::model
