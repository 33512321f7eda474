// Lists every kernel. Each file in isa/ compiles them anew, and their unnamed namespace keeps the copies
// apart.
#pragma once

#include "attention/backward.h"
#include "attention/forward.h"
#include "attention/paging.h"
#include "attention/sparse.h"
#include "bindings/launch.h"
#include "ops/convolution_backward.h"
#include "ops/delta_backward.h"
#include "ops/elementwise.h"
#include "ops/gated_delta.h"
#include "ops/linear.h"
#include "ops/moe.h"
#include "ops/per_head_matmul.h"
#include "ops/rms_norm.h"
#include "ops/rotary.h"
#include "ops/sinkhorn.h"

namespace {

template <class Fields, void (*kernel)(const Fields&)>
Launch* prepare(const Arguments& arguments) {
  struct Prepared : Launch {
    explicit Prepared(const Arguments& arguments) : Launch(arguments) {}
    const Fields call{{in}};
    void run() const override { kernel(call); }
  };
  return new Prepared(arguments);
}

constexpr Kernel KERNELS[] = {
    {"combine", prepare<ElementwiseArgs, combine>},
    {"rotate", prepare<RotaryArgs, rotate>},
    {"normalize", prepare<NormArgs, normalize>},
    {"project", prepare<LinearArgs, project_linear>, Dots::integer},
    {"multiply_heads", prepare<HeadProductArgs, multiply_heads>, Dots::integer},
    {"route", prepare<RoutingArgs, route>},
    {"moe", prepare<MoEArgs, moe>, Dots::integer},
    {"sinkhorn", prepare<SinkhornArgs, sinkhorn>},
    {"convolve", prepare<ConvolutionArgs, convolve>},
    {"convolve_backward", prepare<ConvolutionBackwardArgs, convolve_backward>},
    {"recur", prepare<DeltaRuleArgs, recur>},
    {"recur_plain", prepare<PlainDeltaRuleArgs, recur_plain>},
    {"recur_backward", prepare<DeltaBackwardArgs, recur_backward>},
    {"select_keys", prepare<IndexerArgs, select_keys>},
    {"attend_sparse", prepare<SparseAttentionArgs, attend_sparse>, Dots::bfloat16},
    {"store", prepare<StoreArgs, store_tokens>},
    {"attend", prepare<AttentionArgs, attend>, Dots::bfloat16},
    {"attend_backward", prepare<AttentionBackwardArgs, attend_backward>, Dots::bfloat16},
};

// The compiler generates no code for the kernels that this leaves out.
constexpr auto kernels_using(Dots dots) {
  std::array<Kernel, std::size(KERNELS)> chosen{};
  for (size_t i = 0; i < chosen.size(); i++) {
    if (KERNELS[i].dots == dots) chosen[i] = KERNELS[i];
  }
  return chosen;
}

}  // namespace
