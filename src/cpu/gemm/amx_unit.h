#pragma once

// The tile instructions of AMX, and the configuration that the int8 product gives them.

#include <array>
#include <cstdint>

namespace onepass::cpu {

/// The most that a tile register holds.
inline constexpr std::int64_t kTileRows = 16;
inline constexpr std::int64_t kTileBytes = 64;

/// The operand of LDTILECFG.
struct alignas(64) TileConfig {
  std::uint8_t palette = 1;
  std::array<std::uint8_t, 15> reserved{};
  std::array<std::uint16_t, 16> bytes{};
  std::array<std::uint8_t, 16> rows{};
};

/// Registers 0 to 5 have `height` rows, and 6 and 7 all that they can.
inline const TileConfig& tile_config(std::int64_t height) {
  static constexpr auto kConfigs = [] {
    std::array<TileConfig, kTileRows> configs{};
    for (std::size_t index = 0; index < configs.size(); ++index) {
      for (std::size_t tile = 0; tile < 8; ++tile) {
        configs[index].bytes[tile] = kTileBytes;
        configs[index].rows[tile] = static_cast<std::uint8_t>(tile < 6 ? index + 1 : kTileRows);
      }
    }
    return configs;
  }();
  return kConfigs[static_cast<std::size_t>(height - 1)];
}

#if defined(__x86_64__)

/// In assembly, because GCC 12's intrinsics do not tell the compiler which memory they touch.
struct AmxUnit {
  static void configure(const TileConfig& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
  static void release() { asm volatile("tilerelease"); }

  template <int kTile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  static void load(const void* from, std::int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
  }
  /// load, with a hint that the first-level cache need not keep it.
  template <int kTile>
  static void stream(const void* from, std::int64_t stride) {
    asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0"
                 :
                 : "i"(kTile), "r"(from), "r"(stride)
                 : "memory");
  }
  template <int kTile>
  static void store(void* to, std::int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
  }
  /// sums += signed left * unsigned right
  template <int kSums, int kLeft, int kRight>
  static void dot() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
  }
};

#endif

}  // namespace onepass::cpu
