// Every kernel, compiled once per instruction set. The including file defines LANES and REGISTERS.

namespace {
// clang-format off
#include "core/simd.h"
#include "core/simd_int.h"
#include "core/threads.h"
#include "gemm/microkernels.h"
#include "ops/elementwise.h"
#include "ops/rotary.h"
#include "ops/rms_norm.h"
#include "gemm/quant_formats.h"
#include "gemm/activation_split.h"
#include "gemm/workspace.h"
#include "gemm/quantized_weight.h"
#include "gemm/float_weight.h"
#include "ops/linear.h"
#include "ops/per_head_matmul.h"
#include "ops/moe.h"
#include "ops/sinkhorn.h"
#include "attention/paging.h"
#include "ops/gated_delta.h"
#include "attention/args.h"
#include "attention/online_softmax.h"
#include "attention/forward.h"
#include "attention/backward.h"
#include "attention/sparse.h"
// clang-format on

template <class Fields, void (*kernel)(const Fields&)>
Launch* prepare(Arguments& in) {
  struct Prepared : Launch {
    const Fields call;
    explicit Prepared(Arguments& in) : call{{in}} {}
    void run() const override { kernel(call); }
  };
  return new Prepared(in);
}

constexpr Kernel KERNELS[] = {
    {"combine", prepare<Elementwise, combine>},
    {"rotate", prepare<Rotation, rotate>},
    {"normalize", prepare<Normalization, normalize>},
    {"project", prepare<Linear, project_linear>},
    {"multiply_heads", prepare<HeadProduct, multiply_heads>},
    {"route", prepare<Routing, route>},
    {"mix", prepare<Mixture, mix>},
    {"balance", prepare<Balancing, balance>},
    {"convolve", prepare<Convolution, convolve>},
    {"recur", prepare<Recurrence, recur>},
    {"select", prepare<Selection, select_keys>},
    {"attend_selected", prepare<SelectedAttention, attend_selected>},
    {"store", prepare<Store, store_tokens>},
    {"attend", prepare<Attention, attend>},
    {"attend_backward", prepare<AttentionBackward, attend_backward>},
};
}  // namespace
