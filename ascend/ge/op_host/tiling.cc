// Registers the tiling functions.

#include "ge/op_host/contexts.h"
#include "platform/platform_infos_def.h"

namespace onepass::ascend::graph {
namespace {

/// A chip's models differ in their cores, and a user may set some aside.
Device device_of(const Checker& check, fe::PlatFormInfos* platform) {
  std::string name;
  std::string cores;
  if (platform == nullptr ||
      !platform->GetPlatformResWithLock("version", "Short_SoC_version", name) ||
      !platform->GetPlatformResWithLock("SoCInfo", "vector_core_cnt", cores)) {
    check.bad_value("GE did not describe the chip");
  }
  const Chip* const chip = chip_named(name);
  if (chip == nullptr) check.bad_value("there is no kernel for the chip ", name);
  return {.chip = chip, .cores = std::stoi(cores)};
}

ge::graphStatus tile_node(gert::TilingContext* context) {
  const auto sizes = [&](std::size_t index) {
    return sizes_of(context->GetOptionalInputShape(index)->GetStorageShape());
  };
  return with_node(*context, sizes, [&](const Node& node) {
    const Checker check(node.signature->type);
    const Tiling tiling = tile(node, device_of(check, context->GetPlatformInfo()));
    std::size_t* const workspace = context->GetWorkspaceSizes(1);
    context->GetRawTilingData()->SetDataSize(0);
    if (workspace == nullptr || context->GetRawTilingData()->Append(
                                    tiling.data.data(), tiling.data.size()) != ge::GRAPH_SUCCESS) {
      check.bad_value("GE has no room for the tiling");
    }
    *workspace = tiling.workspace_bytes;
    context->SetTilingKey(static_cast<std::uint64_t>(tiling.key));
    context->SetBlockDim(static_cast<std::uint32_t>(tiling.cores));
    // Its cores meet, so they must all run at the same time.
    if (node.signature->needs_cube) context->SetScheduleMode(1);
  });
}

/// GE wants something to keep from compilation, though tiling needs none of it.
struct Nothing {};
ge::graphStatus keep_nothing(gert::TilingParseContext* /*context*/) { return ge::GRAPH_SUCCESS; }

#define ONEPASS_TILES(type) \
  IMPL_OP_OPTILING(type).Tiling(tile_node).TilingParse<Nothing>(keep_nothing)

ONEPASS_TILES(OnepassAddRmsNormDynamicQuant);
ONEPASS_TILES(OnepassLayerNorm);
ONEPASS_TILES(OnepassGroupNorm);
ONEPASS_TILES(OnepassBiasGateGelu);
ONEPASS_TILES(OnepassDynamicRnn);

}  // namespace
}  // namespace onepass::ascend::graph
