#include "runtime/buffer.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <thread>
#include <vector>

namespace onepass::testing {
namespace {

TEST(Buffer, LastingBlocksOutliveTheirThreadAndAreReturnedOneByOne) {
  const std::vector<std::int64_t> sizes{200'001, 100, 300'000, 33 << 20, 200'001, 500'000};
  std::vector<Buffer> blocks;
  std::jthread([&] {
    for (const std::int64_t size : sizes) {
      const Buffer& block = blocks.emplace_back(allocate_lasting("test", size));
      std::fill_n(block.get(), size, static_cast<std::byte>(blocks.size()));
    }
  }).join();
  std::byte* const freed = blocks[2].get();
  EXPECT_EQ(msync(freed, 1, MS_ASYNC), 0);
  blocks[2].reset();
  EXPECT_EQ(msync(freed, 1, MS_ASYNC), -1);
  for (const std::size_t index : {0, 1, 3, 4, 5}) {
    const auto own = static_cast<std::byte>(index + 1);
    EXPECT_EQ(blocks[index].get()[0], own);
    EXPECT_EQ(blocks[index].get()[sizes[index] - 1], own);
  }
}

}  // namespace
}  // namespace onepass::testing
