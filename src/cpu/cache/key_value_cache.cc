#include "cpu/cache/key_value_cache.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "base/strided.h"
#include "cpu/quantize/quantize_kernels.h"
#include "cpu/simd/line.h"
#include "cpu/simd/row_scale.h"
#include "runtime/buffer.h"
#include "runtime/float_mode.h"

namespace onepass {
namespace {

using cpu::kBlockTokens;
using SharedBlock = std::shared_ptr<std::byte>;

/// They keep the arithmetic on sizes within 64 bits, and a score's sum within 32.
constexpr std::int64_t kMostCached = std::int64_t{1} << 31;
constexpr std::int64_t kMostCachedHeads = 1 << 16;
constexpr std::int64_t kMostCachedDepth = 512;
constexpr float kMostBalance = 1 << 20;

SharedBlock new_block(std::int64_t bytes, const std::byte* original) {
  SharedBlock block = allocate(kCache.op(), bytes);
  if (original == nullptr) {
    std::fill_n(block.get(), bytes, std::byte{0});
  } else {
    std::copy_n(original, bytes, block.get());
  }
  return block;
}

/// Taking a copy orders this thread after those that have let go of the block.
bool is_shared(const SharedBlock& block) { return SharedBlock(block).use_count() > 2; }

/// Calls body(entry, line) for each head of each token of the keys, and then of the values.
template <class Body>
void for_each_entry(const ConstTensor& keys, const ConstTensor& values, std::int64_t first,
                    const Body& body) {
  for (const bool is_value : {false, true}) {
    const ConstTensor& all = is_value ? values : keys;
    for (std::int64_t sequence = 0; sequence < all.shape[0]; ++sequence) {
      for (std::int64_t head = 0; head < all.shape[1]; ++head) {
        for (std::int64_t token = 0; token < all.shape[2]; ++token) {
          const std::int64_t offset =
              sequence * all.stride(0) + head * all.stride(1) + token * all.stride(2);
          body(KeyValueCache::Entry{sequence, first + token, head, is_value},
               Line(all, offset * size_of(all.dtype)));
        }
      }
    }
  }
}

/// Leaves out those of the first `doubtful` tokens that are all zeros.
std::vector<KeyValueCache::Arrival> arrivals_of(const ConstTensor& keys, const ConstTensor& values,
                                                std::int64_t doubtful) {
  const std::int64_t count = keys.shape[2];
  const std::int64_t depth = keys.shape[3];
  std::vector is_real(static_cast<std::size_t>(keys.shape[0] * count), false);
  const auto real = [&](std::int64_t sequence, std::int64_t token) {
    return is_real[static_cast<std::size_t>(sequence * count + token)];
  };
  std::array<float, kMostCachedDepth> numbers{};
  for_each_entry(keys, values, 0, [&](const KeyValueCache::Entry& entry, const Line& line) {
    if (entry.position < doubtful) line.read(depth, numbers.data());
    if (entry.position >= doubtful ||
        std::count(numbers.data(), numbers.data() + depth, 0) < depth) {
      real(entry.sequence, entry.position) = true;
    }
  });
  std::vector<KeyValueCache::Arrival> arrivals;
  for (std::int64_t sequence = 0; sequence < keys.shape[0]; ++sequence) {
    auto& [runs, first_real] = arrivals.emplace_back();
    for (std::int64_t token = 0; token < count; ++token) {
      if (!real(sequence, token)) continue;
      if (runs.empty()) first_real = token;
      if (runs.empty() || runs.back().end() < token) runs.push_back({token, 0});
      ++runs.back().count;
    }
  }
  return arrivals;
}

}  // namespace

bool KeyValueCache::Sequence::lacks(std::int64_t position) const {
  const auto gap = std::ranges::upper_bound(gaps, position, {}, &Range::end);
  return gap != gaps.end() && gap->first <= position;
}

KeyValueCache::KeyValueCache(std::int64_t sequences, std::int64_t heads, std::int64_t depth,
                             std::int64_t window, const ConstTensor& balance,
                             std::int64_t forgotten)
    : heads_(heads),
      layout_(std::clamp<std::int64_t>(depth, 0, kMostCachedDepth)),
      window_(window),
      length_(forgotten),
      first_(forgotten) {
  if (forgotten < 0 || forgotten > kMostCached) {
    kCache.bad_value("it can start after up to 2^31 tokens, got ", forgotten);
  }
  if (sequences < 0 || sequences > kMostCached || window < 0) {
    kCache.bad_value("it needs up to 2^31 sequences and no negative window, got ", sequences,
                     " and ", window);
  }
  if (heads < 1 || heads > kMostCachedHeads || depth < 1 || depth > kMostCachedDepth) {
    kCache.bad_value("it holds from 1 to ", kMostCachedHeads, " heads of size 1 to ",
                     kMostCachedDepth, ", got ", heads, " of size ", depth);
  }
  kCache.floats({"balance", balance}, {heads, depth});
  kCache.memory({{"balance", balance}}, {}, {});
  const auto count = static_cast<std::size_t>(heads * depth);
  std::vector<float> factors(2 * count + cpu::kLongestChunk, 1.0F);
  if (balance) {
    Line(balance, 0)
        .read({heads, depth}, balance.stride(0) * size_of(balance.dtype), factors.data(), depth);
  }
  for (std::size_t index = 0; index < count; ++index) {
    if (!(factors[index] >= 1 / kMostBalance && factors[index] <= kMostBalance)) {
      kCache.bad_value("balance must be from 2^-20 to 2^20, got ", factors[index]);
    }
    factors[count + index] = 1 / factors[index];
  }
  balance_ = std::make_shared<const std::vector<float>>(std::move(factors));
  sequences_.resize(static_cast<std::size_t>(sequences));
}

std::int64_t KeyValueCache::first_needed(std::int64_t position) const {
  return window_ == 0 ? 0 : std::max<std::int64_t>(position - window_ + 1, 0);
}

std::int64_t KeyValueCache::padding_end() const {
  std::int64_t end = 0;
  for (const Sequence& sequence : sequences_) {
    if (!sequence.gaps.empty()) end = std::max(end, sequence.gaps.back().end());
  }
  return end;
}

std::int64_t KeyValueCache::bytes() const {
  std::unordered_set<const std::byte*> blocks;
  for (const Sequence& sequence : sequences_) {
    for (const SharedBlock& block : sequence.blocks) blocks.insert(block.get());
  }
  return std::ssize(blocks) * heads_ * layout_.bytes();
}

void KeyValueCache::grow(Sequence& sequence, std::int64_t count, const Arrival& arrival) const {
  std::int64_t next = 0;
  const auto leave_out = [&](std::int64_t end) {
    if (end > next) sequence.gaps.push_back({length_ + next, end - next});
  };
  for (const Range& run : arrival.runs) {
    leave_out(run.first);
    next = run.end();
  }
  leave_out(count);
  if (arrival.runs.empty()) return;

  const std::int64_t start = length_ + arrival.runs.front().first;
  // A window may have emptied it, and its chunks must then stay where they were.
  if (sequence.blocks.empty() && first_ == 0) {
    const std::int64_t real = length_ + arrival.first_real;
    sequence.shift = round_up(real, cpu::kChunkKeys) - real;
  }
  const std::int64_t first = (start + sequence.shift) / kBlockTokens;
  if (sequence.blocks.empty()) sequence.first_block = first;
  const std::int64_t bytes = heads_ * layout_.bytes();
  if (first < sequence.slots().end() / kBlockTokens && is_shared(sequence.blocks.back())) {
    sequence.blocks.back() = new_block(bytes, sequence.blocks.back().get());
  }
  while (sequence.slots().end() < length_ + arrival.runs.back().end() + sequence.shift) {
    sequence.blocks.push_back(new_block(bytes, nullptr));
  }
}

void KeyValueCache::extend(std::int64_t count, std::span<const Arrival> arrivals) {
  if (count > kMostCached - length_) {
    kCache.bad_value("it holds up to 2^31 tokens, got ", count, " more after ", length_);
  }
  try {
    for (std::size_t index = 0; index < sequences_.size(); ++index) {
      grow(sequences_[index], count, arrivals[index]);
    }
  } catch (const std::exception&) {
    truncate(length_);
    fail(Error::Kind::kMemory, kCache.op(), ": cannot allocate a context of ", length_ + count,
         " tokens for ", sequences(), " sequences, at ", heads_ * layout_.bytes() / kBlockTokens,
         " bytes a token in each layer");
  }
  length_ += count;
}

void KeyValueCache::truncate(std::int64_t length) noexcept {
  length_ = length;
  for (Sequence& sequence : sequences_) {
    std::vector<Range>& gaps = sequence.gaps;
    while (!gaps.empty() && gaps.back().first >= length) gaps.pop_back();
    if (!gaps.empty()) gaps.back().count = std::min(gaps.back().count, length - gaps.back().first);
    while (!sequence.blocks.empty() &&
           (length == 0 || sequence.slots().end() - kBlockTokens >= length + sequence.shift)) {
      sequence.blocks.pop_back();
    }
  }
}

void KeyValueCache::crop(std::int64_t length) {
  if (length < 0 || length > length_) {
    kCache.bad_value("it can be cropped to a length from 0 to ", length_, ", got ", length);
  }
  if (first_needed(length) < first_) {
    kCache.bad_value("it cannot be cropped to ", length, " tokens, as its window has let go of ",
                     "the first ", first_);
  }
  truncate(length);
}

void KeyValueCache::forget() {
  first_ = first_needed(length_);
  for (Sequence& sequence : sequences_) {
    const std::int64_t count =
        std::clamp<std::int64_t>((first_ + sequence.shift) / kBlockTokens - sequence.first_block, 0,
                                 std::ssize(sequence.blocks));
    sequence.blocks.erase(sequence.blocks.begin(), sequence.blocks.begin() + count);
    sequence.first_block += count;
    std::erase_if(sequence.gaps, [&](const Range& gap) { return gap.end() <= first_; });
  }
}

void KeyValueCache::select(const ConstTensor& indices) {
  kCache.required({"indices", indices});
  kCache.integers({"indices", indices});
  kCache.matches({"indices", indices}, {kUnknown});
  kCache.memory({{"indices", indices}}, {}, {});
  std::vector<Sequence> chosen;
  for (std::int64_t place = 0; place < indices.shape[0]; ++place) {
    const std::int64_t index = integer_at(indices, place);
    if (index < 0 || index >= sequences()) {
      kCache.bad_value("it has ", sequences(), " sequences, got the index ", index);
    }
    chosen.push_back(sequence(index));
  }
  sequences_ = std::move(chosen);
}

KeyValueCache::Place KeyValueCache::place_of(const Entry& entry) const {
  const Sequence& own = sequence(entry.sequence);
  const std::int64_t slot = entry.position + own.shift;
  const std::int64_t token = slot % kBlockTokens;
  std::byte* const scales =
      block(own, slot / kBlockTokens, entry.head) + (entry.is_value ? layout_.values() : 0);
  std::byte* const numbers = scales + cpu::HeadLayout::kScaleBytes;
  if (!entry.is_value) return {scales + 4 * token, numbers + 2 * token, 2 * kBlockTokens, 1};
  return {scales + 4 * token, numbers + (token - token % 2) * layout_.width + token % 2, 4, 2};
}

void KeyValueCache::write(const Entry& entry, const float* numbers, std::byte* scratch) const {
  const std::int64_t depth = layout_.depth;
  auto* const rotated = reinterpret_cast<float*>(scratch);
  auto* const rounded =
      reinterpret_cast<std::int16_t*>(rotated + round_up(depth, cpu::kLongestChunk));
  const cpu::Operand balance =
      entry.is_value ? cpu::Operand{} : cpu::float_rows(balance_of(entry.head));
  const cpu::RowScale scaling = cpu::row_scale(
      cpu::smooth_and_rotate({cpu::float_rows(numbers), {}, balance, true}, depth, rotated),
      INT8_MAX);
  cpu::round_to_int16(rotated, depth, scaling.multiplier, rounded);
  const Place place = place_of(entry);
  std::memcpy(place.scale, &scaling.scale, sizeof(float));
  for (std::int64_t index = 0; index < depth; ++index) {
    place[index] = static_cast<std::byte>(rounded[index]);
  }
}

void KeyValueCache::check_heads(const ConstTensor& keys, const ConstTensor& values,
                                std::int64_t tokens) const {
  kCache.required({"keys", keys});
  kCache.required({"values", values});
  const Shape shape = kCache.floats({"keys", keys}, {sequences(), heads_, tokens, layout_.depth});
  kCache.floats({"values", values}, shape);
  kCache.memory({{"keys", keys}, {"values", values}}, {}, {});
}

void KeyValueCache::append(const ConstTensor& keys, const ConstTensor& values,
                           std::int64_t padding_end) {
  check_heads(keys, values, kUnknown);
  const std::int64_t count = keys.shape[2];
  if (count == 0) return;
  const FloatMode mode;
  const Buffer scratch = allocate(kCache.op(), scratch_bytes(layout_.depth));
  std::array<float, kMostCachedDepth> numbers{};
  extend(count, arrivals_of(keys, values, std::max(padding_end, length_) - length_));
  for_each_entry(keys, values, length_ - count, [&](const Entry& entry, const Line& line) {
    if (sequence(entry.sequence).lacks(entry.position)) return;
    line.read(layout_.depth, numbers.data());
    write(entry, numbers.data(), scratch.get());
  });
}

void KeyValueCache::read(const Tensor& keys, const Tensor& values) const {
  check_heads(keys, values, length_ - first_);
  const FloatMode mode;
  const std::int64_t depth = layout_.depth;
  alignas(kCacheLine) std::array<float, kMostCachedDepth> rotated{};
  alignas(kCacheLine) std::array<float, kMostCachedDepth> numbers{};
  for_each_entry(keys, values, first_, [&](const Entry& entry, const Line& line) {
    if (sequence(entry.sequence).lacks(entry.position)) return line.clear(depth);
    const Place place = place_of(entry);
    const float scale = load_float(place.scale, DType::kFloat32);
    for (std::int64_t index = 0; index < depth; ++index) {
      rotated.data()[index] = scale * static_cast<float>(static_cast<std::int8_t>(place[index]));
    }
    // The rotation is its own inverse.
    cpu::smooth_and_rotate({cpu::float_rows(rotated.data()), {}, {}, true}, depth, numbers.data());
    if (!entry.is_value) {
      std::transform(numbers.data(), numbers.data() + depth, inverse_balance(entry.head),
                     numbers.data(), std::multiplies());
    }
    line.write(depth, numbers.data());
  });
}

}  // namespace onepass
