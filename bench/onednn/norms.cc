// layer_norm, rms_norm and group_norm. Both sides get float32 parameters, which oneDNN prefers.

#include "contest.h"

namespace onepass::bench {
namespace {

using Flags = dnnl::normalization_flags;

constexpr auto kInference = dnnl::prop_kind::forward_inference;
constexpr float kEpsilon = 1e-5F;
constexpr std::int64_t kGroups = 32;

struct Operands {
  dnnl::memory x;
  dnnl::memory y;
  dnnl::memory gamma;
  dnnl::memory beta;

  Arguments arguments() const {
    return {{DNNL_ARG_SRC, x}, {DNNL_ARG_DST, y}, {DNNL_ARG_SCALE, gamma}, {DNNL_ARG_SHIFT, beta}};
  }
};

Operands operands(const Sizes& shape, DType dtype, Tag tag) {
  const Sizes width{shape.at(1)};
  return {random(shape, dtype, tag, 0, 2), empty(shape, dtype, tag),
          random(width, DType::kFloat32, Tag::a, 1, 0.2F),
          random(width, DType::kFloat32, Tag::a, 0, 0.2F)};
}

/// Offers `make` on the data as it is, and on a copy in another type or layout.
void offer_forms(Contest& contest, const std::string& name, const Operands& given,
                 const std::vector<Tag>& tags, const std::function<Call(const Operands&)>& make) {
  contest.offer(name, [&] { return make(given); });
  for (const Tag tag : tags) {
    for (const DType dtype : {view(given.x).dtype, DType::kFloat32}) {
      const dnnl::memory copy = empty(given.x.get_desc().get_dims(), dtype, tag);
      if (copy.get_desc() == given.x.get_desc()) continue;
      contest.offer(name + ", on a copy", [&] {
        return in_turn({copying(given.x, copy), make({copy, copy, given.gamma, given.beta}),
                        copying(copy, given.y)});
      });
      if (dtype == DType::kFloat32) break;
    }
  }
}

Call group_norm_call(const Operands& on, const dnnl::primitive_attr& attributes) {
  const dnnl::group_normalization_forward::primitive_desc description(
      engine(), kInference, on.x.get_desc(), on.y.get_desc(), kGroups, kEpsilon,
      Flags::use_scale | Flags::use_shift, attributes);
  return bound(dnnl::group_normalization_forward(description), on.arguments());
}

Call silu_call(const dnnl::memory& y) {
  const dnnl::eltwise_forward::primitive_desc description(
      engine(), kInference, dnnl::algorithm::eltwise_swish, y.get_desc(), y.get_desc(), 1.0F, 0.0F);
  return bound(dnnl::eltwise_forward(description), {{DNNL_ARG_SRC, y}, {DNNL_ARG_DST, y}});
}

}  // namespace

Contest row_norm_contest(const Sizes& shape, DType dtype, bool centered) {
  const Operands given = operands(shape, dtype, Tag::ab);
  const LayerNormInputs in{view(given.x), view(given.gamma), view(given.beta)};
  const NormResults<Tensor> out{view(given.y)};
  Contest contest{given.y, [given, in, out] { layer_norm(in, out); }};
  if (!centered) {
    contest.ours = [given, rms = RmsNormInputs{in.x, in.gamma}, out] {
      rms_norm(rms, out.y, {.epsilon = kEpsilon});
    };
  }
  offer_forms(contest, "layer normalization", given, {Tag::ab}, [&](const Operands& on) {
    const dnnl::layer_normalization_forward::primitive_desc description(
        engine(), kInference, on.x.get_desc(), on.y.get_desc(), kEpsilon,
        Flags::use_scale | (centered ? Flags::use_shift : Flags::rms_norm));
    Arguments arguments = on.arguments();
    if (!centered) arguments.erase(DNNL_ARG_SHIFT);
    return bound(dnnl::layer_normalization_forward(description), arguments);
  });
  return contest;
}

Contest group_norm_contest(const Sizes& shape, DType dtype, bool channels_last, bool silu) {
  const Operands given = operands(shape, dtype, channels_last ? Tag::nhwc : Tag::nchw);
  const GroupNormInputs in{view(given.x), view(given.gamma), view(given.beta)};
  const NormResults<Tensor> out{view(given.y)};
  const GroupNormOptions options{.num_groups = kGroups,
                                 .activation = silu ? Activation::kSilu : Activation::kNone};
  Contest contest{given.y, [given, in, out, options] { group_norm(in, out, options); }};
  const std::vector<Tag> tags{Tag::nchw, Tag::nhwc};
  offer_forms(contest, "group normalization", given, tags, [&](const Operands& on) {
    const Call norm = group_norm_call(on, {});
    return silu ? in_turn({norm, silu_call(on.y)}) : norm;
  });
  if (silu) {
    dnnl::post_ops after;
    after.append_eltwise(dnnl::algorithm::eltwise_swish, 1, 0);
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(after);
    offer_forms(contest, "with a post-op", given, tags,
                [&](const Operands& on) { return group_norm_call(on, attributes); });
  }
  return contest;
}

}  // namespace onepass::bench
