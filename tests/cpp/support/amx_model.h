#pragma once

// A software model of the AMX instructions that the product uses, after Intel's manual.

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "cpu/gemm/amx_unit.h"

namespace onepass::testing {

/// Throws where the processor would fault.
class AmxModel {
 public:
  static bool is_configured() { return config_.has_value(); }

  static void configure(const cpu::TileConfig& config) {
    require(config.palette == 1, "only palette 1 has tiles");
    for (std::size_t tile = 0; tile < config.rows.size(); ++tile) {
      const bool exists = tile < tiles_.size();
      require(config.rows[tile] <= (exists ? 16 : 0) && config.bytes[tile] <= (exists ? 64 : 0),
              "a tile is too large");
    }
    config_ = config;
    tiles_ = {};
  }
  static void release() { config_.reset(); }

  template <int kTile>
  static void zero() {
    shape(kTile);
    tiles_[kTile] = {};
  }

  template <int kTile>
  static void load(const void* from, std::int64_t stride) {
    zero<kTile>();
    const auto* source = static_cast<const std::byte*>(from);
    for (std::size_t row = 0; row < shape(kTile).rows; ++row, source += stride) {
      std::memcpy(tiles_[kTile][row].data(), source, shape(kTile).bytes);
    }
  }
  template <int kTile>
  static void stream(const void* from, std::int64_t stride) {
    load<kTile>(from, stride);
  }

  template <int kTile>
  static void store(void* to, std::int64_t stride) {
    auto* destination = static_cast<std::byte*>(to);
    for (std::size_t row = 0; row < shape(kTile).rows; ++row, destination += stride) {
      std::memcpy(destination, tiles_[kTile][row].data(), shape(kTile).bytes);
    }
  }

  template <int kSums, int kLeft, int kRight>
  static void dot() {
    static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
    const Shape sums = shape(kSums);
    require(sums.rows == shape(kLeft).rows && sums.bytes == shape(kRight).bytes &&
                shape(kLeft).bytes == 4 * shape(kRight).rows,
            "the shapes of a product's tiles do not agree");
    const std::size_t depth = shape(kLeft).bytes;
    for (std::size_t row = 0; row < sums.rows; ++row) {
      const std::uint8_t* left = tiles_[kLeft][row].data();
      for (std::size_t at = 0; at < sums.bytes; at += 4) {
        std::uint32_t sum = 0;
        std::memcpy(&sum, &tiles_[kSums][row][at], sizeof(sum));
        for (std::size_t k = 0; k < depth; ++k) {
          sum += static_cast<std::uint32_t>(static_cast<std::int8_t>(left[k]) *
                                            tiles_[kRight][k / 4][at + k % 4]);
        }
        std::memcpy(&tiles_[kSums][row][at], &sum, sizeof(sum));
      }
    }
  }

 private:
  struct Shape {
    std::size_t rows;
    std::size_t bytes;
  };

  static void require(bool condition, const char* rule) {
    if (!condition) throw std::logic_error(rule);
  }

  static Shape shape(std::size_t tile) {
    if (!config_ || config_->rows[tile] == 0) throw std::logic_error("a tile is not configured");
    return {config_->rows[tile], config_->bytes[tile]};
  }

  static inline std::optional<cpu::TileConfig> config_;
  static inline std::array<std::array<std::array<std::uint8_t, 64>, 16>, 8> tiles_;
};

}  // namespace onepass::testing
