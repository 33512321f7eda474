// Lists every kernel. Each file in isa/ compiles them all, and their unnamed namespace keeps the copies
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
    {"project", prepare<LinearArgs, project_linear>},
    {"multiply_heads", prepare<HeadProductArgs, multiply_heads>},
    {"route", prepare<RoutingArgs, route>},
    {"moe", prepare<MoEArgs, moe>},
    {"sinkhorn", prepare<SinkhornArgs, sinkhorn>},
    {"convolve", prepare<ConvolutionArgs, convolve>},
    {"convolve_backward", prepare<ConvolutionBackwardArgs, convolve_backward>},
    {"recur", prepare<DeltaRuleArgs, recur>},
    {"recur_plain", prepare<PlainDeltaRuleArgs, recur_plain>},
    {"recur_backward", prepare<DeltaBackwardArgs, recur_backward>},
    {"select_keys", prepare<IndexerArgs, select_keys>},
    {"attend_sparse", prepare<SparseAttentionArgs, attend_sparse>},
    {"store", prepare<StoreArgs, store_tokens>},
    {"attend", prepare<AttentionArgs, attend>},
    {"attend_backward", prepare<AttentionBackwardArgs, attend_backward>},
};

}  // namespace
